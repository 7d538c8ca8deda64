"""Runs as W&B's offline files, which `wandb sync` uploads. Nothing here goes online.

W&B's library patches the console, changes the environment that workers inherit, and waits for its
service at exit. So it runs in a process of its own, which is this module run as a program.
"""

import atexit
import json
import os
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, cast

import psutil

from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.results.labels import RunLabel
from grpo_frontier.lab.results.shareable import is_text_asked_for
from grpo_frontier.lab.tracking.files import RunFiles
from grpo_frontier.lab.tracking.mirror import Copy, Mirror
from grpo_frontier.lab.tracking.names import ending, run_name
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
    **dict.fromkeys(("save_code", "x_save_requirements", "symlink"), False),
    **dict.fromkeys(("disable_code", "disable_git", "label_disable", "sagemaker_disable"), True),
    **dict.fromkeys(("x_disable_meta", "x_disable_stats", "x_disable_machine_info"), True),
}
_EXIT_S = 10


class WandbMirror(Mirror):
    def __init__(self, root: Path) -> None:
        super().__init__()
        self._root, self.takes_text = root.absolute(), is_text_asked_for()
        self._process: subprocess.Popen[str] | None = None
        theirs = {name for name in os.environ if name.startswith("WANDB_")} - _USERS
        kept = {name: value for name, value in os.environ.items() if name not in theirs}
        scratch = dict.fromkeys(("WANDB_CACHE_DIR", "WANDB_DATA_DIR"), str(self._root / ".cache"))
        self._environment = kept | scratch | _FORCED
        unused = [n for n in sorted(theirs - _FOR_THE_UPLOAD) if os.environ[n] != _FORCED.get(n)]
        if unused:
            terminal.note(f"W&B is written offline, in {root}, and without {', '.join(unused)}.")
        atexit.register(self._kill)  # in case it hangs, and so is never closed

    def open(
        self, folder: RunFolder, label: RunLabel, size: int | None, held: ExitStack
    ) -> Copy | None:
        files = RunFiles(self._root, label, self.takes_text)
        if not files.start_anew(size, held):
            return None
        if self._process is None or self._process.poll() is not None:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, self._root],
                env=self._environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
                process_group=0,  # it must outlive a Ctrl-C, to record how the run ended
            )
        held.callback(self._give_up, files.key)
        self.call(
            "init",
            files.key,
            name=run_name(label),
            project=os.environ.get("WANDB_PROJECT") or "grpo-frontier",
            group=label.sweep,
            job_type="tuning" if label.tuning else None,
            config=folder.read_spec().to_dict(),
        )
        return _Copy(self, folder, files)

    def call(self, action: str, key: str, **arguments: Any) -> None:
        process = cast(Any, self._process)  # `open` has started it, with both pipes
        print(json.dumps([action, key, redact(arguments)]), file=process.stdin, flush=True)
        if error := json.loads(process.stdout.readline() or '"its process has ended"'):
            raise RuntimeError(error)

    def close(self) -> None:
        super().close()
        if self._process:
            with suppress(subprocess.TimeoutExpired):
                self._process.communicate(timeout=_EXIT_S)  # it ends when its input does
        self._kill()

    def _give_up(self, key: str) -> None:
        with suppress(OSError, RuntimeError):  # as it does if the run has been finished
            self.call("finish", key, exit_code=1)

    def _kill(self) -> None:
        if self._process and self._process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                for service in psutil.Process(self._process.pid).children(recursive=True):
                    service.kill()
            self._process.kill()


class _Copy:
    def __init__(self, mirror: WandbMirror, folder: RunFolder, files: RunFiles) -> None:
        self._call, self._folder, self._files = mirror.call, folder, files

    def add(self, points: list[Event], setup: dict[str, Any]) -> None:
        rows = [(point.step or 0, point.metrics | {"_timestamp": point.time}) for point in points]
        self._call("add", self._files.key, rows=rows, config=setup)

    def end(self, result: RunResult, size: int) -> None:
        key, samples = self._files.key, None
        if self._files.takes_text and self._folder.samples_file.is_file():
            table = read_table(self._folder)
            samples = {"columns": table.columns, "data": table.rows}
        self._call("summarise", key, summary=result.summary | ending(result), samples=samples)
        self._call("finish", key, exit_code=int(result.status != "ok"))
        self._files.mark_whole(size)


def _act(runs: dict[str, Any], root: Path, action: str, key: str, given: dict[str, Any]) -> None:
    import wandb

    if action == "init":
        os.chdir(root)  # W&B would add the config-defaults.yaml of the user's working folder
        settings = wandb.Settings(mode="offline", **_CAPTURE_NOTHING)
        runs[key] = wandb.init(
            id=key, dir=root.parent, reinit="create_new", settings=settings, **given
        )
    elif action == "add":
        if given["config"]:
            runs[key].config.update(given["config"], allow_val_change=True)
        for step, row in given["rows"]:
            runs[key].log(row, step=step)  # the row stays open for the evaluation of its step
    elif action == "summarise":
        # The last row is closed first, or its values would replace those of the whole run.
        table = given["samples"] and wandb.Table(**given["samples"], allow_mixed_types=True)
        runs[key].log({"samples": table} if table else {}, commit=True)
        runs[key].summary.update(given["summary"])
    else:
        runs.pop(key).finish(**given)


def _serve(root: Path) -> None:
    """Answer each line of input with null, or with what went wrong."""
    runs: dict[str, Any] = {}
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)  # what W&B prints is no answer
        for line in sys.stdin:
            fault = None
            try:
                _act(runs, root, *json.loads(line))
            except Exception as error:  # W&B has many of its own
                fault = f"{type(error).__name__}: {error}"
            print(json.dumps(fault), file=answers, flush=True)
    for run in runs.values():  # the command was killed
        run.finish(exit_code=1)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
