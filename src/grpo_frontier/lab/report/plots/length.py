"""How memory, time and the sampler's mismatch grow with the length of completions."""

import math
from collections import defaultdict

from matplotlib.ticker import NullLocator

from grpo_frontier.lab.report import knobs
from grpo_frontier.lab.report.analysis import Analysis
from grpo_frontier.lab.report.measures import MEMORY, TIME
from grpo_frontier.lab.report.plots.sheet import COLOURS, MARKERS, NUMBERS, Sheet
from grpo_frontier.lab.report.settings import Setting

_LENGTH, _MISMATCH = "rollout.max_new_tokens", "rollout_is/k3_mean"
_PANELS = {MEMORY: "Peak memory (MiB)", TIME: "Step time (s)", _MISMATCH: "Mismatch (nats a token)"}
_LOWEST = 1e-12  # a mismatch of 0 has no place on a log scale


def costs_against_length(analysis: Analysis) -> Sheet | None:
    series: dict[str, list[Setting]] = defaultdict(list)
    for setting in sorted(analysis.section.having(MEMORY, _MISMATCH), key=_length):
        others = {key: value for key, value in setting.knobs.items() if key != _LENGTH}
        series[knobs.label(others)].append(setting)
    lengths = sorted({_length(setting) for settings in series.values() for setting in settings})
    if all(len(set(map(_length, settings))) < 2 for settings in series.values()):
        return None
    caption = (
        "The mismatch is rollout_is/k3, an estimate of the KL divergence between what was sampled "
        "from and what was trained. Rounding alone leaves it below about 1e-8 in float32."
    )
    if len(series) > len(COLOURS):
        caption += f" It shows {len(COLOURS)} of {len(series)} curves."
    sheet = Sheet(analysis.section, "Memory against the length of completions", caption)
    sheet.foot += 0.2
    panels = sheet.panels(2.6, [None] * len(_PANELS), left=0.8, gap=0.75, below=0.7)
    for (name, title), axes in zip(_PANELS.items(), panels, strict=True):
        for (label, settings), colour, marker in zip(
            series.items(), COLOURS, MARKERS, strict=False
        ):
            values = [max(_value(setting, name), _LOWEST) for setting in settings]
            axes.plot([*map(_length, settings)], values, color=colour, marker=marker, label=label)
        axes.set(title=title, xlabel="Longest completion (tokens)", xticks=lengths[-5:])
        if name == _MISMATCH:
            axes.set_yscale("log")
            axes.yaxis.set_minor_locator(NullLocator())
            axes.yaxis.set_major_formatter("{x:.0e}")
        else:
            axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
            axes.yaxis.set_major_formatter(NUMBERS)
        axes.xaxis.set_major_formatter(NUMBERS)
        axes.grid()
    sheet.legend(panels[0].lines, 0.8)
    return sheet


def _value(setting: Setting, name: str) -> float:
    """A run of one step has no time in its summary. A long step is mostly not warm-up."""
    first = setting.runs[0].curves().get(1, {})
    return setting.metrics.get(name, first.get(name, math.nan))


def _length(setting: Setting) -> int:
    return setting.spec.rollout.max_new_tokens
