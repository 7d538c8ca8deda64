"""Runs that have ended as W&B's offline files, which `wandb sync` uploads. Nothing goes online.

W&B's library patches the console, changes the environment that workers inherit, and waits for its
service at exit. So each run is written by a process of its own: this module, run as a program.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.results.labels import RunLabel
from grpo_frontier.lab.results.shareable import is_text_asked_for
from grpo_frontier.lab.tracking.files import RunFiles
from grpo_frontier.lab.tracking.mirror import Busy, Copy, Mirror
from grpo_frontier.lab.tracking.names import ending, run_name, settings_of
from grpo_frontier.lab.tracking.samples import read_table
from grpo_frontier.records import Event, RunFolder, RunResult
from grpo_frontier.spec.redact import redact

_USERS = {f"WANDB_{name}" for name in ("PROJECT", "ENTITY", "RUN_GROUP", "TAGS", "NOTES")}
_FOR_THE_UPLOAD = {"WANDB_API_KEY", "WANDB_BASE_URL"}
# Without WANDB_DOCKER, W&B asks Kubernetes for the name of the image.
_FORCED = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_DOCKER": ""}
_CAPTURE_NOTHING: dict[str, Any] = {
    "console": "off",
    "host": "",
    **dict.fromkeys(("save_code", "x_save_requirements", "symlink", "use_dot_wandb"), False),
    **dict.fromkeys(("disable_code", "disable_git", "label_disable", "sagemaker_disable"), True),
    **dict.fromkeys(("x_disable_meta", "x_disable_stats", "x_disable_machine_info"), True),
}
_TIMEOUT_S = 300


class WandbMirror(Mirror):
    def __init__(self, root: Path) -> None:
        super().__init__()
        self._root, self.takes_text = root, is_text_asked_for()
        theirs = {n for n in os.environ if n.startswith("WANDB_")} - _USERS - _FOR_THE_UPLOAD
        unused = [name for name in sorted(theirs) if os.environ[name] != _FORCED.get(name)]
        without = f", and without {', '.join(unused)}" if unused else ""
        terminal.note(f"W&B gets each run when it ends. It is written offline, in {root}{without}.")

    def update(self, path: Path, live: bool) -> bool:
        if live:
            raise Busy
        return super().update(path, live)

    def open(
        self, folder: RunFolder, label: RunLabel, size: int | None, held: ExitStack
    ) -> Copy | None:
        files = RunFiles(self._root, label, self.takes_text, held)
        return None if files.is_whole(size) else _Copy(folder, label, files)


class _Copy:
    def __init__(self, folder: RunFolder, label: RunLabel, files: RunFiles) -> None:
        self._folder, self._label, self._files = folder, label, files
        self._config, self._rows = settings_of(folder), list[tuple[int, dict[str, float]]]()

    def add(self, points: list[Event], setup: dict[str, Any]) -> None:
        self._config |= setup
        self._rows += [(p.step or 0, p.metrics | {"_timestamp": p.time}) for p in points]

    def end(self, result: RunResult, size: int) -> None:
        files, label = self._files, self._label
        has_samples = files.takes_text and self._folder.samples_file.is_file()
        run = {"id": files.key, "name": run_name(label), "group": label.sweep}
        run |= {"job_type": "tuning" if label.tuning else None}
        given = {
            "init": run | {"config": redact(self._config)},
            "rows": self._rows,
            "summary": result.summary | ending(result),
            "samples": read_table(self._folder).to_html() if has_samples else None,
        }
        # A run that is written again goes where it went, unless this shell names another place.
        variables = files.ledger.get("variables", {"WANDB_PROJECT": "grpo-frontier"})
        variables |= {name: value for name in _USERS if (value := os.environ.get(name))}
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            written, place = _write_in(scratch, given, variables), Path(f"offline-run-{files.key}")
            copies = {place / f.relative_to(written): f for f in written.rglob("*") if f.is_file()}
            files.start_anew(copies)
            # `wandb sync` leaves this beside a file that it has uploaded, and skips it afterwards.
            (files.root / place / f"run-{files.key}.wandb.synced").unlink(missing_ok=True)
            for name, file in copies.items():
                shutil.copyfile(file, files.root / name)
        files.note(size=size, variables=variables)


def _write_in(scratch: str, given: dict[str, Any], variables: dict[str, str]) -> Path:
    """Returns the folder that W&B made for the run."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
    places = dict.fromkeys(("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"), scratch)
    done = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        env=kept | variables | places | _FORCED,
        input=json.dumps(given),
        capture_output=True,
        text=True,
        timeout=_TIMEOUT_S,
        check=False,
        process_group=0,  # it must outlive a Ctrl-C, to record how the run ended
    )
    if done.returncode:
        raise RuntimeError(done.stderr.strip().rpartition("\n")[2] or "its process was killed")
    (folder,) = Path(scratch).glob("wandb/offline-run-*")
    return folder


def _write(
    init: dict[str, Any], rows: list[Any], summary: dict[str, Any], samples: str | None
) -> None:
    import wandb

    run = wandb.init(settings=wandb.Settings(mode="offline", **_CAPTURE_NOTHING), **init)
    # The summary is of the whole run. A pattern such as "*" would hide its values too.
    for name in {name for _, row in rows for name in row} - {*summary, "_timestamp"}:
        if "*" not in name:
            run.define_metric(name, summary="none")
    for step, row in rows:
        run.log(row, step=step)  # the row stays open for the evaluation of its step
    # A wandb.Table would be kept outside the run's folder, and found there by an absolute path.
    page = {"samples": wandb.Html(samples, inject=False, data_is_not_path=True)} if samples else {}
    run.log(page, commit=True)  # first, or the last row's values would replace the whole run's
    run.summary.update(summary)
    run.finish(exit_code=int(summary["status"] != "ok"))


if __name__ == "__main__":
    signal.alarm(_TIMEOUT_S)  # in case the command stops waiting for it, and ends
    os.chdir(os.environ["WANDB_DIR"])  # W&B would add the user's config-defaults.yaml
    _write(**json.load(sys.stdin))
