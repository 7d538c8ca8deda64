"""A setting against the baseline, in a metric that only seeds can judge, such as held-out reward.

Settings share their seeds, and so their prompts and random streams. A seed's luck cancels in the
difference between two of its runs, so each setting is judged by its own differences.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from grpo_frontier.lab.results.intervals import Design, Interval
from grpo_frontier.records import RunFolder, RunResult
from grpo_frontier.records.metrics import describe
from grpo_frontier.spec import RunSpec

REWARD = "reward/eval_after"  # the name that runs of every version have
CURVE = "held_out_curve"  # the mean of a run's evaluations after its first step
AT_THE_END = "at the end"
_SAME_AS_REWARD = "eval/reward"
_OVER_PROMPTS = (REWARD, "reward/eval_before", "eval/pass_at_k")
_FAR = 4  # standard deviations
_UNRECORDED_PROMPTS = 64  # the default of the versions that recorded no count


@dataclass(frozen=True)
class Scores:
    last: dict[int, float]  # by seed
    curve: dict[int, float] = field(default_factory=dict)
    schedule: tuple[int, int] | None = None  # curves compare only if these agree
    one_prompt: float = 0.0  # what one held-out prompt adds to a score
    prompt_error: float = 0.0  # the standard error of one run's score over those prompts
    is_fixed: bool = False  # a model that was only scored has no luck of training
    rises: bool = True  # whether more is better

    @classmethod
    def of(
        cls,
        metric: str,
        spec: RunSpec,
        runs: Sequence[tuple[int, Mapping[str, float]]],
        steps: int | None = None,
    ) -> Self:
        """From each run's seed and summary. A seed that ran twice counts once.

        `steps` are those that `train.epochs` came to.
        """

        def by_seed(name: str) -> dict[int, float]:
            values = defaultdict(list)
            for seed, summary in runs:
                values[seed].append(summary[name])
            return {seed: statistics.fmean(values[seed]) for seed in sorted(values)}

        if metric not in _OVER_PROMPTS:
            return cls(by_seed(metric), rises=describe(metric).better == "higher")
        summaries = [summary for _, summary in runs]
        prompts = statistics.fmean(s.get("eval/prompts") or _UNRECORDED_PROMPTS for s in summaries)
        variance = statistics.fmean(_prompt_variance(metric, s, prompts) for s in summaries)
        has_curve = metric == REWARD and all(CURVE in summary for summary in summaries)
        curve = by_seed(CURVE) if has_curve else {}
        schedule = steps or spec.train.steps, spec.eval.every
        # A standard error is at least one prompt's share, also where full marks are far below 1.
        error = max(summary.get("eval/reward_se") or 1 for summary in summaries)
        one_prompt = min(1 / prompts, error if metric == REWARD else 1)
        return cls(by_seed(metric), curve, schedule, one_prompt, variance**0.5, spec.eval.only)


@dataclass(frozen=True)
class Difference:
    """A setting's scores less the baseline's."""

    last: Interval
    curve: Interval | None = None
    by_seed: tuple[float, ...] = ()  # of the last point
    outliers: tuple[float, ...] = ()  # those of them that lie far from the rest. They count too

    def shortfall(self, other: "Difference") -> str | None:
        """The name of the interval by which it is known to lie below the other, if one does.

        All intervals hold together, so any two that do not meet show a difference. But the mean
        last score is what a user gets, so no other evidence counts against the way that it leans.
        """
        if self.last.gap > other.last.gap:
            return None
        for (name, mine), theirs in zip(
            self.intervals.items(), (other.last, other.curve) * 2, strict=True
        ):
            if mine and theirs and mine.high < theirs.low:
                return name
        return None

    def side(self, other: "Difference") -> int:
        """1 if it is known to lie above the other, -1 if below, and 0 if neither is known."""
        return bool(other.shortfall(self)) - bool(self.shortfall(other))

    def is_settled(self, resolution: float) -> bool:
        """By its ending alone, since a setting that learns later may well end level."""
        return self.last.margin <= resolution or self.ending.side(BASELINE) < 0

    @property
    def ending(self) -> "Difference":
        """What the last evaluation shows without the curve."""
        return replace(self, curve=None)

    @property
    def intervals(self) -> dict[str, Interval | None]:
        return {
            AT_THE_END: self.last,
            "over the curve": self.curve,
            "on a typical seed": self.last.typical,
            "over a typical seed's curve": self.curve and self.curve.typical,
        }


BASELINE = Difference(Interval(0.0, 0.0), Interval(0.0, 0.0))


def difference(scores: Scores, baseline: Scores, design: Design) -> Difference:
    """Runs are paired by seed. Without two seeds in common, they are paired in order."""
    shared = [(seed, seed) for seed in scores.last if seed in baseline.last]
    in_order = list(zip(scores.last, baseline.last, strict=False))
    pairs = shared if len(shared) >= min(2, len(in_order)) else in_order
    gaps = tuple(scores.last[mine] - baseline.last[theirs] for mine, theirs in pairs)
    least = max(scores.one_prompt, baseline.one_prompt)
    last, curve = design.paired(gaps, least), None
    if last.margin > max(1, abs(last.gap), *map(abs, baseline.last.values())):
        last = replace(last, margin=math.inf)  # as from two seeds: wider than the whole scale
    if not scores.rises:  # trimming may show a loss, and must never hide one
        last = replace(last, typical=None)
    error = math.hypot(scores.prompt_error, baseline.prompt_error)
    if scores.is_fixed and baseline.is_fixed:  # scoring the same prompts again adds none
        last = Interval(last.gap, design.critical(math.inf) * error)
    elif scores.curve and baseline.curve and scores.schedule == baseline.schedule:
        curve = design.paired([scores.curve[a] - baseline.curve[b] for a, b in pairs], least)
    return Difference(last, curve, gaps, _outliers(gaps, error) if error and gaps[2:] else ())


def _outliers(gaps: Sequence[float], least_deviation: float) -> tuple[float, ...]:
    """By the median absolute deviation, which several of them do not widen."""
    centre = statistics.median(gaps)
    deviation = 1.4826 * statistics.median(abs(gap - centre) for gap in gaps)
    return tuple(gap for gap in gaps if abs(gap - centre) > _FAR * max(deviation, least_deviation))


def design_of(specs: Sequence[RunSpec], count: int, aims: Iterable[str], looks: range) -> Design:
    """For `count` settings like these. Each but the baseline has an interval for its last point,
    one for its curve, and one for each other objective that only seeds can judge."""
    judged = {REWARD, *(canonical(aim) for aim in aims if describe(aim).quantity.noise is None)}
    has_curve = any(
        0 < s.eval.every < (math.inf if s.train.epochs else s.train.steps) for s in specs
    )
    return Design(max(1, count - 1) * (len(judged) + has_curve), looks)


def canonical(name: str) -> str:
    return REWARD if name == _SAME_AS_REWARD else name


def with_curve(result: RunResult, folder: RunFolder) -> RunResult:
    """With `CURVE` in its summary, if the run was evaluated on its way too."""
    if result.status != "ok" or not result.spec.get("eval", {}).get("every"):
        return result
    later = (metrics.get(_SAME_AS_REWARD) for step, metrics in folder.evaluations().items() if step)
    if len(rewards := [reward for reward in later if reward is not None]) < 2:
        return result
    return replace(result, summary=result.summary | {CURVE: statistics.fmean(rewards)})


def _prompt_variance(metric: str, summary: Mapping[str, float], prompts: float) -> float:
    """As the run recorded it. An older run has none, and one whose prompts all scored alike has 0.
    For those it is Agresti and Coull's, as if each prompt had earned either nothing or full marks.
    """
    if metric == REWARD and (error := summary.get("eval/reward_se")):
        return error**2
    mean = abs(summary[metric])
    full = max(1, math.ceil(mean))
    share = (prompts * mean / full + 2) / (prompts + 4)
    return full**2 * share * (1 - share) / (prompts + 4)
