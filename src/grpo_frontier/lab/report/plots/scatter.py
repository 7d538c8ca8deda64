"""Peak memory against another metric, with a named point for each setting."""

import itertools
import math
import statistics

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Bbox

from grpo_frontier.lab.report.analysis import Analysis
from grpo_frontier.lab.report.measures import MEMORY, Measure
from grpo_frontier.lab.report.plots.figure import ALARM, COLOURS, DPI, GREY, NUMBERS, Sheet, cut
from grpo_frontier.lab.report.settings import Setting
from grpo_frontier.lab.report.wording import capital
from grpo_frontier.records.metrics import describe

_LOOKS = {"exact": (COLOURS[0], "s"), "lossy": ("#c77f00", "o")}
_MOST_NAMED = 12
_POINT = DPI / 72  # in pixels
_OFFSETS = sorted(  # of a name from its mark, in points, the nearest first
    itertools.product((8, -8, 24, -24), range(-105, 106, 7)), key=lambda place: math.hypot(*place)
)


def memory_against(analysis: Analysis, measure: Measure) -> Sheet | None:
    """A metric that only seeds can judge is drawn as its difference from the baseline."""
    base = next(iter(measure.baselines.values()), None)
    settings = [
        setting
        for setting in analysis.section.having(MEMORY)
        if measure.can_compare(setting) and measure.baselines.get(setting) is base
    ]
    if len(settings) < 2:
        return None
    memory, named = analysis.measures[MEMORY], analysis.foremost(settings, _MOST_NAMED)
    sheet = Sheet(analysis.section, f"{capital(memory.title)} against {measure.title}", 3.9)
    (axes,), unit = sheet.panels, describe(measure.name).unit
    sheet.caption = f"{'Upper' if measure.sign > 0 else 'Lower'} left is better."
    axes.set(xlabel=f"{capital(memory.title)} (MiB)")
    axes.set(ylabel=capital(measure.title) + (f" ({unit})" if unit else ""))
    axes.xaxis.set(major_formatter=NUMBERS, major_locator=MaxNLocator(5, steps=[1, 2, 5]))
    peaks = [memory.of(setting) for setting in settings]
    budgets = [mib for mib in analysis.section.budgets_mib() if mib < 3 * max(peaks)][:1]
    for mib in budgets:
        axes.axvline(mib, color=ALARM, ls="--", lw=1.2, label="budget")
    axes.set_xlim(_limits([*peaks, *budgets], memory))

    at = {s: (memory.of(s), max(measure.of(s), measure.floor or -math.inf)) for s in settings}
    if base:
        at = {s: (memory.of(s), measure.differences[s].last.gap) for s in settings}
        axes.axhline(0, color=GREY, lw=1)
        axes.set(ylabel=f"{capital(measure.title)} less the baseline's {measure.show(base)}")
        axes.margins(y=0.1)
        if _bars(axes, measure, named, at):
            sheet.caption += " Bars are 95% intervals, set slightly apart where memory is equal."
        else:
            sheet.caption += " There are too few seeds for intervals, so a gap may be luck."
    elif measure.floor:
        errors = [y for _, y in at.values()]
        axes.set(yscale="log", ylim=(min(errors) / 4, max(errors) * 4))
        axes.yaxis.set_minor_formatter("")
        axes.yaxis.set_major_formatter(lambda y, _: f"{'≤ ' * int(y < 2 * measure.floor)}{y:g}")
    else:
        axes.set_ylim(_limits([y for _, y in at.values()], measure))
    _marks(axes, analysis, at)
    sheet.legend()
    _name(sheet, {s: at[s] for s in sorted(named, key=lambda s: s not in analysis.frontier)})
    sheet.caption += " Filled marks are on the frontier."
    if len(named) < len(settings):
        sheet.caption += f" It names {len(named)} of {len(settings):,} settings."
    return sheet


def _limits(values: list[float], measure: Measure) -> tuple[float, float]:
    """They are never so narrow that noise fills the plot."""
    low, high = min(values), max(values)
    span = max(high - low, 5 * (measure.noise or 0.01) * statistics.fmean(values))
    return max((low + high) / 2 - 0.62 * span, 0), (low + high) / 2 + 0.62 * span


def _bars(
    axes: Axes, measure: Measure, named: list[Setting], at: dict[Setting, tuple[float, float]]
) -> bool:
    """Where one would hide another, its point moves to the right."""
    step, taken = (axes.get_xlim()[1] - axes.get_xlim()[0]) / 55, list[float]()
    for setting in sorted(named, key=lambda s: measure.differences[s].last.margin):
        (x, y), margin = at[setting], measure.differences[setting].last.margin
        if margin < math.inf:
            places = (x + n * step / 2 for n in range(7))
            x = next((p for p in places if all(abs(p - t) > 0.9 * step for t in taken)), x)
            at[setting] = x, y
            taken.append(x)
        if 0 < margin < math.inf:
            axes.errorbar(x, y, margin, color=_LOOKS[setting.exactness][0], lw=1.1, capsize=2.5)
    return bool(axes.containers)


def _marks(axes: Axes, analysis: Analysis, at: dict[Setting, tuple[float, float]]) -> None:
    for (kind, (colour, marker)), is_on in itertools.product(_LOOKS.items(), (False, True)):
        alike = (s for s in at if s.exactness == kind and (s in analysis.frontier) == is_on)
        if points := [at[setting] for setting in alike]:
            label, face, size = (f"{kind}, frontier", colour, 8) if is_on else (kind, "white", 6)
            xs, ys = zip(*points, strict=True)
            axes.plot(xs, ys, marker, color=colour, mfc=face, ms=size, label=label, zorder=4)


def _name(sheet: Sheet, points: dict[Setting, tuple[float, float]]) -> None:
    """Each name takes the nearest place that covers no name or mark, and few lines.

    Where there is none, the number stands alone.
    """
    (axes,), layout = sheet.panels, sheet.figure.get_layout_engine()
    assert layout
    layout.execute(sheet.figure)
    sheet.figure.set_layout_engine("none")
    pixels = axes.transData.transform
    taken = [Bbox(pixels([point, point])).padded(5 * _POINT) for point in points.values()]
    lines = (line for bars in axes.collections for line in bars.get_segments())  # type: ignore[attr-defined]
    bars = [Bbox(pixels(line)).padded(2 * _POINT) for line in lines]
    bars += [
        line.get_window_extent().padded(_POINT)
        for line in axes.lines
        if line.get_linestyle() != "None"
    ]
    for setting, point in points.items():
        font, (x, y) = axes.xaxis.label.get_fontproperties(), pixels(point)
        tried = []
        for rank, name in enumerate((cut(setting.briefly, 44), f"#{setting.number}")):
            width = sheet.renderer.get_text_width_height_descent(name, font, False)[0]
            for across, up in _OFFSETS:
                left = x + across * _POINT - (width if across < 0 else 0)
                box = Bbox.from_bounds(left, y + (up - 6) * _POINT, width, 12 * _POINT)
                is_out = not (axes.bbox.contains(*box.min) and axes.bbox.contains(*box.max))
                cost = 1000 * (box.count_overlaps(taken) + is_out) + 25 * box.count_overlaps(bars)
                tried.append((cost + 500 * rank + math.hypot(across, up), name, (across, up), box))
                if not cost:
                    break
        _, name, offset, box = min(tried, key=lambda entry: entry[0])
        taken.append(box)
        leader = {"arrowstyle": "-", "color": GREY, "lw": 0.6, "relpos": (offset[0] < 0, 0.5)}
        label = axes.annotate(name, point, offset, "data", "offset points", leader, zorder=5)
        label.set(ha="left" if offset[0] > 0 else "right", va="center")
        label.set_bbox({"facecolor": "white", "alpha": 0.7, "lw": 0, "pad": 0.3})
