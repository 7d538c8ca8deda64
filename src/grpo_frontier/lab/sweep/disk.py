"""What a sweep's runs will write, estimated without loading a model, against the room for it."""

import shutil
import statistics
from collections.abc import Sequence
from pathlib import Path

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.models import parameter_count
from grpo_frontier.lab.sweep.archive import Archive
from grpo_frontier.lab.sweep.plan import Plan
from grpo_frontier.spec import RunSpec, sizing


def forecast(plan: Plan, archive: Archive) -> str | None:
    """`check` for the runs that are still to make."""
    if not plan.keeps_weights:
        return None
    done = {trial.key for trial in archive.record.trials if plan.stands(trial)}
    if not plan.grid:
        runs = ((plan.total or 0) - len(done)) * max(1, len(plan.seeds))
        return check(plan.examples, runs, archive.path)
    points = [point for key, point in list(plan.grid.items())[: plan.total] if key not in done]
    most = plan.settings.max_seeds if plan.settings.resolution else None
    specs = [plan.run_spec(words) for point in points for words in plan.runs(point, count=most)]
    specs = [spec for spec in specs if not archive.measured(spec)]
    return check(specs, len(specs), archive.path)


def check(specs: Sequence[RunSpec], runs: int, folder: Path) -> str | None:
    """A notice of what `runs` runs like these will keep. Raises `BadInput` if it has no room."""
    specs, kept = [spec.with_environment() for spec in specs if not spec.eval.only], {}
    if any(spec.train.save_model for spec in specs):
        kept["its trained model"] = "train.save_model=false"
    if any(spec.eval.keep_best for spec in specs):
        kept["its best model"] = "eval.keep_best=false"
    if any(sizing.keeps_checkpoint(spec.train) for spec in specs):
        kept["its last checkpoint"] = "train.checkpoint_every=0 train.keep_checkpoint=false"
    elif any(spec.budget.minutes and spec.train.save_model for spec in specs):
        kept["a checkpoint if its time runs out"] = "train.checkpoint_on_stop=false"
    if not kept or runs < 1:
        return None
    existing = next(
        path for path in (folder.absolute(), *folder.absolute().parents) if path.exists()
    )
    free = shutil.disk_usage(existing).free
    counts = {model: parameter_count(model) or 0 for model in {spec.model for spec in specs}}
    each = statistics.fmean(counts[spec.model] * _bytes_kept(spec) for spec in specs)
    amount = f"about {_size(each)} a run, and {_size(each * runs)} for {runs:,}"
    if not all(counts.values()):
        amount = f"{runs:,} in all, each as large as the model or more"
    saved = f"Each run will save {' and '.join(kept)}: {amount}"
    shrink = f"To keep only the measurements, add {' '.join(kept.values())}."
    if each * runs > free:
        raise BadInput(
            f"{saved}; only {_size(free)} is free in {existing}. No run was started. {shrink} "
            "Or make fewer runs, or set output_dir to a folder on a larger disk."
        )
    return f"{saved}; {_size(free)} is free. {shrink}"


def _bytes_kept(spec: RunSpec) -> float:
    """For each parameter of the model. An adapter is too small beside the model to count."""
    model, weights = spec.model, 4 if spec.model.dtype == "float32" else 2
    if spec.lora.rank:
        is_merged = model.dtype == "float32" and model.quantize == "none"
        return weights * (spec.train.save_model and (is_merged or model.init == "random"))
    checkpoint = sizing.checkpoint_bytes(model, spec.optimizer) * sizing.keeps_checkpoint(
        spec.train
    )
    if spec.budget.minutes and spec.train.save_model and spec.train.checkpoint_on_stop:
        # It ends in a checkpoint or in a model, and the first is larger.
        checkpoint = checkpoint or sizing.checkpoint_bytes(model, spec.optimizer) - weights
    return weights * (spec.train.save_model + spec.eval.keep_best) + checkpoint


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e8 else f"{count / 1e6:.1f} MB"
