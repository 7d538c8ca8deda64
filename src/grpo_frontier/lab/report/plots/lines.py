"""Plots of lines: reward over the steps, and metrics against a key that is a number."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping

from matplotlib.ticker import MaxNLocator, NullLocator

from grpo_frontier.lab.report import knobs
from grpo_frontier.lab.report.analysis import Analysis
from grpo_frontier.lab.report.plots.figure import COLOURS, MARKERS, NUMBERS, Sheet
from grpo_frontier.lab.report.settings import Setting
from grpo_frontier.records.metrics import describe

_FEWEST_POINTS = {True: 3, False: 4}  # of a held-out curve, and of a training one
_LOWEST = 1e-12  # an error of 0 has no place on a log scale


def reward_by_step(analysis: Analysis, held_out: bool) -> Sheet | None:
    learning = [setting for setting in analysis.section.finished if setting.can_learn]
    metric, curves = "eval/reward" if held_out else "reward/mean", {}
    shown = analysis.foremost(learning, 2 * len(COLOURS))
    # A mean over more seeds than the others' would differ from them by the luck of those seeds.
    seeds = min((len(setting.runs) for setting in shown), default=0)
    for setting in shown:
        by_step = defaultdict(list)
        for run in sorted(setting.runs, key=lambda run: run.spec.seed)[:seeds]:
            for step, metrics in run.curves(held_out).items():
                if metric in metrics:
                    by_step[step].append(metrics[metric])
        if len(by_step) >= _FEWEST_POINTS[held_out]:
            curves[setting] = dict(sorted(by_step.items()))
    if not curves:
        return None
    title = "Held-out reward" if held_out else "Training reward"
    sheet = Sheet(analysis.section, f"{title} by step", 3.0 + 0.12 * len(curves))
    (axes,) = sheet.panels
    for place, (setting, curve) in enumerate(curves.items()):
        again, index = divmod(place, len(COLOURS))
        means, every = [*map(statistics.fmean, curve.values())], max(1, len(curve) // 12)
        (line,) = axes.plot(list(curve), means, "--" if again else "-", label=setting.numbered)
        line.set(color=COLOURS[index], marker=MARKERS[index], ms=4, markevery=every)
        if len(curves) <= 3:
            low, high = ([end(values) for values in curve.values()] for end in (min, max))
            axes.fill_between(list(curve), low, high, color=COLOURS[index], alpha=0.13, lw=0)
    axes.set(xlabel="Step", ylabel=title)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    sheet.legend()
    if seeds > 1:
        band = ", and its band spans them" * (len(curves) <= 3)
        sheet.caption = f"A line is the mean over a setting's first {seeds} seeds{band}. "
    if len(curves) < len(learning):
        sheet.caption += f"It shows {len(curves)} of {len(learning):,} settings."
    return sheet


def against_key(analysis: Analysis, key: str, panels: Mapping[str, str]) -> Sheet | None:
    """A panel for each metric, and a line for each group of settings that differ only in `key`."""
    series: dict[str, list[Setting]] = defaultdict(list)
    settings = [s for s in analysis.section.having(next(iter(panels))) if key in s.knobs]
    for setting in sorted(settings, key=lambda setting: float(setting.knobs[key] or 0)):
        others = {name: value for name, value in setting.knobs.items() if name != key}
        series[knobs.label(others)].append(setting)
    if not (lines := {label: line for label, line in series.items() if line[1:]}):
        return None
    title = f"{next(iter(panels.values())).partition(' (')[0]} against {key}"
    sheet = Sheet(analysis.section, title, 2 + 1.1 * len(panels), len(panels))
    ticks = sorted({float(s.knobs[key] or 0) for line in lines.values() for s in line})
    for (name, heading), axes in zip(panels.items(), sheet.panels, strict=True):
        is_error = describe(name).unit not in ("MiB", "s")
        for (label, line), colour, marker in zip(lines.items(), COLOURS, MARKERS, strict=False):
            points = [(float(s.knobs[key] or 0), max(_value(s, name), _LOWEST)) for s in line]
            axes.plot(*zip(*points, strict=True), color=colour, marker=marker, label=label)
        axes.set(xscale="log" if key.endswith(".k") else "linear", ylabel=heading)
        axes.set(xticks=ticks[:: math.ceil(len(ticks) / 5)])
        axes.set(yscale="log") if is_error else axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        axes.xaxis.set(major_formatter=NUMBERS, minor_locator=NullLocator())
        axes.yaxis.set_major_formatter("{x:.2g}" if is_error else NUMBERS)
        axes.yaxis.set_minor_formatter("")
    axes.set(xlabel=key)
    if len(series) > 1:
        sheet.legend()
    if len(lines) > len(COLOURS):
        sheet.caption = f"It shows {len(COLOURS)} of {len(lines)} lines."
    return sheet


def _value(setting: Setting, name: str) -> float:
    """A run of one step has no time in its summary. A long step is mostly not warm-up."""
    if name in setting.metrics:
        return setting.metrics[name]
    return setting.runs[0].curves().get(1, {}).get(name, math.nan)
