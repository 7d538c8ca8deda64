"""A 95% interval for paired differences that holds over a whole sweep, however often it looks.

It is Student's t interval for their mean. Bonferroni's correction shares the 5% among the sweep's
intervals. Where the sweep adds seeds as it goes, they are Jennison and Turnbull's repeated
confidence intervals, with Pocock's constant level.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

_ALPHA = 0.05
_SEEDS_PER_TRIMMED = 8  # so many seeds set one aside at each end
# From then on two tests share a level. The trimmed one is used on one side, so it spends half of
# its share, and up to a third more than that as it is approximate.
_PLAIN_SHARE, _TRIMMED_SHARE = 0.8, 0.3
_PATHS = 4000


@dataclass(frozen=True)
class Interval:
    gap: float
    margin: float = math.inf  # half its width; infinite where nothing shows the noise
    deviation: float = math.inf  # of one seed's difference, as the estimate sees it
    typical: "Interval | None" = None  # of the trimmed mean. Only its upper end may be relied on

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
        share = _PLAIN_SHARE if _SEEDS_PER_TRIMMED <= seeds < math.inf else 1
        return _student(seeds - 1, share * self._level)

    def paired(self, differences: Sequence[float], least_deviation: float = 0.0) -> Interval:
        """`least_deviation` keeps seeds that tie by chance from giving a margin of 0."""
        values, seeds = sorted(differences), len(differences)
        if seeds < 2:
            return Interval(round(values[0], 12))
        found = _interval(values, 0, self.critical(seeds), least_deviation)
        if not (cut := seeds // _SEEDS_PER_TRIMMED):
            return found
        critical = _student(seeds - 2 * cut - 1, _TRIMMED_SHARE * self._level)
        return replace(found, typical=_interval(values, cut, critical, least_deviation))

    @property
    def _level(self) -> float:
        return _pocock(_ALPHA / self.intervals, self.looks)


def _interval(values: list[float], cut: int, critical: float, least_deviation: float) -> Interval:
    """Tukey and McLaughlin's, without `cut` values at each end. With none cut it is Student's."""
    seeds, kept = len(values), values[cut : len(values) - cut]
    gap = round(sum(kept) / len(kept), 12)
    winsorized = [*kept[:1] * cut, *kept, *kept[-1:] * cut]
    centre = sum(winsorized) / seeds
    variance = sum((x - centre) ** 2 for x in winsorized) / (len(kept) * (len(kept) - 1))
    # Where all tie and no least step is known, the metric may move in steps as large as the gap.
    deviation = max(round(math.sqrt(variance * seeds), 12), least_deviation) or abs(gap)
    return Interval(gap, critical * deviation / math.sqrt(seeds), deviation)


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
