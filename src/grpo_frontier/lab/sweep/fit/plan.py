"""For `fit`: what a trial runs, what it is held to, and which trial is the fastest."""

import statistics
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import ClassVar, Self

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.overrides import keys_of, parse, written
from grpo_frontier.lab.config.space import Point, choice
from grpo_frontier.lab.results.constraints import Constraint
from grpo_frontier.lab.results.sweep import NOT_EXACT, Trial
from grpo_frontier.lab.runs.process import run_preview
from grpo_frontier.lab.sweep.plan import Plan
from grpo_frontier.records import RunFolder, RunResult
from grpo_frontier.spec import RunSpec, flatten
from grpo_frontier.spec.defaults import AUTO, AUTOMATIC
from grpo_frontier.spec.levers import Lever, exact_levers, table

BUDGETS = {"device_gib": "memory/peak_mib", "host_gib": "memory/host_peak_mib"}
# DeepSpeed allocates the optimizer's state in the first step, so the peak may come in the second.
# The first is also left out of the step time.
_TRIAL_STEPS = 3


@dataclass(frozen=True)
class FitPlan(Plan):
    longest_prompt: int = 0
    trial_overrides: list[str] = field(default_factory=list)  # they make a run the worst case
    keeps_weights: ClassVar[bool] = False  # a trial saves only for the memory that saving takes

    @classmethod
    def of(cls, plan: Plan) -> Self:
        if plan.dimensions:
            key = plan.dimensions[0].key
            raise BadInput(f"fit chooses what to vary by itself. Give {key} one value.")
        spec, headroom = plan.composer.spec(plan.fixed), plan.settings.headroom
        if spec.train.auto_memory:
            raise BadInput("fit and preset=auto both choose the memory settings. Use one of them.")
        longest = longest_prompt(spec)
        limits = [
            Constraint(metric, "<=", round(gib * 1024 * (1 - headroom), 1))
            for key, metric in BUDGETS.items()
            if (gib := getattr(spec.budget, key))
        ]
        overrides = worst_case(spec, longest, headroom)
        asked = {item.name: getattr(plan, item.name) for item in fields(plan)}
        fit = cls(**asked, longest_prompt=longest, trial_overrides=overrides)
        dimensions = [choice(x.key, [*x.leaner, *x.faster]) for x in fit.levers(on_gpu=True)]
        return replace(fit, dimensions=dimensions, constraints=[*plan.constraints, *limits])

    @property
    def pinned(self) -> frozenset[str]:
        """What a fit leaves alone: the keys and groups that the user has set, and the head."""
        return keys_of(self.composer.on_base(self.fixed)) | {"head"}

    def levers(self, on_gpu: bool) -> list[Lever]:
        spec = self.composer.spec(self.fixed)
        return exact_levers(table(spec, self.longest_prompt, on_gpu), self.pinned)

    def runs(
        self, point: Point, between: Sequence[str] = (), count: int | None = None
    ) -> list[list[str]]:
        return super().runs(point, [*self.trial_overrides, *between], count)

    def predicted_spec(self, point: Point) -> RunSpec:
        """On the real task, whose data and rewards take memory too."""
        spec = self.composer.spec(self.overrides(point))
        return spec.with_values(spec.budget.with_headroom(self.settings.headroom))

    def judged(self, trial: Trial, results: Sequence[RunResult]) -> Trial:
        trial, spec = super().judged(trial, results), self.spec(trial.point)
        if trial.status == "ok":
            trial = replace(trial, overrides=as_tried(trial.overrides, spec, trial.summary))
        is_lossy = spec.is_lossier_than(self.spec({}))
        return replace(trial, broken=[*trial.broken, NOT_EXACT]) if is_lossy else trial

    def with_choice(self, trials: Sequence[Trial], folder: Path) -> list[Trial]:
        """Only the fastest feasible trial is on the frontier.

        Trials that sample alike are given the same time for it, so the update's time decides among
        them, and not the noise of sampling.
        """
        if list(self.settings.objectives) != ["time/step_s"]:
            return list(trials)
        feasible = [trial for trial in trials if trial.feasible]
        keys = [x.key for x in self.levers(on_gpu=True) if not x.phases or "rollout" in x.phases]

        def sampling(trial: Trial) -> float:
            curves = (RunFolder(folder / name).curves() for name in trial.runs)
            warm = [steps[n]["time/rollout_s"] for steps in curves for n in steps if n > 1]
            return statistics.median(warm or [0.0])

        def seconds(trial: Trial) -> float:
            alike = (t for t in feasible if all(t.point.get(k) == trial.point.get(k) for k in keys))
            return trial.summary["time/step_s"] - sampling(trial) + min(map(sampling, alike))

        fastest = min(feasible, key=seconds, default=None)
        return [replace(trial, frontier=trial is fastest) for trial in trials]


def worst_case(spec: RunSpec, longest: int, headroom: float) -> list[str]:
    """Overrides for a short run in which every prompt and completion is as long as it can be."""
    batch = spec.train.prompts * spec.train.group_size
    held_out = batch if spec.task.eval_size is None else min(spec.task.eval_size, batch)
    changes = flatten(spec.as_synthetic(longest, held_out).to_dict()) | {
        "train.steps": _TRIAL_STEPS,
        "train.checkpoint_every": _TRIAL_STEPS if spec.train.checkpoint_every else 0,
        "budget.minutes": None,
        # Finishing under these is the test, since a GPU's allocator fills whatever it may.
        **spec.budget.with_headroom(headroom),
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


def longest_prompt(spec: RunSpec) -> int:
    """In tokens. Only the worker's side can tokenize, and it also checks the data on the way."""
    if spec.task.name == "synthetic" and spec.task.max_prompt_tokens:
        return spec.task.max_prompt_tokens
    with tempfile.TemporaryFile() as log:
        code = run_preview(spec, "--longest-prompt", output=log)
        log.seek(0)
        said = log.read().decode(errors="replace").strip().splitlines()
    if code:
        raise BadInput(said[-1] if said else f"Reading the task failed ({code}).")
    return int([line for line in said if line.isdecimal()][-1])
