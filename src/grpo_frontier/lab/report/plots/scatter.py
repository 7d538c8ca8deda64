"""One panel of a frontier plot: the settings, their frontier, its noise and the budget."""

import math
import statistics
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator, NullLocator

from grpo_frontier.lab.report.analysis import Analysis
from grpo_frontier.lab.report.measures import Measure
from grpo_frontier.lab.report.plots.marks import NOISE, Marks, point
from grpo_frontier.lab.report.plots.sheet import ALARM, GREY, NUMBERS
from grpo_frontier.lab.report.settings import Setting
from grpo_frontier.lab.report.wording import capital
from grpo_frontier.lab.results.frontier import with_frontier

_MOST_BUDGETS = 3


def scatter(
    axes: Axes, marks: Marks, x: Measure, y: Measure, stops: Sequence[float] = ()
) -> list[Setting]:
    """Draw the settings that have both metrics, leave room for `stops`, and return the frontier."""
    analysis = marks.analysis
    settings = analysis.section.having(x.name, y.name)
    across, up = [x.of(s) for s in settings], [y.of(s) for s in settings]
    axes.set_xlim(_limits([*across, *_budgets(axes, analysis, x, across, True), *stops], x))
    axes.set(xlabel=_axis_title(x), ylabel=_axis_title(y))
    ticks = MaxNLocator(round(axes.get_position().width + 0.5), steps=[1, 2, 2.5, 5, 10])
    axes.xaxis.set(major_formatter=NUMBERS, major_locator=ticks)
    axes.grid()
    if y.floor:
        _error_axis(axes, y.floor, max(map(y.of, analysis.section.having(y.name))))
    else:
        axes.set_ylim(_limits([*up, *_budgets(axes, analysis, y, up, False)], y))
        axes.yaxis.set_major_formatter(NUMBERS)

    front = _frontier(analysis, settings, x, y)
    corners, top = [point(setting, x, y) for setting in front], axes.get_ylim()[1]
    if front:
        steps = [(corners[0][0], top), *corners, (axes.get_xlim()[1], corners[-1][1])]
        axes.step(*zip(*steps, strict=True), where="post", color=GREY, lw=1.1, zorder=2)
    for setting, (cost, height) in zip(front, corners, strict=True):
        wide, tall = (
            1 + (m.noise or 0) * min(m.leeway(setting, s) for s in settings) for m in (x, y)
        )
        # Against an error the box is a band, which shows what a larger error failed to buy.
        size = cost * wide - cost / wide, (top if y.floor else height * tall) - height / tall
        axes.add_artist(
            Rectangle((cost / wide, height / tall), *size, color=NOISE, lw=0, zorder=0.8)
        )
    marks.draw(axes, settings, x, y)
    return front


def _axis_title(measure: Measure) -> str:
    return capital(measure.title) + (f" ({measure.unit})" if measure.unit else "")


def _budgets(
    axes: Axes, analysis: Analysis, measure: Measure, values: list[float], upright: bool
) -> list[float]:
    """Draw the budgets, but not one so far above every run that it would squeeze them together."""
    limits = analysis.section.budgets_mib(measure.name) if measure.unit == "MiB" else []
    limits = [limit for limit in limits if limit < 3 * max(values)][:_MOST_BUDGETS]
    for mib in limits:
        text = f"budget {mib / 1024:g} GiB"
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


def _frontier(analysis: Analysis, settings: list[Setting], x: Measure, y: Measure) -> list[Setting]:
    """From left to right. A dominated setting is kept off it, even if noise puts it ahead."""
    standing = [setting for setting in settings if analysis.state_of(setting) == "standing"]
    trials = with_frontier([s.trial for s in standing], {x.name: "minimize", y.name: "minimize"})
    front = sorted((s for s, t in zip(standing, trials, strict=True) if t.frontier), key=x.of)
    # Errors below the floor are drawn alike, so only the first of them is a step down.
    first_nil = next((index for index, s in enumerate(front) if y.of(s) <= y.floor), len(front))
    return front[: first_nil + 1]


def _limits(values: list[float], measure: Measure) -> tuple[float, float]:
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
