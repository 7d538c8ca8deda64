"""One panel of a frontier figure: the settings, their frontier, its noise and their labels."""

import math
import statistics
import textwrap
from collections import defaultdict

from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from grpo_frontier.lab.report.analysis import Analysis
from grpo_frontier.lab.report.measures import (
    ROUNDING,
    Measure,
)
from grpo_frontier.lab.report.picks import Pick
from grpo_frontier.lab.report.plots import tags
from grpo_frontier.lab.report.plots.budget import budget_line, budgets_near
from grpo_frontier.lab.report.plots.marks import NOISE, marker, palette_of, state_of
from grpo_frontier.lab.report.plots.sheet import (
    GREY,
    INK,
    NUMBERS,
    Sheet,
    numbered,
)
from grpo_frontier.lab.report.settings import Setting
from grpo_frontier.lab.report.wording import capital
from grpo_frontier.lab.results.frontier import with_frontier

_MOST_NAMED, _MOST_NUMBERED = 18, 30
_SHORT_LABEL = 42  # characters


def scatter(
    sheet: Sheet,
    axes: Axes,
    analysis: Analysis,
    settings: list[Setting],
    x: Measure,
    y: Measure,
    stops: list[float],
    name_all: bool,
) -> None:
    at = {s: (x.of(s), max(y.of(s), y.floor)) for s in settings}
    across, up = [point[0] for point in at.values()], [point[1] for point in at.values()]
    budgets = budgets_near(analysis, x, across)
    axes.set(xlim=_limits([*across, *budgets, *stops], x), xlabel=axis_title(x))
    ticks = MaxNLocator(9 if name_all else 5, steps=[1, 2, 2.5, 5, 10])
    axes.xaxis.set(major_formatter=NUMBERS, major_locator=ticks)
    axes.grid()
    ceilings = budgets_near(analysis, y, up)
    if y.floor:
        _error_axis(axes, max(s.figures.get(y.name, 0) for s in analysis.section.finished))
    else:
        axes.set_ylim(_limits([*up, *ceilings], y))
        axes.yaxis.set_major_formatter(NUMBERS)
    lines = [budget_line(axes, mib, upright=True) for mib in budgets]
    lines += [budget_line(axes, mib, upright=False) for mib in ceilings]

    front = _frontier(analysis, settings, x, y)
    if front:
        lines.append(_staircase(axes, [at[setting] for setting in front]))
    for setting in front:
        shares = [(m.noise or 0) * min(m.leeway(setting, s) for s in settings) for m in (x, y)]
        _noise_box(axes, at[setting], shares, upwards=bool(y.floor))

    palette, groups = palette_of(analysis), defaultdict(list)
    for setting in settings:
        groups[state_of(analysis, setting), palette.index(setting)].append(at[setting])
    for (state, index), points in groups.items():
        style = marker(index, state)
        style["ms"] *= 0.55 if len(settings) > 60 and state != "standing" else 1
        axes.plot(*zip(*points, strict=True), **style, zorder=3 + (state == "standing"))
    labels = _labels(analysis, settings, front, name_all)
    named = []
    for setting, text in labels.items():
        won = [pick for pick in analysis.picks if pick.setting is setting]
        note = _honours(won) if name_all and len(analysis.section.feasible) > 1 else ""
        colour = INK if state_of(analysis, setting) == "standing" else GREY
        named.append(tags.Tag(*at[setting], text, colour, bool(won), note))
    tags.place(sheet, axes, named, list(at.values()), lines)


def axis_title(measure: Measure) -> str:
    return capital(measure.title) + f" ({measure.unit})" * bool(measure.unit)


def _frontier(analysis: Analysis, settings: list[Setting], x: Measure, y: Measure) -> list[Setting]:
    """From left to right. A dominated setting is kept off it, even if noise puts it ahead."""
    standing = [setting for setting in settings if state_of(analysis, setting) == "standing"]
    trials = with_frontier([s.trial for s in standing], {x.name: "minimize", y.name: "minimize"})
    front = sorted((s for s, t in zip(standing, trials, strict=True) if t.frontier), key=x.of)
    # Errors below the floor are drawn alike, so only the first of them is a step down.
    first_nil = next((index for index, s in enumerate(front) if y.of(s) <= y.floor), len(front))
    return front[: first_nil + 1]


def _staircase(axes: Axes, points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    corners = [(points[0][0], axes.get_ylim()[1])]
    for point in points:
        corners += [(point[0], corners[-1][1]), point]
    corners.append((axes.get_xlim()[1], corners[-1][1]))
    axes.plot(*zip(*corners, strict=True), color=GREY, lw=1.1, zorder=2)
    return corners


def _labels(
    analysis: Analysis, settings: list[Setting], front: list[Setting], name_all: bool
) -> dict[Setting, str]:
    """Names for all where they have room; otherwise for the foremost, and numbers for more."""
    picked = [s for s in dict.fromkeys(pick.setting for pick in analysis.picks) if s in settings]
    ranked = list(dict.fromkeys([*picked, *front, *settings]))
    longest = max(len(setting.label) for setting in settings)
    star = {s: "*" * bool(s.time_doubt) for s in settings}
    if name_all and (
        len(settings) <= 6 or (len(settings) <= _MOST_NAMED and longest <= _SHORT_LABEL)
    ):
        return {setting: _wrapped(setting.label + star[setting]) for setting in ranked}
    foremost = list(dict.fromkeys([*picked, *front]))
    room = 5 if len(settings) <= _MOST_NUMBERED else len(picked)
    named = foremost[:room] if name_all or longest <= _SHORT_LABEL * 0.7 else []
    labels = {s: _wrapped(numbered(s) + star[s]) for s in named}
    rest = ranked if len(settings) <= _MOST_NUMBERED else foremost[:12]
    return labels | {s: f"#{s.number}{star[s]}" for s in rest if s not in labels}


def _honours(won: list[Pick]) -> str:
    """A tie is said, as the picture may show another setting a little ahead."""
    titles = [
        pick.title + " (tie)" * (pick.equals > 0 and pick.measures[0].is_cost) for pick in won
    ]
    return "\n".join(", ".join(titles[start : start + 2]) for start in range(0, len(titles), 2))


def _wrapped(label: str) -> str:
    return textwrap.fill(label, _SHORT_LABEL, max_lines=4, placeholder="…")


def _limits(values: list[float], measure: Measure) -> tuple[float, float]:
    """Never so narrow that noise fills the picture."""
    low, high = min(values), max(values)
    span = max(high - low, 2.5 * (measure.noise or 0.01) * statistics.fmean(values))
    middle = (low + high) / 2
    return max(middle - 0.78 * span, 0), middle + 0.72 * span  # the margins are for labels


def _error_axis(axes: Axes, largest: float) -> None:
    powers = range(round(math.log10(ROUNDING)), math.ceil(math.log10(largest)) + 1)
    axes.set(yscale="log", ylim=(ROUNDING / 3, 3 * largest))
    axes.set_yticks([10.0**power for power in powers if 10.0**power < 3 * largest])
    axes.yaxis.set_major_formatter(
        FuncFormatter(lambda value, _: "≤ " * int(value < 2 * ROUNDING) + f"{value:g}")
    )
    axes.yaxis.set_minor_locator(NullLocator())


def _noise_box(axes: Axes, centre: tuple[float, float], shares: list[float], upwards: bool) -> None:
    """Against an error it is a band, which shows what a larger error failed to buy."""
    across, up = 1 + shares[0], 1 + shares[1]
    left, bottom = centre[0] / across, centre[1] / up
    top = axes.get_ylim()[1] if upwards else centre[1] * up
    size = centre[0] * across - left, top - bottom
    axes.add_artist(Rectangle((left, bottom), *size, color=NOISE, lw=0, zorder=0.8))
