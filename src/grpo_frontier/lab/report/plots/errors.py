"""How the error of an approximation falls as it keeps more logits."""

from collections import defaultdict
from statistics import median

from matplotlib.ticker import LogLocator, NullLocator

from grpo_frontier.lab.report import knobs
from grpo_frontier.lab.report.analysis import Analysis
from grpo_frontier.lab.report.measures import ENTROPY_ERROR, GRADIENT_ERROR
from grpo_frontier.lab.report.plots.sheet import COLOURS, MARKERS, NUMBERS, Sheet
from grpo_frontier.lab.report.settings import Setting

_SHAPES_THE_LOGITS = ("model.name", "model.init", "model.dtype", "task", "rollout.temperature")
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
    settings = [s for s in analysis.section.having(first) if key in s.knobs]
    ks = sorted({getattr(setting.spec, group).k for setting in settings})
    if len(ks) < 2:
        return None
    series: dict[str, dict[int, list[Setting]]] = defaultdict(lambda: defaultdict(list))
    for setting in settings:
        apart = {name: setting.knobs[name] for name in _SHAPES_THE_LOGITS if name in setting.knobs}
        chosen = getattr(setting.spec, group)
        series[knobs.label({group: chosen.name} | apart)][chosen.k].append(setting)
    caption += " Each point is the median of the settings with that k."
    if len(series) > len(COLOURS):
        caption += f" It shows {len(COLOURS)} of {len(series)} curves."

    sheet = Sheet(analysis.section, title, caption)
    sheet.foot += 0.2
    names = [name for name in panels if all(name in setting.metrics for setting in settings)]
    powers = [4**n for n in range(10) if ks[0] <= 4**n <= ks[-1]] or [ks[0], ks[-1]]
    for name, axes in zip(
        names, sheet.panels(2.8, [None] * len(names), gap=0.8, below=0.65), strict=True
    ):
        heights = []
        for (label, by_k), colour, marker in zip(series.items(), COLOURS, MARKERS, strict=False):
            errors = [median(max(s.metrics[name], _LOWEST) for s in by_k[k]) for k in sorted(by_k)]
            size = 6 if len(ks) < 30 else 2
            axes.plot(sorted(by_k), errors, color=colour, marker=marker, ms=size, label=label)
            heights += errors
        axes.set(xscale="log", yscale="log", title=panels[name], xlabel=f"{key}: logits kept")
        axes.set(ylim=(min(heights) / 4, max(heights) * 4), xticks=ks if len(ks) < 5 else powers)
        if max(heights) < 100 * min(heights):
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set(major_formatter=NUMBERS, minor_locator=NullLocator())
        axes.grid()
    sheet.legend(axes.lines)
    return sheet
