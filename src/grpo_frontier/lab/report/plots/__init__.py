"""The plots. The page shows the one of what differs, and the curves. The rest are only files."""

import math
from collections.abc import Callable
from functools import partial

from grpo_frontier.lab.report.analysis import Analysis
from grpo_frontier.lab.report.measures import (
    ENTROPY_ERROR,
    GRADIENT_ERROR,
    HOST,
    MEMORY,
    MISMATCH,
    TIME,
    Measure,
)
from grpo_frontier.lab.report.plots import lines, rows, scatter
from grpo_frontier.lab.report.plots.figure import Plot, Sheet, house_style
from grpo_frontier.lab.results.comparison import REWARD

_AGAINST_MEMORY = {
    REWARD: "accuracy",
    TIME: "frontier",
    HOST: "host",
    ENTROPY_ERROR: "entropy-frontier",
    GRADIENT_ERROR: "gradient-frontier",
}
_LENGTH = "rollout.max_new_tokens"
_BY_LENGTH = {MEMORY: "Peak memory (MiB)", TIME: "Step time (s)", MISMATCH: "Sampling error"}
_OTHERS: dict[str, Callable[[Analysis], Sheet | None]] = {
    "held-out": partial(lines.reward_by_step, held_out=True),
    "reward": partial(lines.reward_by_step, held_out=False),
    "length": partial(lines.against_key, key=_LENGTH, panels=_BY_LENGTH),
    "entropy-k": partial(
        lines.against_key, key="entropy.k", panels={ENTROPY_ERROR: "Entropy error (nats)"}
    ),
    "gradient-k": partial(
        lines.against_key, key="head.k", panels={GRADIENT_ERROR: "Gradient error"}
    ),
    "reward-paired": rows.differences_by_seed,
    "phases": rows.peaks_by_phase,
    "graphs": rows.graph_buckets,
}
NAMES = (*_AGAINST_MEMORY.values(), "objective", *_OTHERS)


def draw(analysis: Analysis) -> list[Plot]:
    with house_style():
        found = sheets(analysis)
        places = {first(analysis, found): "answer", "held-out": "curves", "reward": "curves"}
        return [Plot(n, s.title, s.caption, s.png(), places.get(n, "")) for n, s in found.items()]


def sheets(analysis: Analysis) -> dict[str, Sheet]:
    found = {name: make(analysis) for name, make in _OTHERS.items()}
    usual = [analysis.measures[name] for name in (REWARD, TIME) if name in analysis.measures]
    for measure in dict.fromkeys([*_telling(analysis), *usual]):
        if not found.get(name := _AGAINST_MEMORY.get(measure.name, "objective")):
            found[name] = scatter.memory_against(analysis, measure)
    return {name: sheet for name, sheet in found.items() if sheet}


def first(analysis: Analysis, drawn: dict[str, Sheet]) -> str:
    """The name of the plot that stands beside the answer."""
    is_even = len({len(group) for group in analysis.groups}) == 1  # as in a grid over lengths
    names = ["length"] if is_even and analysis.section.work_keys == [_LENGTH] else []
    names += [_AGAINST_MEMORY.get(measure.name, "objective") for measure in _telling(analysis)]
    return next((name for name in (*names, "frontier", "phases") if name in drawn), "")


def _telling(analysis: Analysis) -> list[Measure]:
    """The metrics that differ, the objectives first. Reward counts too where it may differ, and
    where seeds bound the price of a lossy setting."""

    def may_differ(measure: Measure) -> bool:
        return any(
            measure.may_be_worse(one, base)
            or measure.may_be_worse(base, one)
            or (one.lossy != base.lossy and last.gap and last.margin < math.inf)
            for one, base in measure.baselines.items()
            for last in [measure.differences[one].last]
        )

    idle = (MEMORY,) if analysis.section.on_gpu else (MEMORY, HOST)
    measures = [m for m in analysis.measures.values() if m.name not in idle]
    found = [m for m in measures if m in analysis.differing or may_differ(m)]
    return sorted(found, key=lambda measure: measure not in analysis.aims)
