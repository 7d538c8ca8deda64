"""The frontier plots: memory against time, and each of them against an error."""

from matplotlib.axes import Axes

from grpo_frontier.lab.report.analysis import Analysis
from grpo_frontier.lab.report.measures import HOST, MEMORY, TIME, Verdict
from grpo_frontier.lab.report.plots.marks import Marks
from grpo_frontier.lab.report.plots.scatter import scatter
from grpo_frontier.lab.report.plots.sheet import ALARM, ROW, Sheet, fitted
from grpo_frontier.lab.report.settings import Setting
from grpo_frontier.lab.report.wording import capital

_MOST_STOPPED = 6
_ALL_NAMED, _FOREMOST = 20, 12  # with more settings than the first, the key holds only the second


def memory_and_time(analysis: Analysis) -> Sheet | None:
    return _memory_against(analysis, TIME, "Peak memory against step time")


def device_and_host(analysis: Analysis) -> Sheet | None:
    if not _varies(analysis, HOST):
        return None
    return _memory_against(analysis, HOST, "GPU memory against host memory")


def costs_against(name: str, analysis: Analysis) -> Sheet | None:
    costs = [cost for cost in (MEMORY, TIME) if analysis.section.having(cost, name)]
    if not costs or not _varies(analysis, name):
        return None
    goods = capital(" and ".join(analysis.measures[cost].good for cost in costs))
    caption = (
        "Lower left is better. An approximation pays only if it lies clearly to the left of every "
        "setting below it, outside the shaded band."
    )
    sheet = Sheet(analysis.section, f"{goods} against {analysis.measures[name].title}", caption)
    return _draw(sheet, analysis, costs, name, [])


def _memory_against(analysis: Analysis, name: str, title: str) -> Sheet | None:
    settings = analysis.section.having(MEMORY, name)
    stopped = [s for s in analysis.section.settings if s.trial.status == "oom"]
    if not settings or len(settings) + len(stopped) < 2:
        return None
    caption = (
        "Lower left is better. A line joins the settings that no other of the same work beats in "
        "these two metrics. A point in a shaded box is within the noise of the one at its centre."
    )
    if stopped:
        caption += " A run that did not fit is drawn where it was stopped, and needs more."
    return _draw(Sheet(analysis.section, title, caption), analysis, [MEMORY], name, stopped)


def _draw(
    sheet: Sheet, analysis: Analysis, costs: list[str], name: str, stopped: list[Setting]
) -> Sheet:
    """From the top: the legend, what did not fit, a panel for each cost, and the key."""
    marks, y, xs = Marks(analysis), analysis.measures[name], [analysis.measures[c] for c in costs]
    settings = [s for s in analysis.section.having(name) if s.metrics.keys() & costs]
    marks.legend(sheet, settings)
    strips = sheet.panels(ROW * len(stopped[:_MOST_STOPPED]), below=0.1) if stopped else []
    panels = dict(
        zip(xs, sheet.panels(3.5 if y.floor else 4.3, [None] * len(xs), gap=0.3), strict=True)
    )
    stops = [s.trial.summary[MEMORY] for s in stopped if MEMORY in s.trial.summary]
    fronts = [s for x, axes in panels.items() for s in scatter(axes, marks, x, y, stops)]
    for axes in [*panels.values()][1:]:
        axes.set_ylabel("")
        axes.tick_params(labelleft=False)
    for strip in strips:
        strip.set_xlim(panels[xs[0]].get_xlim())
        _did_not_fit(strip, stopped, analysis.section.budgets_mib())

    named = list(dict.fromkeys([*(s for s in analysis.named if s in settings), *fronts]))
    few = len(settings) <= _ALL_NAMED
    named = list(dict.fromkeys([*named, *settings])) if few else (named or settings)[:_FOREMOST]
    columns = {x.title: marks.number(axes, named, x, y) for x, axes in panels.items()}
    marks.key(sheet, named, columns | {y.title: {setting: y.show(setting) for setting in named}})
    sheet.caption += " Numbers are rows of the table."
    if any("by #" in text for column in columns.values() for text in column.values()):
        sheet.caption += " Where points crowd, one is numbered, and the key says which lie by it."
    return sheet


def _did_not_fit(axes: Axes, stopped: list[Setting], budgets: list[float]) -> None:
    """These settings have no time to be drawn at, so each gets a row above the plot."""
    shown, (low, high) = stopped[:_MOST_STOPPED], axes.get_xlim()
    axes.set(xticks=[], yticks=[], ylim=(len(shown) - 0.5, -0.5), facecolor="#fdf1e9")
    axes.spines[:].set_visible(False)
    axes.set_ylabel("did\nnot fit", rotation=0, ha="right", va="center", color=ALARM, size=9)
    for row, setting in enumerate(shown):
        if row == _MOST_STOPPED - 1 and stopped != shown:
            text = f"and {len(stopped) - row:,} more"
        else:
            mib = setting.trial.summary.get(MEMORY, min([*budgets, high]))
            text = setting.numbered + (
                f" (in {setting.trial.phase})" if setting.trial.phase else ""
            )
        share = (mib - low) / (high - low)
        text = fitted(text, axes.get_position().width * max(share, 1 - share) - 0.2, 9)
        offset, side = (-9, "right") if share > 0.5 else (9, "left")
        axes.plot(mib, row, marker="X", ms=8, color=ALARM, mew=0, clip_on=False)
        label = axes.annotate(text, (mib, row), (offset, 0), "data", "offset points")
        label.set(ha=side, va="center", size=9)


def _varies(analysis: Analysis, name: str) -> bool:
    if name not in analysis.measures:
        return False
    measure, settings = analysis.measures[name], analysis.section.having(name)
    ends = min(settings, key=measure.cost), max(settings, key=measure.cost)
    return measure.verdict(*ends) is Verdict.BETTER
