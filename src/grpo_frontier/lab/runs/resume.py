"""`resume=<run folder>`: the stored settings, and the few that may change."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from grpo_frontier.errors import BadInput
from grpo_frontier.files import lock
from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.lab.config.inputs import fingerprints
from grpo_frontier.lab.config.overrides import is_plain, literal, parse, setting_of
from grpo_frontier.lab.console import terminal
from grpo_frontier.records import RunFolder
from grpo_frontier.spec import RunSpec, flatten

_MAY_CHANGE = (
    *("train.steps", "train.checkpoint_every", "train.checkpoint_on_stop", "train.save_model"),
    "budget.",
)


def has_checkpoint(folder: RunFolder) -> bool:
    return folder.last_checkpoint() is not None


@dataclass(frozen=True)
class Resumption:
    folder: RunFolder
    spec: RunSpec
    claim: ExitStack  # keeps other resumes out, until it is closed
    _contents: dict[Path, bytes | None]  # of the files that a worker replaces
    _sizes: dict[Path, int | None]  # of those that it appends to

    @classmethod
    def check(cls, path: Path, composer: Composer, overrides: Sequence[str]) -> Self:
        """Raises `BadInput` for a resume that cannot work. Changes nothing."""
        folder = RunFolder(path)
        if not folder.spec_file.is_file():
            raise BadInput(f"resume={path} is not a run folder: it has no spec.json.")
        with ExitStack() as claim:
            descriptor = os.open(path, os.O_RDONLY)
            claim.callback(os.close, descriptor)
            if not lock(descriptor) or folder.is_being_run():
                raise folder.still_going()
            stored = folder.read_spec()
            if stored.eval.only:
                raise BadInput(
                    f"{path} holds an evaluation, which has no training to resume. "
                    f"Repeat it: {terminal.command('eval', str(path))}"
                )
            changes = _changes(stored, composer, overrides)
            if not has_checkpoint(folder) and folder.curves():
                raise BadInput(
                    f"{path} holds no checkpoint to resume from. A run writes one when it is "
                    "stopped, and others when it is started with train.checkpoint_every=<steps>."
                )
            # One that has made no step begins again, in the same folder.
            origin = str(path) if has_checkpoint(folder) else None
            spec = stored.with_values(changes | {"resume": origin})
            fingerprints(spec)
            replaced = (folder.spec_file, folder.result_file)
            appended = (folder.events_file, folder.samples_file, folder.log_file)
            contents = {file: file.read_bytes() if file.exists() else None for file in replaced}
            sizes = {file: file.stat().st_size if file.exists() else None for file in appended}
            return cls(folder, spec, claim.pop_all(), contents, sizes)

    @property
    def output_dir(self) -> Path:
        """Where its MLflow run is. The stored path is relative to where the run was started."""
        stored, homes = Path(self.spec.output_dir).expanduser(), self.folder.path.resolve().parents
        if stored.resolve() in homes:
            return stored
        return next((home for home in homes[1:3] if (home / "mlflow.db").exists()), stored)

    def undo(self) -> None:
        """Put the folder back as it was, after the worker refused to continue the run."""
        for file, before in (*self._contents.items(), *self._sizes.items()):
            if before is None:
                file.unlink(missing_ok=True)
            elif isinstance(before, bytes):
                file.write_bytes(before)
            else:
                os.truncate(file, before)


def _changes(stored: RunSpec, composer: Composer, overrides: Sequence[str]) -> dict[str, object]:
    """What the overrides ask for that differs from the stored run."""
    was, asked = flatten(stored.to_dict()), composer.values(overrides)
    default = composer.values([])
    grouped = composer.values([text for text in overrides if not is_plain(text)])
    keys = {setting_of(parse(text).key_or_group) for text in overrides}
    # A group's option speaks for the keys it changes, and for the name of the option itself.
    keys |= {key for key in default if grouped[key] != default[key]}
    keys |= {f"{key}.name" for key in keys} | ({"lora.rank"} if "lora" in keys else set())
    changes = {key: asked[key] for key in was if key in keys and asked[key] != was[key]}
    changes.pop("resume", None)

    refused = [key for key in changes if not key.startswith(_MAY_CHANGE)]
    if refused:
        listed = ", ".join(f"{key} (it was {literal(was[key])})" for key in refused)
        raise BadInput(
            f"A resumed run keeps its settings, and this would change {listed}. Only train.steps, "
            "train.checkpoint_every, train.checkpoint_on_stop, train.save_model and budget.* can "
            "change."
        )
    return changes
