"""Which keys mattered: by matched pairs where there are enough, and otherwise by regression."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from grpo_frontier.lab.report.contrasts import Contrast
from grpo_frontier.lab.report.measures import Measure, Verdict
from grpo_frontier.lab.report.settings import Section, Setting

Matrix = NDArray[np.float64]
_BINS = 4  # of a number with more values than this
_FALSE_ALARMS = 0.05  # the chance that some key without effect is taken to have one
_SPARE_SETTINGS = 3  # beyond the fitted terms, to judge the fit by


@dataclass(frozen=True)
class Importance:
    key: str
    measure: Measure
    size: float | None  # the largest change that it made; 0 inside the noise; None if unknown
    estimated: bool = False


def importances(
    section: Section, measures: Sequence[Measure], contrasts: Sequence[Contrast]
) -> list[Importance]:
    found = []
    for measure in measures:
        settings = [s for s in section.finished if measure.name in s.figures]
        settings = [s for s in settings if not measure.is_timed_unfairly(s)]
        fitted = None
        for key in section.keys:
            own = [contrast for contrast in contrasts if contrast.key == key]
            effects = [
                effect
                for contrast in own
                for effect in contrast.effects
                if effect.measure == measure and effect.verdict is not Verdict.UNKNOWN
            ]
            size = max((e.size * e.is_real for e in effects), default=None)
            paired = {side for contrast in own for pair in contrast.pairs for side in pair}
            if size is None or 2 * len(paired) < sum(key in s.knobs for s in settings):
                fitted = _fitted(settings, section.keys, measure) if fitted is None else fitted
                if key in fitted:
                    found.append(Importance(key, measure, fitted[key], estimated=True))
                    continue
            found.append(Importance(key, measure, size))
    return found


def _fitted(settings: list[Setting], keys: list[str], measure: Measure) -> dict[str, float]:
    """Keys join an additive model one at a time, for as long as an F-test says that they help."""
    if len(settings) < 2 + _SPARE_SETTINGS:
        return {}
    values = np.array([measure.of(setting) for setting in settings], dtype=float)
    target = np.log(values) if measure.is_cost else values
    left = {key: _columns(settings, key) for key in keys}
    model: dict[str, Matrix] = {}
    while left:
        chances = {key: _chance([*model.values()], left[key], target) for key in left}
        key = min(chances, key=lambda name: chances[name])
        if chances[key] > _FALSE_ALARMS / len(left):
            break
        model[key] = left.pop(key)

    weights, sizes, start = _solve([*model.values()], target)[0], {}, 1
    for key, columns in model.items():
        span = float(np.ptp(columns @ weights[start : start + columns.shape[1]]))
        start += columns.shape[1]
        size = math.expm1(span) if measure.is_cost else span
        noise = (measure.noise or 0) if measure.is_cost else measure.floor
        sizes[key] = size if size > noise else 0.0
    return sizes


def _columns(settings: list[Setting], key: str) -> Matrix:
    """[settings, levels]: one-hot, centred over the settings where the key has an effect."""
    active = np.array([key in setting.knobs for setting in settings])
    values = [setting.knobs[key] for setting in settings if key in setting.knobs]
    levels = list(dict.fromkeys(values))
    if len(levels) > _BINS and all(isinstance(value, int | float) for value in levels):
        numbers = np.array(values, dtype=float)
        codes = np.searchsorted(np.quantile(numbers, np.arange(1, _BINS) / _BINS), numbers)
    else:
        places = {level: place for place, level in enumerate(levels)}
        codes = np.array([places[value] for value in values], dtype=int)
    hot = (codes[:, None] == np.unique(codes)).astype(float)
    columns = np.zeros((len(settings), hot.shape[1]))
    if values:
        columns[active] = hot - hot.mean(axis=0)
    return columns


def _chance(model: list[Matrix], more: Matrix, target: Matrix) -> float:
    """The p-value of the better fit that `more` gives."""
    from scipy.special import fdtrc

    _, before, terms_before = _solve(model, target)
    _, after, terms = _solve([*model, more], target)
    added, spare = terms - terms_before, len(target) - terms
    exact = 1e-18 * float(target @ target)  # a fit this close leaves only rounding to explain
    if not added or spare < _SPARE_SETTINGS or before <= exact:
        return 1.0
    return float(fdtrc(added, spare, max(before - after, 0) / added / (max(after, exact) / spare)))


def _solve(model: list[Matrix], target: Matrix) -> tuple[Matrix, float, int]:
    """The weights, the squared error and the number of independent terms."""
    design = np.hstack([np.ones((len(target), 1)), *model])
    weights, _, rank, _ = np.linalg.lstsq(design, target, rcond=1e-9)
    return weights, float(np.sum((design @ weights - target) ** 2)), int(rank)
