"""A 95% interval for paired differences that holds over a whole sweep, however often it looks.

It is Tukey and McLaughlin's t interval for a trimmed mean. Bonferroni's correction shares the 5%
among the sweep's intervals. Where the sweep adds seeds as it goes, they are Jennison and Turnbull's
repeated confidence intervals, with Pocock's constant level.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

_ALPHA = 0.05
_SEEDS_PER_TRIMMED = 8  # so many seeds set one aside at each end
_FAR = 4  # standard deviations
_PATHS = 4000


@dataclass(frozen=True)
class Interval:
    gap: float
    margin: float = math.inf  # half its width; infinite where nothing shows the noise
    deviation: float = math.inf  # of one seed's difference, as the estimate sees it
    outliers: tuple[float, ...] = ()  # differences that were trimmed and lie far from the rest

    @property
    def low(self) -> float:
        return self.gap - self.margin

    @property
    def high(self) -> float:
        return self.gap + self.margin


@dataclass(frozen=True)
class Design:
    """What shares the 5% of error."""

    intervals: int = 1
    looks: range = range(0)  # each number of seeds at which a sweep may stop

    def critical(self, seeds: float) -> float:
        """The margin in standard errors. Infinitely many seeds stand for a known variance."""
        trimmed = 0 if seeds == math.inf else seeds // _SEEDS_PER_TRIMMED
        return _student(seeds - 2 * trimmed - 1, _pocock(_ALPHA / self.intervals, self.looks))

    def paired(self, differences: Sequence[float], least_deviation: float = 0.0) -> Interval:
        """`least_deviation` keeps seeds that tie by chance from giving a margin of 0."""
        values, seeds = sorted(differences), len(differences)
        cut = seeds // _SEEDS_PER_TRIMMED
        kept = values[cut : seeds - cut]
        gap = round(sum(kept) / len(kept), 12)
        if seeds < 2:
            return Interval(gap)
        winsorized = [*kept[:1] * cut, *kept, *kept[-1:] * cut]
        centre = sum(winsorized) / seeds
        variance = sum((x - centre) ** 2 for x in winsorized) / (len(kept) * (len(kept) - 1))
        deviation = max(math.sqrt(variance * seeds), least_deviation)
        trimmed = (*values[:cut], *values[seeds - cut :])
        outliers = tuple(x for x in trimmed if abs(x - gap) > _FAR * deviation)
        margin = self.critical(seeds) * deviation / math.sqrt(seeds)
        return Interval(gap, margin, deviation, outliers)


@functools.cache
def _student(freedom: float, level: float) -> float:
    from scipy.special import stdtrit

    return -float(stdtrit(freedom, level / 2))


@functools.cache
def _pocock(alpha: float, looks: range) -> float:
    """The level for each look's t test at which any of them errs with probability `alpha`.

    Looks share most of their seeds, so they err together, and count as fewer than they are. That
    number is estimated from seeds drawn so that one look errs: if k looks then err, it counts as
    1 / k (the estimator of Owen, Maximov and Chertkov). It barely depends on the level.
    """
    if len(looks) < 2:
        return alpha
    import numpy as np
    from scipy.special import stdtrit

    rng, counts = np.random.RandomState(0), np.array(looks)  # a stream that NumPy never changes
    draws, n = rng.normal(size=(_PATHS, looks[-1])), np.resize(counts, _PATHS)[:, None]
    seen, tail = np.arange(looks[-1]) < n, 1 - rng.uniform(size=n.shape)
    residuals = (draws - (draws * seen).sum(1, keepdims=True) / n) * seen
    residuals /= np.linalg.norm(residuals, axis=1, keepdims=True)
    radius = np.linalg.norm(draws * seen, axis=1, keepdims=True)
    level = alpha / len(looks)
    for _ in range(2):
        # The first n seeds keep their length, and are turned so that their t lies in its tail.
        angle = np.arctan(stdtrit(n - 1, tail * level / 2) / np.sqrt(n - 1))
        turned = radius * (np.sin(angle) / np.sqrt(n) + np.cos(angle) * residuals)
        paths = np.where(seen, turned, draws)
        sums, squares = (np.cumsum(x, axis=1)[:, counts - 1] for x in (paths, paths**2))
        limit = stdtrit(counts - 1, level / 2) ** 2
        errs = sums**2 * (counts - 1) >= limit * (counts * squares - sums**2)
        level = alpha / (len(looks) * float(np.mean(1 / errs.sum(1).clip(1))))
    return level
