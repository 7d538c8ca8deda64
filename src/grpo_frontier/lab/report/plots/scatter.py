"""One panel of a frontier plot: the settings, their frontier, its noise and the budget."""

import math
import statistics
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator, NullLocator

from grpo_frontier.lab.report.analysis import Analysis
from grpo_frontier.lab.report.measures import Measure
from grpo_frontier.lab.report.picks import beaten
from grpo_frontier.lab.report.plots.marks import NOISE, Marks, point
from grpo_frontier.lab.report.plots.sheet import ALARM, GREY, NUMBERS
from grpo_frontier.lab.report.settings import Setting
from grpo_frontier.lab.report.wording import capital

_MOST_BUDGETS = 3


def scatter(
    axes: Axes, marks: Marks, x: Measure, y: Measure, stops: Sequence[float] = ()
) -> list[Setting]:
    """Draw the settings that have both metrics, leave room for `stops`, and return the frontier."""
    analysis = marks.analysis
    settings = analysis.section.having(x.name, y.name)
    across, up = [x.of(s) for s in settings], [y.of(s) for s in settings]
    axes.set_xlim(axis_limits([*across, *budget_lines(axes, analysis, x, across, True), *stops], x))
    axes.set(xlabel=_axis_title(x), ylabel=_axis_title(y))
    ticks = MaxNLocator(round(axes.get_position().width + 0.5), steps=[1, 2, 2.5, 5, 10])
    axes.xaxis.set(major_formatter=NUMBERS, major_locator=ticks)
    axes.grid()
    if y.floor:
        _error_axis(axes, y.floor, max(map(y.of, analysis.section.having(y.name))))
    else:
        axes.set_ylim(axis_limits([*up, *budget_lines(axes, analysis, y, up, False)], y))
        axes.yaxis.set_major_formatter(NUMBERS)

    fronts, top = frontiers(analysis, x, y), axes.get_ylim()[1]
    for front in fronts:
        corners = [point(setting, x, y) for setting in front]
        steps = [(corners[0][0], top), *corners, (axes.get_xlim()[1], corners[-1][1])]
        axes.step(*zip(*steps, strict=True), where="post", color=GREY, lw=1.1, zorder=2)
    front = [setting for group in fronts for setting in group]
    wide, tall = 1 + (x.noise or 0), 1 + (y.noise or 0)
    for cost, height in (point(setting, x, y) for setting in front):
        # Against an error the box is a band, which shows what a larger error failed to buy.
        size = cost * wide - cost / wide, (top if y.floor else height * tall) - height / tall
        axes.add_artist(
            Rectangle((cost / wide, height / tall), *size, color=NOISE, lw=0, zorder=0.8)
        )
    marks.draw(axes, settings, x, y)
    return front


def _axis_title(measure: Measure) -> str:
    return capital(measure.title) + (f" ({measure.unit})" if measure.unit else "")


def budget_lines(
    axes: Axes, analysis: Analysis, measure: Measure, values: list[float], upright: bool
) -> list[float]:
    """Draw the budgets, but not one so far above every run that it would squeeze them together."""
    limits = analysis.section.budgets_mib(measure.name) if measure.unit == "MiB" else []
    limits = [limit for limit in limits if limit < 3 * max(values)][:_MOST_BUDGETS]
    for mib in limits:
        text = f"budget {mib:,.0f} MiB"
        if upright:
            axes.axvline(mib, color=ALARM, ls="--", lw=1.2)
            label = axes.annotate(
                text, (mib, 1), (4, -4), ("data", "axes fraction"), "offset points"
            )
            label.set(color=ALARM, size=9, rotation=90, va="top")
        else:
            axes.axhline(mib, color=ALARM, ls="--", lw=1.2)
            label = axes.annotate(
                text, (1, mib), (-4, 4), ("axes fraction", "data"), "offset points"
            )
            label.set(color=ALARM, size=9, ha="right")
    return limits


def frontiers(analysis: Analysis, x: Measure, y: Measure) -> list[list[Setting]]:
    """For each amount of work that has a choice, those unbeaten in two metrics, left to right."""
    found = []
    for group in analysis.like_work:
        drawn = [setting for setting in group if {x.name, y.name} <= setting.metrics.keys()]
        lost = beaten(drawn, {x.name: x.aim, y.name: y.aim})
        if len(drawn) > (1 if analysis.like_work[1:] else 0):
            found.append(sorted((setting for setting in drawn if setting not in lost), key=x.of))
    return found


def axis_limits(values: list[float], measure: Measure) -> tuple[float, float]:
    """They are never so narrow that noise fills the plot."""
    low, high = min(values), max(values)
    span = max(high - low, 2.5 * (measure.noise or 0.01) * statistics.fmean(values))
    middle = (low + high) / 2
    return max(middle - 0.66 * span, 0), middle + 0.62 * span


def _error_axis(axes: Axes, floor: float, largest: float) -> None:
    powers = range(round(math.log10(floor)), math.ceil(math.log10(largest)) + 1)
    ticks = [10.0**power for power in powers if 10.0**power < 3 * largest]
    axes.set(yscale="log", ylim=(floor / 3, 3 * largest))
    axes.set_yticks(ticks, [f"≤ {tick:g}" if tick < 2 * floor else f"{tick:g}" for tick in ticks])
    axes.yaxis.set_minor_locator(NullLocator())
