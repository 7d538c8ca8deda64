"""Which keys mattered: by matched pairs where there are enough, and otherwise by group means."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from grpo_frontier.lab.report.contrasts import Contrast, base_value
from grpo_frontier.lab.report.measures import Measure, Verdict
from grpo_frontier.lab.report.settings import Section, Setting

_BINS = 4  # of a number with more values than this
_FALSE_ALARMS = 0.05  # the chance that some key without effect is taken to have one
_SPARE_SETTINGS = 3  # beyond one in each group, to judge the scatter by


@dataclass(frozen=True)
class Importance:
    size: float | None  # the largest change from the base value; 0 inside the noise; None: unknown
    estimated: bool = False


def importances(
    section: Section, measure: Measure, contrasts: Sequence[Contrast]
) -> dict[str, Importance]:
    """For each key. From pairs, the size is the upper end of the range in the page's text."""
    settings = [setting for setting in section.finished if measure.can_compare(setting)]
    found, unmatched = {}, set()
    for key in section.keys:
        own = [contrast for contrast in contrasts if contrast.key == key]
        sizes = [
            0 if effect.verdict is Verdict.SAME else max(map(abs, effect.changes))
            for contrast in own
            for effect in contrast.effects
            if effect.measure == measure and effect.verdict is not Verdict.UNKNOWN
        ]
        found[key] = Importance(max(sizes, default=None))
        paired = {side for contrast in own for pair in contrast.pairs for side in pair}
        if not sizes or 2 * len(paired) < sum(key in setting.knobs for setting in settings):
            unmatched.add(key)
    estimates = _estimates(settings, section.keys, measure) if unmatched else {}
    return found | {key: Importance(estimates[key], True) for key in unmatched & estimates.keys()}


def _estimates(settings: list[Setting], keys: list[str], measure: Measure) -> dict[str, float]:
    """The keys whose groups of settings differ, by a one-way analysis of variance.

    The clearest key's effect is taken out before the others are tested. It would hide smaller
    ones, and lend itself to any key that the sampler happened to move with it.
    """
    groups = {key: found for key in keys if (found := _groups(settings, key))}
    if not groups:
        return {}
    values = np.array([measure.of(setting) for setting in settings], dtype=float)
    values = np.log(values) if measure.is_cost else values
    clearest, rest = min(groups, key=lambda key: _p_value(values, groups[key])), values.copy()
    if _p_value(values, groups[clearest]) > _FALSE_ALARMS / len(groups):
        return {}
    for group in groups[clearest]:
        rest[group] -= values[group].mean() - values[np.concatenate(groups[clearest])].mean()
    sizes = {}
    for key, members in groups.items():
        seen = values if key == clearest else rest.round(12)
        if _p_value(seen, members) <= _FALSE_ALARMS / len(groups):
            gaps = np.array([seen[group].mean() for group in members]) - seen[members[0]].mean()
            size = float(np.abs(np.expm1(gaps) if measure.is_cost else gaps).max())
            noise = (measure.noise or 0) if measure.is_cost else measure.floor
            sizes[key] = size if size > noise else 0.0
    return sizes


def _groups(settings: list[Setting], key: str) -> list[list[int]]:
    """The places in `settings` of each value, the base value first; or of each quartile."""
    values = {place: s.knobs[key] for place, s in enumerate(settings) if key in s.knobs}
    levels = list(dict.fromkeys(values.values()))
    if len(levels) > _BINS and all(isinstance(level, int | float) for level in levels):
        numbers = np.array([*values.values()], float)
        codes = np.searchsorted(np.quantile(numbers, np.arange(1, _BINS) / _BINS), numbers)
    else:
        code_of = {v: -1 if v == base_value(key, levels) else n for n, v in enumerate(levels)}
        codes = np.array([code_of[value] for value in values.values()])
    groups = [np.array([*values])[codes == code].tolist() for code in np.unique(codes)]
    return groups if 1 < len(groups) <= len(values) - _SPARE_SETTINGS else []


def _p_value(values: NDArray[np.float64], groups: list[list[int]]) -> float:
    from scipy.stats import f_oneway

    with warnings.catch_warnings(action="ignore"):  # of constant values, for which it gives NaN
        return float(np.nan_to_num(f_oneway(*(values[group] for group in groups)).pvalue, nan=1))
