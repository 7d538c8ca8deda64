"""The plots. Each function gives None when the runs have nothing to say on its subject."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from grpo_frontier.lab.report.analysis import Analysis
from grpo_frontier.lab.report.measures import ENTROPY_ERROR, GRADIENT_ERROR
from grpo_frontier.lab.report.plots import (
    accuracy,
    errors,
    frontiers,
    graphs,
    importance,
    length,
    phases,
    rewards,
)
from grpo_frontier.lab.report.plots.sheet import Plot, Sheet, house_style

_PLOTS: dict[str, Callable[[Analysis], Sheet | None]] = {
    "accuracy": accuracy.memory_and_reward,
    "length": length.costs_against_length,
    "frontier": frontiers.memory_and_time,
    "host": frontiers.device_and_host,
    "entropy-frontier": partial(frontiers.costs_against, ENTROPY_ERROR),
    "gradient-frontier": partial(frontiers.costs_against, GRADIENT_ERROR),
    "phases": phases.peaks_by_phase,
    "entropy-k": errors.entropy_against_k,
    "gradient-k": errors.gradient_against_k,
    "reward": rewards.curves,
    "reward-paired": rewards.differences,
    "graphs": graphs.buckets_and_padding,
    "mattered": importance.which_mattered,
}
NAMES = tuple(_PLOTS)


def draw(analysis: Analysis) -> list[Plot]:
    with house_style():
        sheets = ((name, make(analysis)) for name, make in _PLOTS.items())
        drawn = [sheet.finish(name) for name, sheet in sheets if sheet]
        if narrow := accuracy.memory_and_reward(analysis, accuracy.NARROW):
            drawn[0] = replace(drawn[0], narrow=narrow.finish("").png)
    return drawn
