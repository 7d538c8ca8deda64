"""The sizes that sampling steps are padded to, how often each was used, and the padding it cost."""

import re
from collections import Counter

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

from grpo_frontier.lab.report.analysis import Analysis
from grpo_frontier.lab.report.plots.sheet import (
    COLOURS,
    GREY,
    MARGIN,
    NUMBERS,
    ROW,
    WIDTH,
    Sheet,
    numbered,
    of_so_many,
)
from grpo_frontier.lab.report.settings import Setting

_PADDING, _PLANNED = "rollout/padding_share", "cuda_graph/planned"
_SHAPE = re.compile(r"cuda_graph/steps/([dt])([1-9]\d*)(?:_p\d+)?")
_UNPADDED = ("none", 0)  # steps that no size holds
_KINDS = {"d": ("decoding only", "o", -0.17), "t": ("admitting prompts", "s", 0.17)}
_TOP, _BAR, _GAP = 0.45, 0.95, 0.15  # inches
_MOST_ROWS = 16


def sizes_and_padding(analysis: Analysis) -> Sheet | None:
    section = analysis.section
    known = [s for s in section.finished if s.figures.get(_PLANNED) and _PADDING in s.figures]
    steps = {setting: _steps(setting) for setting in analysis.foremost(known, _MOST_ROWS)}
    if not steps:
        return None
    caption = (
        "A sampling step is padded to the smallest size that holds it. A mark's area grows with "
        "the steps that ran at that size, and a hollow one was never used. Padding is the share of "
        "computed tokens that were filler. A step that no size holds runs eagerly, unpadded."
    )
    if not any(setting.figures.get("cuda_graph/captured") for setting in steps):
        caption += (
            " No graph was captured in these runs, so they show the padding and not the gain."
        )
    caption += of_so_many(len(steps), len(known))
    rows = len(steps)
    sheet = Sheet(section, "Graph sizes against padding", _TOP + ROW * rows + 0.85, caption)
    left = sheet.row_names([numbered(setting) for setting in steps], _TOP)
    bars = {
        "Graphs\nplanned": [setting.figures[_PLANNED] for setting in steps],
        "Padding\n(% of tokens)": [100 * setting.figures[_PADDING] for setting in steps],
        "Eager\n(% of steps)": [100 * n[_UNPADDED] / (n.total() or 1) for n in steps.values()],
    }
    width = WIDTH - left - MARGIN - len(bars) * (_BAR + _GAP)
    _sizes(sheet.row_panel(left, _TOP, width, rows), list(steps.values()))
    for column, (title, values) in enumerate(bars.items()):
        axes = sheet.row_panel(left + width + _GAP + column * (_BAR + _GAP), _TOP, _BAR, rows)
        drawn = axes.barh(range(rows), values, 0.7, color=COLOURS[0] if column == 1 else "#9fc5dd")
        axes.bar_label(drawn, [f"{value:.0f}" for value in values], padding=3, size=9)
        axes.set(xlim=(0, 1.45 * max(values) or 1), xticks=[], title=title)
        axes.spines["bottom"].set_visible(False)
    return sheet


def _steps(setting: Setting) -> Counter[tuple[str, int]]:
    """Sampling steps by kind and size in tokens."""
    steps: Counter[tuple[str, int]] = Counter()
    for run in setting.runs:
        for figures in run.curves().values():
            steps[_UNPADDED] += round(figures.get("cuda_graph/eager_fallbacks", 0))
            for name, value in figures.items():
                if shape := _SHAPE.fullmatch(name):
                    steps[shape[1], int(shape[2])] += round(value)
    return steps


def _sizes(axes: Axes, rows: list[Counter[tuple[str, int]]]) -> None:
    handles, both = [], [any(kind == "t" for kind, _ in steps) for steps in rows]
    for (kind, (label, marker, shift)), colour in zip(_KINDS.items(), COLOURS, strict=False):
        marks = [
            (size, row + shift * both[row], count / (steps.total() or 1))
            for row, steps in enumerate(rows)
            for (own, size), count in steps.items()
            if own == kind
        ]
        if marks:
            sizes, heights, shares = zip(*marks, strict=True)
            faces = [colour if share else "white" for share in shares]
            areas = [12 + 130 * share for share in shares]
            axes.scatter(sizes, heights, areas, faces, marker=marker, edgecolors=colour, lw=0.8)
            handles.append(Line2D([], [], color=colour, marker=marker, ls="", label=label))
    largest = max((size for steps in rows for _, size in steps), default=1) or 1
    axes.set(xscale="log", xlim=(0.7, 1.5 * largest), title="Sizes (tokens in a step)")
    base = 2 if largest <= 32 else 4
    axes.set_xticks([base**power for power in range(10) if base**power <= largest])
    axes.xaxis.set(major_formatter=NUMBERS, minor_locator=NullLocator())
    axes.grid(axis="x")
    for row in range(1, len(rows)):
        axes.axhline(row - 0.5, color="#eceef1", lw=0.8, zorder=0)
    below = -0.3 / (ROW * len(rows))
    axes.legend(
        handles=handles,
        loc="upper left",
        bbox_to_anchor=(-0.05, below),
        ncols=2,
        fontsize=9,
        labelcolor=GREY,
        handletextpad=0,
    )
