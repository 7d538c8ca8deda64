"""Reward over the steps."""

import statistics
from collections import defaultdict

from matplotlib.ticker import MaxNLocator

from grpo_frontier.lab.report.analysis import Analysis
from grpo_frontier.lab.report.plots.figure import COLOURS, MARKERS, Sheet

_FEWEST_POINTS = {True: 3, False: 4}  # of a held-out curve, and of a training one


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
    axes = sheet.axes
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
