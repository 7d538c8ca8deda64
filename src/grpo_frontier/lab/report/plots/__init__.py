"""The figures. Each function gives None when the runs have nothing to say on its subject."""

from collections.abc import Callable

from grpo_frontier.lab.report.analysis import Analysis
from grpo_frontier.lab.report.plots import errors, frontiers, graphs, importance, phases, rewards
from grpo_frontier.lab.report.plots.sheet import Plot, Sheet, house_style

_PLOTS: dict[str, Callable[[Analysis], Sheet | None]] = {
    "frontier": frontiers.memory_and_time,
    "host": frontiers.device_and_host,
    "entropy-frontier": frontiers.against_entropy_error,
    "gradient-frontier": frontiers.against_gradient_error,
    "phases": phases.peaks_by_phase,
    "entropy-k": errors.entropy_against_k,
    "gradient-k": errors.gradient_against_k,
    "reward": rewards.curves,
    "reward-paired": rewards.paired_differences,
    "graphs": graphs.sizes_and_padding,
    "mattered": importance.which_mattered,
}
NAMES = tuple(_PLOTS)


def draw(analysis: Analysis) -> list[Plot]:
    with house_style():
        sheets = ((name, make(analysis)) for name, make in _PLOTS.items())
        return [sheet.finish(name) for name, sheet in sheets if sheet]
