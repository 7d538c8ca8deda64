"""How far each key moved each metric."""

from grpo_frontier.lab.report.analysis import Analysis
from grpo_frontier.lab.report.importance import Importance
from grpo_frontier.lab.report.measures import Measure
from grpo_frontier.lab.report.plots.sheet import COLOURS, GREY, INK, LIGHT, Sheet, bars, fitted
from grpo_frontier.lab.report.wording import capital

_MOST_KEYS, _MOST_METRICS = 14, 6


def which_mattered(analysis: Analysis) -> Sheet | None:
    found = analysis.importances
    largest = {m: max((item.size or 0 for item in found[m].values()), default=0) for m in found}
    if len(analysis.section.keys) < 2 or not any(largest.values()):
        return None
    measures = [measure for measure in found if largest[measure] or measure.is_cost][:_MOST_METRICS]

    keys = analysis.keys_by_importance[:_MOST_KEYS]
    shown = [found[measure][key] for key in keys for measure in measures]
    caption = "The largest change, up or down, that a key's values made with all else equal."
    if any(item.estimated and item.size for item in shown):
        caption += (
            " A pale bar (≈) compares the means of groups of runs, for lack of matched pairs."
        )
    if any(item.size is None for item in shown):
        caption += (
            " “Unclear”: these runs show no effect, but lack the matched pairs to rule one out."
        )
    if len(keys) < len(analysis.section.keys):
        caption += f" It shows {len(keys)} of {len(analysis.section.keys)} keys."

    sheet = Sheet(analysis.section, "Which settings mattered", caption)
    panels = sheet.rows(keys, 0.25, widths=[None] * len(measures), gap=0.12, below=0.15)
    for measure, axes in zip(measures, panels, strict=True):
        items, width = [found[measure][key] for key in keys], axes.get_position().width
        sizes, texts = [i.size or 0 for i in items], [_amount(measure, i) for i in items]
        colours = [LIGHT if item.estimated else COLOURS[0] for item in items]
        bars(axes, fitted(capital(measure.title), width + 0.07), sizes, texts, color=colours)
        axes.set_xlim(0, (largest[measure] or 1) * width / max(width - 0.85, 0.2))
        for text, size in zip(axes.texts, sizes, strict=True):
            text.set_color(INK if size else GREY)
    return sheet


def _amount(measure: Measure, item: Importance) -> str:
    if not item.size:
        return "unclear" if item.size is None else "none found"
    return ("≈" if item.estimated else "") + measure.show_changes(item.size)
