"""`resume=<run folder>`: the stored settings, and those that may change."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, chdir
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from grpo_frontier import __version__
from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.composer import Composer, resolved
from grpo_frontier.lab.config.inputs import changed_files, fingerprints, model_names
from grpo_frontier.lab.config.overrides import is_plain, literal, parse, uninterpolated, written
from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.results.labels import RunLabel
from grpo_frontier.records import RunFolder, checkpoint_state
from grpo_frontier.records.files import lock
from grpo_frontier.spec import RunSpec, flatten, levers
from grpo_frontier.spec.objects import by_name, moved

_MAY_CHANGE = (
    # how long it runs, how fast it learns, and what it saves and measures on the way
    *("train.steps", "train.epochs", "train.lr", "train.checkpoint_", "train.keep_checkpoint"),
    *("train.save_model", "budget.", "probe.", "eval.every", "eval.keep_best", "report_to"),
    # how it computes the same update, beside the run's exact levers
    *("device", "deterministic", "rollout.tool_concurrency", "rollout.tool_timeout"),
    "train.auto_memory",
    # how its rows are read, as long as they come out the same
    *("task.encoding", "task.max_prompt_tokens"),
)
_OF_NO_OPTION = {"offload.activations", "offload.reference"}


@dataclass(frozen=True)
class Resumption:
    folder: RunFolder
    spec: RunSpec
    claim: ExitStack  # keeps other resumes out, and holds the run's working folder, until closed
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
            stored = folder.spec_to_load()
            stored.with_environment()  # refuses a variable that is no longer set
            if stored.eval.only:
                raise BadInput(
                    f"{path} holds an evaluation, which has no training to resume. "
                    f"Repeat it: {terminal.command('eval', str(path))}"
                )
            if folder.last_checkpoint() is None and folder.outcome().status == "ok":
                raise BadInput(
                    f"{path} has finished, and kept no checkpoint to go on from. To train its "
                    f"model further, start a new run with model.name={folder.model_dir}."
                )
            label = RunLabel.read(folder)
            changes = changes_of(stored, label.overrides, composer, overrides)
            if (home := label.home(folder)) != Path.cwd():
                if disk_dir := changes.get("offload.disk_dir"):
                    changes["offload.disk_dir"] = os.path.abspath(os.path.expanduser(disk_dir))
                folder = RunFolder(path.absolute())
                claim.enter_context(chdir(home))
            spec = stored.with_values(changes | {"resume": str(folder.path)})
            if spec.lossy() != stored.lossy():
                raise BadInput("A resumed run keeps its head, since the sparse one is lossy.")
            fingerprints(spec)
            _check_inputs(folder, spec, label)
            replaced = (folder.spec_file, folder.result_file, folder.path / "run.json")
            appended = (folder.events_file, folder.log_file)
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

    def record(self) -> None:
        """Write its settings, and a notice of each edit, such as that of a reward that failed."""
        folder, label = self.folder, RunLabel.read(self.folder)
        was = flatten(folder.spec_to_load().to_dict())
        folder.write_spec(self.spec)
        now = flatten(folder.spec_to_load().to_dict())
        mended = [key for key in ("task.rewards", "task.tools") if now[key] != was[key]]
        if mended:
            kept = [text for text in label.overrides if parse(text).key_or_group not in mended]
            replace(label, overrides=[*kept, *(written(k, now[k]) for k in mended)]).write(folder)
        for name in (*(f"A function of {key}" for key in mended), *changed_files(label.inputs)):
            step = (folder.last_checkpoint() or 0) + 1
            message = f"{name} has changed since this run began. It goes on at step {step}."
            terminal.note(message)
            folder.emit("notice", message=message)

    def undo(self) -> None:
        """Put the folder back as it was, after the worker refused to continue the run."""
        for file, before in (*self._contents.items(), *self._sizes.items()):
            if before is None:
                file.unlink(missing_ok=True)
            elif isinstance(before, bytes):
                file.write_bytes(before)
            else:
                os.truncate(file, before)


def _check_inputs(folder: RunFolder, spec: RunSpec, label: RunLabel) -> None:
    """Refuse an edit with which the checkpoint would mean something else."""
    step, changed = folder.last_checkpoint(), changed_files(label.inputs)
    if step is None or not changed:
        return
    if (models := model_names(spec).intersection(changed)) and (spec.lora.rank or spec.algo.beta):
        raise BadInput(
            f"{min(models)} has changed since this run began, and the run still needs it as "
            f"its {'base' if spec.lora.rank else 'reference'}. Restore it, or start a new run."
        )
    # The worker compares the rows as it reads them, but only with this release's checkpoints.
    data = [name for name in changed if name in (spec.task.path, spec.task.eval_path)]
    if data and checkpoint_state(folder.checkpoint_dir(step)).get("release") != __version__:
        raise BadInput(
            f"The data of this run ({data[0]}) has changed since its checkpoint, so it would not "
            "see the same prompts. Restore it, or start a new run."
        )


def changes_of(
    stored: RunSpec, first: Sequence[str], composer: Composer, overrides: Sequence[str]
) -> dict[str, Any]:
    """What the overrides ask for that differs from the stored run, which began with `first`."""
    may_change = (*_MAY_CHANGE, *levers.exact_keys(stored))
    # An option that the run began with asks for nothing new, though its file may have changed
    # since. The exception is one that an earlier resume may have replaced.
    repeated = [text for text in first if not (is_plain(text) or text.startswith(may_change))]
    overrides = [text for text in overrides if text not in repeated]
    was, given = flatten(stored.to_dict()), composer.values(overrides, resolve=False)
    keys = set(composer.set_by(overrides)) - {"resume"}
    for group in (parse(text).key_or_group for text in overrides if not is_plain(text)):
        keys |= was.keys() & {f"{group}.name", f"{group}.rank"}  # which a default leaves unchanged
    if "offload.name" in keys:  # it also undoes what the run's own option set
        typed = {text.partition("=")[0] for text in first} | _OF_NO_OPTION
        keys |= {key for key in was if key.startswith("offload.") and key not in typed}
    if "train.steps" in keys:  # it takes the place of the run's epochs, unless those are given too
        keys.add("train.epochs")
    # An `auto` and a ${…} follow the run's own settings.
    asked = resolved(uninterpolated(was) | {key: given[key] for key in keys})
    changes = {k: asked[k] for k in was if k in keys and moved(asked[k]) != moved(was[k])}
    # A function from Python may be mended, as one in a file may.
    mended = [key for key in changes if by_name(changes[key]) == by_name(was[key])]

    # The head is a lever, but head.k changes the update of the sparse one.
    fixed = (key for key in changes if key == "head.k" or not key.startswith(may_change))
    if refused := [key for key in fixed if key not in mended]:
        listed = ", ".join(f"{key} (it was {literal(moved(was[key]))})" for key in refused)
        raise BadInput(
            f"A resumed run keeps what it learns from and how, and this would change {listed}. "
            "It can take other steps, budgets, checkpoints and exact memory settings, and another "
            "train.lr or eval.every."
        )
    return changes
