"""How far each key moved each figure."""

from grpo_frontier.lab.report.analysis import Analysis
from grpo_frontier.lab.report.importance import Importance
from grpo_frontier.lab.report.plots.sheet import COLOURS, GREY, MARGIN, ROW, WIDTH, Sheet
from grpo_frontier.lab.report.wording import capital

_MOST_KEYS, _MOST_FIGURES = 14, 6
_TOP, _GAP = 0.25, 0.12  # inches


def which_mattered(analysis: Analysis) -> Sheet | None:
    found = {(item.key, item.measure): item for item in analysis.importances}
    moved = [item for item in found.values() if item.size]
    if len(analysis.section.keys) < 2 or not moved:
        return None
    measures = [
        measure
        for measure in analysis.measures.values()
        if any(i.measure is measure and (i.size or measure.is_cost) for i in found.values())
    ][:_MOST_FIGURES]
    largest = {m: max((i.size or 0 for i in moved if i.measure is m), default=1) for m in measures}

    def weight(key: str) -> float:
        return sum((found[key, measure].size or 0) / largest[measure] for measure in measures)

    keys = sorted(analysis.section.keys, key=weight, reverse=True)[:_MOST_KEYS]
    shown = [found[key, measure] for key in keys for measure in measures]
    caption = "The largest change, up or down, that a key's values made with all else equal."
    if any(item.estimated and item.size for item in shown):
        caption += " A pale bar (≈) is estimated by regression, for lack of matched pairs."
    if any(item.size is None for item in shown):
        caption += (
            " “Unclear”: these runs show no effect, but lack the matched pairs to rule one out."
        )
    if len(keys) < len(analysis.section.keys):
        caption += f" It shows {len(keys)} of {len(analysis.section.keys)} keys."

    sheet = Sheet(
        analysis.section, "Which settings mattered", _TOP + ROW * len(keys) + 0.15, caption
    )
    left = sheet.row_names(keys, _TOP)
    width = (WIDTH - left - MARGIN) / len(measures)
    for column, measure in enumerate(measures):
        axes = sheet.row_panel(left + column * width, _TOP, width - _GAP, len(keys))
        room = largest[measure] * (width - _GAP) / max(width - _GAP - 0.85, 0.2)
        axes.set(
            xlim=(0, room), xticks=[], title=sheet.fitted(capital(measure.title), width - 0.05)
        )
        axes.spines["bottom"].set_visible(False)
        for row, key in enumerate(keys):
            item = found[key, measure]
            axes.barh(row, item.size or 0, 0.7, color="#9fc5dd" if item.estimated else COLOURS[0])
            axes.annotate(
                _amount(item),
                (item.size or 0, row),
                (4, 0),
                textcoords="offset points",
                va="center",
                size=9,
                color=None if item.size else GREY,
            )
    return sheet


def _amount(item: Importance) -> str:
    if not item.size:
        return "unclear" if item.size is None else "no difference"
    amount = f"{item.size:.0%}" if item.measure.is_cost else f"{item.size:.2g}"
    return "≈" * item.estimated + amount + " nats" * (item.measure.unit == "nats")
