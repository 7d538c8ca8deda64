"""`grpo-frontier export`: save the model that a checkpoint holds, without training further."""

import os
import subprocess
import sys
from pathlib import Path

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.inputs import changed_files
from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.results.labels import RunLabel
from grpo_frontier.records import RunFolder

_MODULE = "grpo_frontier.worker.export"


def export(path: Path, checkpoint: Path | None, to: Path | None) -> int:
    """`path` is a run folder, or a checkpoint in one. Returns the exit code."""
    run, checkpoint = _run_and_checkpoint(path.expanduser(), checkpoint and checkpoint.expanduser())
    if to and os.path.lexists(to := to.expanduser()):
        raise BadInput(f"--to {to} exists already. Name a new folder.")
    model = run.read_spec().model.name
    if model in changed_files(RunLabel.read(run).inputs):
        terminal.note(f"{model} has changed since that run began, or is not found from here.")
    words = [run.path, checkpoint, *([to] if to else [])]
    code = subprocess.run([sys.executable, "-m", _MODULE, *map(str, words)]).returncode
    return code if code >= 0 else 128 - code


def _run_and_checkpoint(path: Path, checkpoint: Path | None) -> tuple[RunFolder, Path]:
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
            saved = f" Its trained model is {run.model_dir}." if run.model_dir.is_dir() else ""
            raise BadInput(f"The run in {path} has no checkpoint.{saved}")
        checkpoint = run.checkpoints_dir / f"step-{step}"
    if not (checkpoint / "state.json").is_file():
        raise BadInput(f"{checkpoint} is not a checkpoint: it has no state.json.")
    return run, checkpoint
