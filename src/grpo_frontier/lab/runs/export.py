"""`grpo-frontier export`: save a model of a run again, without training further."""

import json
import os
from contextlib import chdir
from pathlib import Path

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.inputs import changed_files
from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.results.labels import RunLabel
from grpo_frontier.lab.runs.process import run_module
from grpo_frontier.records import RunFolder, exported_step

_MODULE = "grpo_frontier.worker.export"


def export(path: Path, checkpoint: Path | None, to: Path | None, dtype: str | None = None) -> int:
    """`path` is a run folder, or a checkpoint or a saved model in one. Returns the exit code."""
    run, stored = _run_and_weights(path.expanduser(), checkpoint and checkpoint.expanduser())
    if to and os.path.lexists(to := to.expanduser()):
        raise BadInput(f"--to {to} exists already. Name a new folder.")
    usual = run.exported_model_dir(_step_of(run, stored))
    to = to or (usual.with_name(f"{usual.name}-{dtype}") if dtype else usual)
    spec, label, paths = run.read_spec(), RunLabel.read(run), [run.path, stored, to]
    if (home := label.home(run)) != Path.cwd():
        paths = [path.absolute() for path in paths]
    with chdir(home):
        # Only an adapter leaves the starting model's weights in use.
        used = {spec.model.name if spec.lora.rank else None, spec.task.chat_template}
        if changed := used.intersection(changed_files(label.inputs)):
            raise BadInput(
                f"{changed.pop()} has changed since that run began, or is gone, so the exported "
                "model would not be the trained one. Restore it."
            )
        return run_module(_MODULE, *paths, *([dtype] if dtype else []))


def _step_of(run: RunFolder, stored: Path) -> int:
    if not RunFolder.of_model(str(stored)):
        try:
            return int(json.loads((stored / "state.json").read_bytes())["step"])
        except (KeyError, TypeError, ValueError) as error:
            raise BadInput(f"Cannot read the checkpoint {stored}: {error}.") from error
    best = run.best_score() if stored.name == run.best_model_dir.name else None
    return best[0] if best else exported_step(stored) or run.outcome().steps


def _run_and_weights(path: Path, checkpoint: Path | None) -> tuple[RunFolder, Path]:
    if not checkpoint and path.is_dir() and (owner := RunFolder.of_model(str(path))):
        return owner, path.resolve()
    if (path / "state.json").is_file():
        run = RunFolder(path.resolve().parent.parent)
        if checkpoint or not run.spec_file.is_file():
            command = terminal.command("export", "RUN", "--checkpoint", str(checkpoint or path))
            raise BadInput(f"{path} is a checkpoint. Name the run that wrote it: {command}")
        return run, path
    run = RunFolder(path)
    if not run.spec_file.is_file():
        raise BadInput(f"{path} is neither a run folder nor a checkpoint: it has no spec.json.")
    if checkpoint is None:
        if (step := run.last_checkpoint()) is None:
            if run.model_dir.is_dir():
                terminal.note("That run kept no checkpoint, so the weights are those of its model.")
                return run, run.model_dir
            raise BadInput(f"The run in {path} has no checkpoint and no saved model.")
        checkpoint = run.checkpoints_dir / f"step-{step}"
    if not (checkpoint / "state.json").is_file():
        raise BadInput(f"{checkpoint} is not a checkpoint: it has no state.json.")
    return run, checkpoint
