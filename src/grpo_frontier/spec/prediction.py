"""A run's memory and time as they are predicted without running. No run was measured."""

from dataclasses import dataclass, field
from typing import Any

from grpo_frontier.spec.run import RunSpec

PEAK, HOST_PEAK = "memory/peak_mib", "memory/host_peak_mib"
STEP = "time/step_s"

WEIGHTS, GRADIENTS, STATE = "weights", "gradients", "optimizer state"
ACTIVATIONS, HEAD, CACHE, GRAPHS = "activations", "head", "KV cache", "graphs"
SLACK, RUNTIME = "allocator slack", "runtime"
PARTS = (WEIGHTS, GRADIENTS, STATE, ACTIVATIONS, HEAD, CACHE, GRAPHS, SLACK, RUNTIME)


class CannotPredict(Exception):
    """Some part of the run cannot be modelled, so there is no total. The message names it."""


def subject_of(spec: RunSpec) -> object:
    """Equal for settings that one predictor can take."""
    return spec.model.name, spec.model.init, spec.model.revision, spec.task


@dataclass(frozen=True)
class Prediction:
    """Of one process, in MiB and seconds."""

    summary: dict[str, float]  # by a run's metric names; a GPU's time is its ends' geometric mean
    phase: str  # of the peak
    parts_by_phase: dict[str, dict[str, float]]  # those of a phase add up to its peak
    host_by_phase: dict[str, float]
    gpu: str | None  # None for this machine's CPU
    limits: dict[str, float]  # by metric, the most that fits
    over: list[str]  # those of the limits that the run would pass
    effective: dict[str, Any] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    # On a GPU: the fast and the slow end of each time in the summary, and whose rates gave them.
    time_ranges: dict[str, list[float]] = field(default_factory=dict)
    timed_as: str | None = None

    @property
    def fits(self) -> bool:
        return not self.over

    @property
    def parts(self) -> dict[str, float]:
        return self.parts_by_phase[self.phase]

    @property
    def largest_part(self) -> str:
        return max(self.parts, key=self.parts.__getitem__)

    @property
    def limit(self) -> float:
        """The most that a phase's parts may add up to. On a CPU, both budgets hold them."""
        return self.limits[PEAK] if self.gpu else min(self.limits.values())

    @property
    def load(self) -> float:
        """The largest of its peaks as a share of that peak's limit."""
        return max((self.summary[name] / most for name, most in self.limits.items()), default=0.0)
