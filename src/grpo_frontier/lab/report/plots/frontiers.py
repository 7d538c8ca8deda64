"""The frontier figures: memory against time, and each of them against an error."""

from grpo_frontier.lab.report.analysis import Analysis
from grpo_frontier.lab.report.measures import (
    ENTROPY_ERROR,
    GRADIENT_ERROR,
    HOST,
    MEMORY,
    TIME,
    Verdict,
)
from grpo_frontier.lab.report.plots.budget import MOST_STOPPED, did_not_fit
from grpo_frontier.lab.report.plots.marks import LEFT, LEGEND, legend
from grpo_frontier.lab.report.plots.scatter import axis_title, scatter
from grpo_frontier.lab.report.plots.sheet import (
    MARGIN,
    ROW,
    WIDTH,
    Sheet,
)
from grpo_frontier.lab.report.settings import Setting
from grpo_frontier.lab.report.wording import capital

_FOOT = 0.6  # inches


def memory_and_time(analysis: Analysis) -> Sheet | None:
    return _memory_against(analysis, TIME, "Peak memory against step time")


def device_and_host(analysis: Analysis) -> Sheet | None:
    if not _varies(analysis, HOST):
        return None
    return _memory_against(analysis, HOST, "GPU memory against host memory")


def against_entropy_error(analysis: Analysis) -> Sheet | None:
    return _costs_against(analysis, ENTROPY_ERROR)


def against_gradient_error(analysis: Analysis) -> Sheet | None:
    return _costs_against(analysis, GRADIENT_ERROR)


def _memory_against(analysis: Analysis, name: str, title: str) -> Sheet | None:
    settings = _having(analysis, MEMORY, name)
    stopped = [s for s in analysis.section.settings if s.trial.status == "oom"]
    if not settings or len(settings) + len(stopped) < 2:
        return None
    strip = ROW * min(len(stopped), MOST_STOPPED) + 0.1 * bool(stopped)
    caption = (
        "Lower left is better. The line joins the settings that no other beats in these two "
        "figures. A point inside a shaded box is no different from the setting at its centre."
    )
    if stopped:
        caption += " A run that did not fit is drawn where it was stopped, and needs more."
    sheet = Sheet(analysis.section, title, LEGEND + strip + 4.3 + _FOOT, caption)
    axes = sheet.panel(LEFT, LEGEND + strip, WIDTH - LEFT - MARGIN, 4.3)
    x, y = analysis.measures[MEMORY], analysis.measures[name]
    stops = [s.trial.summary[MEMORY] for s in stopped if MEMORY in s.trial.summary]
    scatter(sheet, axes, analysis, settings, x, y, stops, name_all=True)
    axes.set_ylabel(axis_title(y))
    if stopped:
        did_not_fit(sheet, axes, stopped, analysis.section.budgets_mib(MEMORY))
    legend(sheet, analysis, settings)
    return sheet


def _costs_against(analysis: Analysis, name: str) -> Sheet | None:
    costs = [cost for cost in (MEMORY, TIME) if _having(analysis, cost, name)]
    if not costs or not _varies(analysis, name):
        return None
    error = analysis.measures[name]
    title = f"{capital(' and '.join(analysis.measures[c].good for c in costs))} against "
    caption = (
        "Lower left is better. An approximation pays only if it lies clearly to the left of every "
        "setting below it, outside the shaded band. Numbers are rows of the table."
    )
    sheet = Sheet(analysis.section, title + error.title, LEGEND + 3.5 + _FOOT, caption)
    width = (WIDTH - LEFT - MARGIN - 0.3 * (len(costs) - 1)) / len(costs)
    for index, cost in enumerate(costs):
        axes = sheet.panel(LEFT + index * (width + 0.3), LEGEND, width, 3.5)
        settings = _having(analysis, cost, name)
        scatter(sheet, axes, analysis, settings, analysis.measures[cost], error, [], False)
        axes.tick_params(labelleft=index == 0)
        axes.set_ylabel("" if index else axis_title(error))
    legend(sheet, analysis, _having(analysis, name))
    return sheet


def _having(analysis: Analysis, *names: str) -> list[Setting]:
    return [s for s in analysis.section.finished if all(name in s.figures for name in names)]


def _varies(analysis: Analysis, name: str) -> bool:
    if name not in analysis.measures:
        return False
    measure, settings = analysis.measures[name], _having(analysis, name)
    ends = min(settings, key=measure.cost), max(settings, key=measure.cost)
    return measure.verdict(*ends) is Verdict.BETTER
