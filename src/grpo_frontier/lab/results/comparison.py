"""Settings against one baseline, in a metric that only seeds can judge, such as held-out reward.

Two things make a reward uncertain: the luck of training, and that of the few held-out prompts.
The spread between seeds holds both, so the prompts' error is not added to a difference. But a few
seeds can tie by chance, or because they solve the same prompts. So a difference gets the wider of
two intervals: Dunnett's from the seeds' spread, and Dunnett's from the prompts' error alone.
"""

import functools
import math
import statistics
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from grpo_frontier.records import RunResult

REWARD = "reward/eval_after"  # the name that runs of every version have
SAME_AS_REWARD = "eval/reward"
_OVER_PROMPTS = (REWARD, SAME_AS_REWARD, "reward/eval_before", "eval/pass_at_k")
_ALPHA = 0.05
_MOST_FOR_DUNNETT = 12  # comparisons; scipy takes seconds for more
_MANY = 100  # times the seeds: stands for a variance that is known


@dataclass(frozen=True)
class Scores:
    values: list[float]  # one for each seed
    prompt_error: float  # the standard error of one of them over the held-out prompts
    is_fixed: bool = False  # a model that was only scored: it has no luck of training

    @classmethod
    def of(cls, metric: str, results: Sequence[RunResult]) -> Self:
        """A seed that ran twice counts once, as the second run repeats its luck."""
        by_seed = defaultdict(list)
        for result in results:
            by_seed[result.spec.get("seed")].append(result.summary[metric])
        variance = statistics.fmean(_prompt_error(metric, result) ** 2 for result in results)
        means = [statistics.fmean(values) for values in by_seed.values()]
        only_scored = all(result.spec.get("eval", {}).get("only") for result in results)
        return cls(means, math.sqrt(variance), only_scored and variance > 0)

    @property
    def mean(self) -> float:
        return statistics.fmean(self.values)


@dataclass(frozen=True)
class Estimate:
    """A margin is half the width of a 95% interval."""

    margin: float  # of its own mean
    gap: float  # its mean less the baseline's
    gap_margin: float  # holds for all comparisons together; 0 for the baseline
    seeds: int
    can_tell: bool  # false where one seed each leaves the luck of training unknown

    @property
    def differs(self) -> bool:
        return self.can_tell and abs(self.gap) > self.gap_margin


def compare(baseline: Scores, others: Sequence[Scores]) -> list[Estimate]:
    """An estimate for the baseline, and then one for each of the others."""
    samples = [baseline, *others]
    sizes = [len(sample.values) for sample in samples]
    freedom = sum(sizes) - len(sizes)
    squares = sum((value - sample.mean) ** 2 for sample in samples for value in sample.values)
    spread = math.sqrt(squares / freedom) if freedom else 0.0
    can_tell = freedom > 0 or all(sample.is_fixed for sample in samples)
    by_seeds = by_prompts = 0.0
    if others and spread:
        by_seeds = _critical(sizes[0], *sorted(sizes[1:]))
    if others and any(sample.prompt_error for sample in samples):
        many = (_MANY * size for size in (sizes[0], *sorted(sizes[1:])))
        by_prompts = _critical(*many) if freedom else _student(math.inf, len(others))

    def estimate(sample: Scores, seeds: int) -> Estimate:
        # Every seed is scored on the same prompts, so more seeds leave their error in a mean.
        # In a difference their difficulty cancels, and what is left is drawn anew in each run.
        training = _student(freedom) * spread / math.sqrt(seeds) if freedom else 0.0
        margin = math.hypot(training, _student(math.inf) * sample.prompt_error)
        prompts = sample.prompt_error**2 / seeds + baseline.prompt_error**2 / sizes[0]
        gap_margin = max(
            by_seeds * spread * math.sqrt(1 / seeds + 1 / sizes[0]), by_prompts * math.sqrt(prompts)
        )
        gap = round(sample.mean - baseline.mean, 12)
        return Estimate(margin, gap, gap_margin, seeds, can_tell)

    first, *rest = map(estimate, samples, sizes)
    return [replace(first, gap_margin=0.0), *rest]


def _prompt_error(metric: str, result: RunResult) -> float:
    """As the run recorded it. An older run has none, and one whose prompts all scored alike has 0.
    For those it is Agresti and Coull's, as if each prompt had earned either nothing or full marks.
    """
    if metric not in _OVER_PROMPTS:
        return 0.0
    if metric in (REWARD, SAME_AS_REWARD) and (error := result.summary.get("eval/reward_se")):
        return error
    counted = result.summary.get("eval/prompts") or result.effective.get("task.eval_rows")
    prompts = counted or result.spec["task"]["eval_size"]
    mean = abs(result.summary[metric])
    full = max(1, math.ceil(mean))
    share = (prompts * mean / full + 2) / (prompts + 4)
    return full * math.sqrt(share * (1 - share) / (prompts + 4))


def _student(freedom: float, comparisons: int = 1) -> float:
    """The two-sided critical value of t, with Šidák's correction."""
    from scipy.special import stdtrit

    return float(stdtrit(freedom, (1 + (1 - _ALPHA) ** (1 / comparisons)) / 2))


@functools.cache
def _critical(baseline: int, *others: int) -> float:
    """Dunnett's critical value for groups of these sizes; for many, Šidák's, which bounds it."""
    freedom = baseline + sum(others) - len(others) - 1
    bound = _student(freedom, len(others))
    if not 1 < len(others) <= _MOST_FOR_DUNNETT:
        return bound
    from scipy.stats import dunnett

    # It depends on the sizes alone, so any values will do. These give the first a gap of 1.
    control, first, *rest = ([n - size / 2 for n in range(size)] for size in (baseline, *others))
    with warnings.catch_warnings(action="ignore"):  # that its search ended 1% from the level
        test = dunnett([value + 1 for value in first], *rest, control=control, rng=0)
        low, high = test.confidence_interval(1 - _ALPHA)
    return min(bound, float(test.statistic[0] * (high[0] - low[0]) / 2))
