"""For `fit`: what a trial runs, what it is held to, and which trial is the fastest."""

import math
import statistics
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.overrides import parse, written
from grpo_frontier.lab.results.constraints import Constraint
from grpo_frontier.lab.results.sweep import Trial
from grpo_frontier.lab.runs.process import run_module
from grpo_frontier.records import RunFolder
from grpo_frontier.spec import RunSpec, flatten
from grpo_frontier.spec.defaults import AUTO, AUTOMATIC

_PREVIEW = "grpo_frontier.worker.preview"
# DeepSpeed allocates the optimizer's state in the first step, so the peak may come in the second.
# The first is also left out of the step time.
_TRIAL_STEPS = 3


def budget_limits(spec: RunSpec, headroom: float) -> list[Constraint]:
    budgets = {
        "memory/peak_mib": spec.budget.device_gib,
        "memory/host_peak_mib": spec.budget.host_gib,
    }
    return [
        Constraint(metric, "<=", round(gib * 1024 * (1 - headroom), 1))
        for metric, gib in budgets.items()
        if gib
    ]


def with_headroom(spec: RunSpec, headroom: float) -> dict[str, float]:
    """The budgets that a trial is capped at. Finishing under them is the test.

    A GPU's allocator fills whatever it may with cached blocks, so its peak alone would say little.
    """
    budgets = {"budget.device_gib": spec.budget.device_gib, "budget.host_gib": spec.budget.host_gib}
    return {
        key: math.floor(1e4 * gib * (1 - headroom)) / 1e4 or gib
        for key, gib in budgets.items()
        if gib
    }


def worst_case(spec: RunSpec, longest: int, headroom: float) -> list[str]:
    """Overrides for a short run in which every prompt and completion is as long as it can be."""
    batch = spec.train.prompts * spec.train.group_size
    held_out = batch if spec.task.eval_size is None else min(spec.task.eval_size, batch)
    changes = flatten(spec.as_synthetic(longest, held_out).to_dict()) | {
        "train.steps": _TRIAL_STEPS,
        "train.checkpoint_every": _TRIAL_STEPS if spec.train.checkpoint_every else 0,
        "budget.minutes": None,
        **with_headroom(spec, headroom),
    }
    # An `auto` would follow the synthetic task, and not the user's.
    before = flatten(spec.to_dict()) | dict.fromkeys(AUTOMATIC, AUTO)
    return [written(key, value) for key, value in changes.items() if value != before[key]]


def as_tried(command: list[str], spec: RunSpec, summary: Mapping[str, float]) -> list[str]:
    """Full-length sequences can leave room in a micro-batch that shorter ones would fill.

    An automatic size is fixed too, since it might come out larger another time.
    """
    key, limit = "train.micro_batch_tokens", spec.train.micro_batch_tokens
    largest = int(summary.get("update/largest_micro_batch", limit))
    if 0 < limit <= largest:
        return command
    return [text for text in command if parse(text).key_or_group != key] + [f"{key}={largest}"]


def with_fastest(trials: Sequence[Trial], sweep: Path) -> list[Trial]:
    """Put only the fastest feasible trial on the frontier.

    Trials that sample alike are given the same time for it, so the update's time decides among
    them, and not the noise of sampling.
    """
    feasible = [trial for trial in trials if trial.feasible]

    def sampling(trial: Trial) -> float:
        curves = (RunFolder(sweep / name).curves() for name in trial.runs)
        warm = [steps[n]["time/rollout_s"] for steps in curves for n in steps if n > 1]
        return statistics.median(warm or [0.0])

    def seconds(trial: Trial) -> float:
        keys = ("cuda_graph", "rollout.max_sequences")
        alike = (t for t in feasible if all(t.point.get(k) == trial.point.get(k) for k in keys))
        return trial.summary["time/step_s"] - sampling(trial) + min(map(sampling, alike))

    fastest = min(feasible, key=seconds, default=None)
    return [replace(trial, frontier=trial is fastest) for trial in trials]


def longest_prompt(spec: RunSpec) -> int:
    """In tokens. Only the worker's side can tokenize, and it also checks the data on the way."""
    if spec.task.name == "synthetic" and spec.task.max_prompt_tokens:
        return spec.task.max_prompt_tokens
    with tempfile.TemporaryDirectory(prefix="grpo-frontier-") as scratch:
        folder = RunFolder(Path(scratch))
        folder.write_spec(spec)
        with folder.log_file.open("wb") as log:
            code = run_module(_PREVIEW, folder.spec_file, "--longest-prompt", output=log)
        said = folder.log_file.read_text(errors="replace").strip().splitlines()
    if code:
        raise BadInput(said[-1] if said else f"Reading the task failed ({code}).")
    return int([line for line in said if line.isdecimal()][-1])
