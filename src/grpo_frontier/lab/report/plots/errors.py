"""How the error of an approximation falls as it keeps more logits."""

import statistics
from collections import defaultdict

from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from grpo_frontier.lab.report import knobs
from grpo_frontier.lab.report.analysis import Analysis
from grpo_frontier.lab.report.measures import ENTROPY_ERROR, GRADIENT_ERROR
from grpo_frontier.lab.report.plots import tags
from grpo_frontier.lab.report.plots.sheet import COLOURS, INK, MARGIN, MARKERS, WIDTH, Sheet
from grpo_frontier.lab.report.settings import Setting

_SHAPES_THE_LOGITS = ("model.name", "model.init", "model.dtype", "task", "rollout.temperature")
_LEFT, _GAP = 0.9, 0.8
_LOWEST = 1e-7  # an error of 0 has no place on a log scale


def entropy_against_k(analysis: Analysis) -> Sheet | None:
    panels = {ENTROPY_ERROR: "Mean error (nats)", "entropy/error_max": "Worst token's error (nats)"}
    caption = "The distance from the exact entropy of the same tokens."
    return _against_k(analysis, "entropy", panels, "Entropy error against k", caption)


def gradient_against_k(analysis: Analysis) -> Sheet | None:
    panels = {GRADIENT_ERROR: "Relative error"}
    caption = "The distance from the exact head's gradient, at the final hidden states."
    return _against_k(analysis, "head", panels, "Gradient error against k", caption)


def _against_k(
    analysis: Analysis, group: str, panels: dict[str, str], title: str, caption: str
) -> Sheet | None:
    key, first = f"{group}.k", next(iter(panels))
    settings = [s for s in analysis.section.finished if key in s.knobs and first in s.figures]
    ks = sorted({getattr(setting.spec, group).k for setting in settings})
    if len(ks) < 2:
        return None
    series: dict[str, list[Setting]] = defaultdict(list)
    for setting in settings:
        apart = {name: setting.knobs[name] for name in _SHAPES_THE_LOGITS if name in setting.knobs}
        series[knobs.label({group: getattr(setting.spec, group).name} | apart)].append(setting)
    caption += " Each point is the median of the settings with that k."
    if len(series) > len(COLOURS):
        caption += f" It shows {len(COLOURS)} of {len(series)} curves."

    sheet = Sheet(analysis.section, title, 3.6, caption)
    panels = {
        name: text for name, text in panels.items() if all(name in s.figures for s in settings)
    }
    width = (WIDTH - _LEFT - MARGIN - _GAP * (len(panels) - 1)) / len(panels)
    for column, (name, text) in enumerate(panels.items()):
        axes = sheet.panel(_LEFT + column * (width + _GAP), 0.2, width, 2.8)
        lines, named = [], []
        for (label, members), colour, marker in zip(series.items(), COLOURS, MARKERS, strict=False):
            errors = defaultdict(list)
            for setting in members:
                errors[getattr(setting.spec, group).k].append(max(setting.figures[name], _LOWEST))
            line = [(k, statistics.median(errors[k])) for k in sorted(errors)]
            size = 6 if len(ks) < 30 else 2
            axes.plot(*zip(*line, strict=True), color=colour, marker=marker, ms=size)
            lines.append(line)
            named.append(tags.Tag(*line[-1], label, INK))
        points = [point for line in lines for point in line]
        heights = [error for _, error in points]
        axes.set(xscale="log", yscale="log", title=text, xlabel=f"{key}: logits kept")
        axes.set(xlim=(ks[0] / 1.3, ks[-1] * (ks[-1] / ks[0]) ** 0.3))
        axes.set_ylim(min(heights) / 4, max(heights) * 4)
        axes.set_xticks(
            ks
            if len(ks) < 5
            else [4**n for n in range(10) if ks[0] <= 4**n <= ks[-1]] or [ks[0], ks[-1]]
        )
        if max(heights) < 100 * min(heights):
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
            axis.set_minor_locator(NullLocator())
        axes.grid()
        tags.place(sheet, axes, named, points, lines)
    return sheet
