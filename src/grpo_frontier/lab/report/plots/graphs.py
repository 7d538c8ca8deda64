"""The buckets that sampling steps are padded to, how often each was used, and the padding."""

import re
from collections import Counter

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

from grpo_frontier.lab.report.analysis import Analysis
from grpo_frontier.lab.report.plots.sheet import (
    COLOURS,
    LIGHT,
    MARKERS,
    NUMBERS,
    Sheet,
    bars,
    entry,
)
from grpo_frontier.lab.report.settings import Setting

_PADDING, _PLANNED = "rollout/padding_share", "cuda_graph/planned"
_BUCKET = re.compile(r"cuda_graph/steps/([dt])([1-9]\d*)(?:_p\d+)?")
_UNPADDED = ("none", 0)  # steps that no bucket holds
_KINDS = (("d", "decoding only", -0.17), ("t", "prefill", 0.17))
_MOST_ROWS = 16


def buckets_and_padding(analysis: Analysis) -> Sheet | None:
    section = analysis.section
    known = [s for s in section.having(_PLANNED, _PADDING) if s.metrics[_PLANNED]]
    steps = {setting: _steps(setting) for setting in analysis.foremost(known, _MOST_ROWS)}
    if not steps:
        return None
    caption = (
        "A sampling step is padded to the smallest bucket that holds it. A mark's area grows "
        "with the steps that ran in that bucket, and a hollow one was never used. Padding is the "
        "share of computed tokens that were filler. A step that no bucket holds runs eagerly, "
        "unpadded."
    )
    if not any(setting.metrics.get("cuda_graph/captured") for setting in steps):
        caption += (
            " No graph was captured in these runs, so they show the padding and not the gain."
        )
    sheet = Sheet(section, "Graph buckets against padding", caption)
    sheet.count(len(steps), len(known))
    columns = {
        "Graphs\nplanned": [setting.metrics[_PLANNED] for setting in steps],
        "Padding\n(% of tokens)": [100 * setting.metrics[_PADDING] for setting in steps],
        "Eager\n(% of steps)": [100 * n[_UNPADDED] / (n.total() or 1) for n in steps.values()],
    }
    first, *others = sheet.rows(
        [s.numbered for s in steps], 0.45, widths=(None, 0.95, 0.95, 0.95), below=0.5
    )
    entries = _buckets(first, list(steps.values()))
    for axes, (title, values) in zip(others, columns.items(), strict=True):
        colour = COLOURS[0] if axes is others[1] else LIGHT
        bars(axes, title, values, [f"{value:.0f}" for value in values], color=colour)
        axes.set_xlim(0, 1.45 * max(values) or 1)
    if entries:
        sheet.legend(entries, first.get_position().x0)
    return sheet


def _steps(setting: Setting) -> Counter[tuple[str, int]]:
    """Sampling steps by kind and size in tokens."""
    steps: Counter[tuple[str, int]] = Counter()
    for run in setting.runs:
        for metrics in run.curves().values():
            steps[_UNPADDED] += round(metrics.get("cuda_graph/eager_fallbacks", 0))
            for name, value in metrics.items():
                if bucket := _BUCKET.fullmatch(name):
                    steps[bucket[1], int(bucket[2])] += round(value)
    return steps


def _buckets(axes: Axes, rows: list[Counter[tuple[str, int]]]) -> list[Line2D]:
    """Draw a row of marks for each setting, and return the legend's entries."""
    entries, both = [], [any(kind == "t" for kind, _ in steps) for steps in rows]
    for index, (kind, label, shift) in enumerate(_KINDS):
        colour, marker = COLOURS[index], MARKERS[index]
        marks = [
            (size, row + (shift if both[row] else 0), count / (steps.total() or 1))
            for row, steps in enumerate(rows)
            for (own, size), count in steps.items()
            if own == kind
        ]
        if marks:
            sizes, heights, shares = zip(*marks, strict=True)
            faces = [colour if share else "white" for share in shares]
            areas = [12 + 130 * share for share in shares]
            axes.scatter(sizes, heights, areas, faces, marker=marker, edgecolors=colour, lw=0.8)
            entries.append(entry(label, index, ls=""))
    largest = max((size for steps in rows for _, size in steps), default=1) or 1
    axes.set(xscale="log", xlim=(0.7, 1.5 * largest), title="Buckets (tokens in a step)")
    base = 2 if largest <= 32 else 4
    axes.set_xticks([base**power for power in range(10) if base**power <= largest])
    axes.xaxis.set(major_formatter=NUMBERS, minor_locator=NullLocator())
    axes.grid(axis="x")
    for row in range(1, len(rows)):
        axes.axhline(row - 0.5, color="#eceef1", lw=0.8, zorder=0)
    return entries
