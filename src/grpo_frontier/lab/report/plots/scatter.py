"""Peak memory against another metric, with a numbered point for each setting."""

import math
import statistics

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from grpo_frontier.lab.report.analysis import Analysis
from grpo_frontier.lab.report.measures import MEMORY, Measure
from grpo_frontier.lab.report.plots.figure import ALARM, COLOURS, GREY, NUMBERS, Sheet
from grpo_frontier.lab.report.settings import Setting
from grpo_frontier.lab.report.wording import capital
from grpo_frontier.records.metrics import describe

_LOOKS = {"exact": (COLOURS[0], "s"), "lossy": ("#c77f00", "o")}
_MOST_NAMED = 12
_NEAR = 0.05  # of the axes. Points this close share a label


def memory_against(analysis: Analysis, measure: Measure) -> Sheet | None:
    """Where only one baseline is in use, settings are drawn as their differences from it."""
    bases = set(measure.baselines.values())
    base = bases.pop() if len(bases) == 1 else None
    settings = [
        setting
        for setting in analysis.section.having(MEMORY)
        if measure.can_compare(setting) and (not base or setting in measure.differences)
    ]
    if len(settings) < 2:
        return None
    memory, named = analysis.measures[MEMORY], analysis.foremost(settings, _MOST_NAMED)
    title = f"{capital(memory.title)} against {measure.title}"
    sheet = Sheet(analysis.section, title, 3.6 + 0.1 * len(named))
    axes, unit = sheet.axes, describe(measure.name).unit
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
        for setting in named:
            if 0 < (margin := measure.differences[setting].last.margin) < math.inf:
                colour = _LOOKS[setting.exactness][0]
                axes.errorbar(*at[setting], margin, color=colour, lw=1.1, capsize=2.5)
        sheet.caption += " Bars are 95% intervals." * bool(axes.containers)
        sheet.caption += " Without a bar, a gap may be luck." * (len(axes.containers) < len(at) - 1)
    elif measure.noise is None:
        sheet.caption += " These settings share no baseline, so a gap has no interval."
    elif measure.floor:
        errors = [y for _, y in at.values()]
        axes.set(yscale="log", ylim=(min(errors) / 4, max(errors) * 4))
        axes.yaxis.set_minor_formatter("")
        axes.yaxis.set_major_formatter(lambda y, _: f"{'≤ ' * int(y < 2 * measure.floor)}{y:g}")
    else:
        axes.set_ylim(_limits([y for _, y in at.values()], measure))
    for setting, point in at.items():
        (colour, marker), is_on = _LOOKS[setting.exactness], setting in analysis.frontier
        label, face = setting.numbered if setting in named else "", colour if is_on else "white"
        axes.plot(*point, marker, color=colour, mfc=face, ms=7, label=label, zorder=4 + is_on)
    sheet.legend("Squares are exact, circles lossy; filled is the frontier")
    _number(axes, {setting: at[setting] for setting in named})
    if len(named) < len(settings):
        sheet.caption += f" It names {len(named)} of {len(settings):,} settings."
    return sheet


def _limits(values: list[float], measure: Measure) -> tuple[float, float]:
    """They are never so narrow that noise fills the plot."""
    low, high = min(values), max(values)
    span = max(high - low, 5 * (measure.noise or 0.01) * statistics.fmean(values))
    return max((low + high) / 2 - 0.62 * span, 0), (low + high) / 2 + 0.62 * span


def _number(axes: Axes, points: dict[Setting, tuple[float, float]]) -> None:
    axes.autoscale_view()
    share = (axes.transScale + axes.transLimits).transform
    near: dict[tuple[float, float], list[int]] = {}
    for setting, point in sorted(points.items(), key=lambda item: -item[1][0]):
        close = (other for other in near if math.dist(share(other), share(point)) < _NEAR)
        near.setdefault(next(close, point), []).append(setting.number)
    for point, numbers in near.items():
        side = -1 if share(point)[0] > 0.8 else 1
        text = ", ".join(map(str, sorted(numbers)))
        label = axes.annotate(text, point, (8 * side, 3), textcoords="offset points", zorder=6)
        label.set(ha="left" if side > 0 else "right", in_layout=False)
        label.set_bbox({"facecolor": "white", "alpha": 0.8, "lw": 0, "pad": 0.3})
