"""`grpo-frontier export`: save a model of a run again, without training further."""

import os
from contextlib import chdir
from pathlib import Path

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.inputs import changed_files, model_names
from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.results.labels import RunLabel
from grpo_frontier.lab.runs.process import run_module
from grpo_frontier.records import RunFolder, checkpoint_state

_MODULE = "grpo_frontier.worker.export"


def export(
    path: Path,
    checkpoint: Path | None,
    to: Path | None,
    dtype: str | None = None,
    merge: bool = False,
) -> int:
    """`path` is a run folder, or a checkpoint or a saved model in one. Returns the exit code."""
    run, stored = _run_and_weights(path.expanduser(), checkpoint and checkpoint.expanduser())
    if to and os.path.lexists(to := to.expanduser()):
        raise BadInput(f"--to {to} exists already. Name a new folder.")
    dtype = dtype or (_merged_dtype(run) if merge else None)
    is_model = RunFolder.of_model(str(stored))
    step = run.step_of(stored) if is_model else checkpoint_state(stored)["step"]
    usual = run.exported_model_dir(step)
    to = to or (usual.with_name(f"{usual.name}-{dtype}") if dtype else usual)
    spec, label, paths = run.read_spec(), RunLabel.read(run), [run.path, stored, to]
    if (home := label.home(run)) != Path.cwd():
        paths = [path.absolute() for path in paths]
    with chdir(home):
        # Only an adapter leaves the starting model's weights in use.
        used = {*(model_names(spec) if spec.lora.rank else ()), spec.task.chat_template}
        if changed := used.intersection(changed_files(label.inputs)):
            raise BadInput(
                f"{changed.pop()} has changed since that run began, or is gone, so the exported "
                "model would not be the trained one. Restore it."
            )
        return run_module(_MODULE, *paths, *([dtype] if dtype else []))


def _merged_dtype(run: RunFolder) -> str:
    """float32 loses nothing, but would make a 4-bit model eight times as large."""
    effective = run.outcome().effective
    if effective.get("model.quantize", run.read_spec().model.quantize) == "none":
        return "float32"
    return "float16" if effective.get("model.dtype") == "float16" else "bfloat16"


def _run_and_weights(path: Path, checkpoint: Path | None) -> tuple[RunFolder, Path]:
    if not checkpoint and path.is_dir() and (owner := RunFolder.of_model(str(path))):
        return owner, path.resolve()
    owner = RunFolder(path.resolve().parent.parent)
    if not checkpoint and (path / "state.json").is_file() and owner.spec_file.is_file():
        return owner, path
    run = RunFolder(path)
    if not run.spec_file.is_file():
        raise BadInput(
            f"{path} is not a run folder: it has no spec.json. Name a copy of a checkpoint after "
            "its run, as in RUN --checkpoint DIR."
        )
    if checkpoint:
        return run, checkpoint
    if (step := run.last_checkpoint()) is not None:
        return run, run.checkpoint_dir(step)
    if not run.model_dir.is_dir():
        raise BadInput(f"The run in {path} has no checkpoint and no saved model.")
    terminal.note("That run kept no checkpoint, so the weights are those of its model.")
    return run, run.model_dir
