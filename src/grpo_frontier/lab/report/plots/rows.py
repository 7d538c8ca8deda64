"""Plots with a row for each setting: its seeds, its phases, and its graph buckets."""

import math
import re
from collections import Counter
from collections.abc import Sequence

from grpo_frontier.lab.report.analysis import Analysis
from grpo_frontier.lab.report.plots.figure import COLOURS, GREY, MARKERS, NUMBERS, Sheet, cut
from grpo_frontier.records.metrics import PHASES

_MOST_ROWS = 16
_PADDING, _PLANNED = "rollout/padding_share", "cuda_graph/planned"
_BUCKET = re.compile(r"cuda_graph/steps/([dt])([1-9]\d*)(?:_p\d+)?")


def differences_by_seed(analysis: Analysis) -> Sheet | None:
    found = analysis.reward.differences if analysis.reward else {}
    paired = [s for s, difference in found.items() if 0 < difference.last.margin < math.inf]
    if not (settings := analysis.foremost(paired, _MOST_ROWS)):
        return None
    sheet = _rows(analysis, "Held-out reward less the baseline's", [s.numbered for s in settings])
    (axes,) = sheet.panels
    axes.axvline(0, color=GREY, lw=1)
    for row, difference in enumerate(found[setting] for setting in settings):
        seeds, hidden = difference.by_seed, "_" * row  # a legend leaves out what starts with _
        axes.plot(seeds, [row] * len(seeds), ".", color=GREY, alpha=0.6, label=f"{hidden}a seed")
        for index, interval in enumerate(filter(None, (difference.last, difference.curve))):
            label = hidden + ("last point, 95%", "whole curve, 95%")[index]
            place = interval.gap, row + 0.16 * (index + 1), None, interval.margin
            axes.errorbar(*place, MARKERS[index], color=COLOURS[index], ms=4, label=label)
    sheet.legend()
    return sheet


def peaks_by_phase(analysis: Analysis) -> Sheet | None:
    measured = analysis.section.having(PHASES["load"].peak)
    if not (settings := analysis.foremost(measured, _MOST_ROWS)):
        return None
    sheet = _rows(analysis, "Peak memory by phase (MiB)", [s.numbered for s in settings])
    (axes,) = sheet.panels
    for phase, colour, marker in zip(PHASES.values(), COLOURS, MARKERS, strict=False):
        if any(phase.peak in setting.metrics for setting in settings):
            peaks = [setting.metrics.get(phase.peak, math.nan) for setting in settings]
            axes.plot(peaks, range(len(peaks)), marker, color=colour, alpha=0.8, label=phase.name)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(NUMBERS)
    sheet.legend()
    return sheet


def graph_buckets(analysis: Analysis) -> Sheet | None:
    """A mark's area grows with the steps that ran in its bucket. A hollow one was never used."""
    planned = [s for s in analysis.section.having(_PADDING) if s.exceeds(_PLANNED, 0)]
    if not (settings := analysis.foremost(planned, _MOST_ROWS)):
        return None
    names = [
        f"{cut(s.numbered, 38)}: {s.metrics[_PLANNED]:.0f} graphs, "
        f"{s.metrics[_PADDING]:.0%} padding"
        for s in settings
    ]
    sheet = _rows(analysis, "Graph buckets and their use", names)
    (axes,) = sheet.panels
    axes.set(xscale="log", xlabel="Tokens in a sampling step")
    for row, setting in enumerate(settings):
        steps: Counter[tuple[int, int]] = Counter()
        for name, count in (item for m in setting.runs[0].curves().values() for item in m.items()):
            if bucket := _BUCKET.fullmatch(name):
                steps["dt".index(bucket[1]), int(bucket[2])] += round(count)
        for (kind, size), count in steps.items():
            colour, area = COLOURS[kind], 12 + 130 * count / (steps.total() or 1)
            face = colour if count else "white"
            axes.scatter(size, row + 0.25 * kind, area, face, marker=MARKERS[kind], ec=colour)
    for kind, label in enumerate(("decoding only", "prefill")):
        axes.plot([], [], MARKERS[kind], color=COLOURS[kind], label=label)
    axes.xaxis.set_major_formatter(NUMBERS)
    sheet.legend()
    return sheet


def _rows(analysis: Analysis, title: str, names: Sequence[str]) -> Sheet:
    """Its y is the index of a name, which stands above its row."""
    sheet = Sheet(analysis.section, title, 1.1 + 0.45 * len(names))
    (axes,) = sheet.panels
    axes.set(ylim=(len(names) - 0.45, -0.65), yticks=[])
    axes.spines["left"].set_visible(False)
    for row, name in enumerate(names):
        axes.text(0, row - 0.22, cut(name, 64), transform=axes.get_yaxis_transform())
    return sheet
