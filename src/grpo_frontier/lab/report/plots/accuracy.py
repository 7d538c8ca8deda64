"""Peak memory against held-out reward: the plot that opens the page."""

import itertools
import math
from collections import defaultdict

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Bbox

from grpo_frontier.lab.report.analysis import Analysis
from grpo_frontier.lab.report.measures import MEMORY
from grpo_frontier.lab.report.plots import scatter
from grpo_frontier.lab.report.plots.sheet import COLOURS, GREY, INK, NUMBERS, Sheet, fitted, inches
from grpo_frontier.lab.report.settings import Setting
from grpo_frontier.lab.report.wording import capital
from grpo_frontier.lab.results.comparison import REWARD

WIDE, NARROW = 6.8, 4.4  # inches
_LOOKS = {"exact": (COLOURS[0], "s"), "lossy": ("#c77f00", "o")}
_MOST_NAMED = 14
_APART, _LINE, _DOT = 0.09, 0.17, 0.07  # inches: between bars, a label's height, a mark's radius
_PLACES = sorted(  # of a label from its point, the nearest first
    itertools.product((0.11, -0.11, 0.3, -0.3), (rise * _LINE / 1.5 for rise in range(-14, 15))),
    key=lambda offset: math.hypot(*offset),
)
_SIZE = 9.5
_SHORT = 16  # letters. A longer name may be cut, so its number goes first


def memory_and_reward(analysis: Analysis, width: float = WIDE) -> Sheet | None:
    settings = analysis.section.having(MEMORY, REWARD)
    if REWARD not in analysis.measures or len(settings) < 2:
        return None
    memory, reward = analysis.measures[MEMORY], analysis.measures[REWARD]
    bases = list(dict.fromkeys(reward.baselines[setting] for setting in settings))[:3]
    named = analysis.foremost(settings, _MOST_NAMED)
    named += [base for base in bases if base in settings and base not in named]
    margins = {setting: reward.estimates[setting].gap_margin for setting in named}
    can_tell = reward.estimates[bases[0]].can_tell
    caption = "Upper left is better. " + (
        "Where a bar crosses the baseline's dashed line, no difference was found."
        if can_tell
        else "With one seed, a bar shows only the held-out prompts' error."
    )
    caption += " Points of equal memory are set slightly apart."
    if len(named) < len(settings):
        caption += f" It names {len(named)} of {len(settings):,} settings."
    sheet = Sheet(analysis.section, "Peak memory against held-out reward", caption, width)
    sheet.legend(_legend(settings, can_tell), left=0.3)
    sheet.foot += 0.4
    (axes,) = sheet.panels(4.2, left=0.7, right=0.15)

    peaks = [memory.of(setting) for setting in settings]
    low, high = scatter.axis_limits(
        [*peaks, *scatter.budget_lines(axes, analysis, memory, peaks, True)], memory
    )
    ends = [reward.of(s) + side * margins.get(s, 0) for s in settings for side in (-1, 1)]
    pad = 0.07 * (max(ends) - min(ends)) or 0.1
    room = 0.07 * (high - low)  # for names
    axes.set(xlim=(max(0, low - room), high + room), ylim=(min(ends) - pad, max(ends) + pad))
    axes.set(xlabel=f"{capital(memory.title)} (MiB)", ylabel="Held-out reward")
    axes.xaxis.set(major_formatter=NUMBERS, major_locator=MaxNLocator(int(width), steps=[1, 2, 5]))
    top = axes.secondary_xaxis("top", functions=(lambda mib: np.divide(mib, 1024), _as_mib))
    top.xaxis.set_major_formatter("{x:g} GiB")
    top.xaxis.set_major_locator(MaxNLocator(int(width), steps=[1, 2, 5]))
    axes.grid()

    for base in bases:
        axes.axhline(reward.of(base), color=COLOURS[0], ls="--", lw=1, zorder=1)
    for front in scatter.frontiers(analysis, memory, reward):
        across, up = ([*map(measure.of, front)] for measure in (memory, reward))
        axes.step([*across, axes.get_xlim()[1]], [*up, up[-1]], where="post", color=INK, lw=1.3)
    at = {setting: (memory.of(setting), reward.of(setting)) for setting in settings}
    at |= _set_apart(axes, {setting: at[setting] for setting in named if margins[setting]})
    alike = defaultdict(list)
    for setting, point in at.items():
        colour, marker = _LOOKS[setting.exactness]
        if margins.get(setting):
            axes.errorbar(*point, margins[setting], color=colour, lw=1.1, capsize=2.5, alpha=0.6)
        size = 9 if setting in margins else 5
        alike[colour, marker if setting.trial.feasible else "X", size].append(point)
    for (colour, marker, size), points in alike.items():
        xs, ys = zip(*points, strict=True)
        axes.plot(xs, ys, marker, color=colour, ms=size, mec="white", zorder=4)
    chosen = {setting for group in analysis.ranges for setting in group}
    _label(axes, {s: at[s] for s in sorted(named, key=lambda s: s not in chosen)}, margins, chosen)
    return sheet


def _as_mib(gib: np.typing.ArrayLike) -> np.typing.ArrayLike:
    return np.multiply(gib, 1024)


def _legend(settings: list[Setting], can_tell: bool) -> list[Line2D]:
    entries = [
        Line2D([], [], color=colour, marker=marker, ls="", label=kind)
        for kind, (colour, marker) in _LOOKS.items()
        if any(setting.exactness == kind for setting in settings)
    ]
    if not all(setting.trial.feasible for setting in settings):
        entries.append(Line2D([], [], color=GREY, marker="X", ls="", label="fails a constraint"))
    bar = "95% interval against it" if can_tell else "prompts' error only"
    return [
        *entries,
        Line2D([], [], color=INK, lw=1.3, label="frontier"),
        Line2D([], [], color=COLOURS[0], ls="--", lw=1, label="baseline"),
        Line2D([], [], color=GREY, marker="|", ms=11, ls="", label=bar),
    ]


def _set_apart(
    axes: Axes, points: dict[Setting, tuple[float, float]]
) -> dict[Setting, tuple[float, float]]:
    """Bars would hide each other. The lower ones move right, and so stay under the frontier."""
    low, high = axes.get_xlim()
    step = _APART * (high - low) / axes.get_position().width
    moved: dict[Setting, tuple[float, float]] = {}
    for setting, (x, y) in sorted(points.items(), key=lambda item: (-item[1][1], item[1][0])):
        places = (x + n * step / 2 for n in range(5))
        free = (
            p for p in places if all(abs(p - taken) > 0.9 * step for taken, _ in moved.values())
        )
        moved[setting] = next(free, x), y
    return moved


def _label(
    axes: Axes,
    points: dict[Setting, tuple[float, float]],
    margins: dict[Setting, float],
    bold: set[Setting],
) -> None:
    """Each name takes the nearest place that covers no name or point, and few bars or lines."""
    to_inches, frame = axes.transData + axes.figure.dpi_scale_trans.inverted(), axes.get_position()
    centres = {setting: to_inches.transform(point) for setting, point in points.items()}
    taken = [Bbox([centre, centre]).padded(_DOT) for centre in centres.values()]
    strokes = [
        Bbox(to_inches.transform([(x, y - margins[s]), (x, y + margins[s])])).padded(0.02)
        for s, (x, y) in points.items()
    ]
    nearby = [box.padded(0.1) for box in taken]  # a name beside another point would mislead
    for line in axes.lines:
        if line.get_linestyle() != "None" and len(line.get_xydata()) > 1:  # type: ignore[arg-type]
            drawn = line.get_transform() + axes.figure.dpi_scale_trans.inverted()
            corners = drawn.transform(line.get_path().vertices)
            strokes += [Bbox([*pair]) for pair in itertools.pairwise(corners)]
    for setting, (x, y) in centres.items():
        name = setting.label if len(setting.label) <= _SHORT else setting.numbered
        text = fitted(name, min(2.4, 0.42 * frame.width), _SIZE)
        width = inches(text, _SIZE) * (1.15 if setting in bold else 1)
        others = [box for box in nearby if not box.contains(x, y)]
        dots = [box.padded(-0.1) for box in others]
        least, offset, box = math.inf, _PLACES[0], frame
        for place in _PLACES:
            if (distance := math.hypot(*place)) >= least:
                break
            left = x + place[0] - (width if place[0] < 0 else 0)
            tried = Bbox.from_bounds(left, y + place[1] - _LINE / 2, width, _LINE)
            inside = frame.contains(*tried.min) and frame.contains(*tried.max)
            covered = tried.count_overlaps(taken) + (not inside)
            crossed = Bbox([(x, y), (x + place[0], y + place[1])]).count_overlaps(
                dots
            )  # its leader
            crowding = tried.count_overlaps([*strokes, *others]) + 2 * crossed
            cost = 100 * covered + 0.2 * crowding + distance
            if cost < least:
                least, offset, box = cost, place, tried
        taken.append(box.padded(0.02))
        leader = {"arrowstyle": "-", "color": GREY, "lw": 0.6, "shrinkA": 0, "shrinkB": 4}
        leader["relpos"] = (0 if offset[0] > 0 else 1, 0.5)
        axes.annotate(
            text,
            points[setting],
            (72 * offset[0], 72 * offset[1]),
            textcoords="offset points",
            arrowprops=leader if math.hypot(*offset) > 0.12 else None,
            ha="left" if offset[0] > 0 else "right",
            va="center",
            size=_SIZE,
            weight="bold" if setting in bold else "normal",
            bbox={"facecolor": "white", "alpha": 0.8, "lw": 0, "pad": 0.5},
            zorder=5,
        )
