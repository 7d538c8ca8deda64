"""The plots. The page shows the one of what differs, and the curves. The rest are only files."""

from grpo_frontier.lab.report.analysis import Analysis
from grpo_frontier.lab.report.measures import (
    ENTROPY_ERROR,
    GRADIENT_ERROR,
    HOST,
    MEMORY,
    TIME,
    Measure,
)
from grpo_frontier.lab.report.plots import lines, scatter
from grpo_frontier.lab.report.plots.figure import Plot, Sheet, house_style
from grpo_frontier.lab.results.comparison import REWARD

_AGAINST_MEMORY = {
    REWARD: "accuracy",
    TIME: "frontier",
    HOST: "host",
    ENTROPY_ERROR: "entropy-frontier",
    GRADIENT_ERROR: "gradient-frontier",
}
NAMES = (*_AGAINST_MEMORY.values(), "objective", "held-out", "reward")


def draw(analysis: Analysis) -> list[Plot]:
    with house_style():
        found = sheets(analysis)
        places = {first(analysis, found): "answer", "held-out": "curves", "reward": "curves"}
        return [Plot(n, s.title, s.caption, s.png(), places.get(n, "")) for n, s in found.items()]


def sheets(analysis: Analysis) -> dict[str, Sheet]:
    found = {
        name: lines.reward_by_step(analysis, name == "held-out") for name in ("held-out", "reward")
    }
    usual = [analysis.measures[name] for name in (REWARD, TIME) if name in analysis.measures]
    for measure in dict.fromkeys([*_telling(analysis), *usual]):
        if not found.get(name := _AGAINST_MEMORY.get(measure.name, "objective")):
            found[name] = scatter.memory_against(analysis, measure)
    return {name: sheet for name, sheet in found.items() if sheet}


def first(analysis: Analysis, drawn: dict[str, Sheet]) -> str:
    """The name of the plot that stands beside the answer."""
    names = [_AGAINST_MEMORY.get(measure.name, "objective") for measure in _telling(analysis)]
    return next((name for name in (*names, "frontier") if name in drawn), "")


def _telling(analysis: Analysis) -> list[Measure]:
    """The metrics that differ, the objectives first. One that only seeds can judge counts too if
    its values vary, where it is an objective or the price of a lossy setting."""
    section = analysis.section

    def is_at_stake(measure: Measure) -> bool:
        matters = measure.name in analysis.asked or any(s.lossy for s in section.finished)
        values = {measure.of(setting) for setting in section.having(measure.name)}
        return measure.noise is None and matters and len(values) > 1

    idle = (MEMORY,) if section.on_gpu else (MEMORY, HOST)
    measures = [m for m in analysis.measures.values() if m.name not in idle]
    found = [m for m in measures if m in analysis.differing or is_at_stake(m)]
    return sorted(found, key=lambda measure: measure not in analysis.aims)
