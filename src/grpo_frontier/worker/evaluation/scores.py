"""One evaluation: sample the held-out prompts, and sum up their rewards."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from grpo_frontier.spec import RunSpec
from grpo_frontier.worker.rollout.collect import Collector
from grpo_frontier.worker.runtime.run_logger import RunLogger, spread

REWARD = "eval/reward"
_CAPTURE = "cuda_graph/capture_s"


@dataclass(slots=True)
class Tally:
    """All that is kept of one prompt's completions."""

    total: float = 0.0
    rewarded: int = 0
    passed: int = 0


def evaluate(
    collector: Collector, logger: RunLogger, step: int, steps_trained: int
) -> dict[str, float]:
    """Record an evaluation at `step`, and return its metrics. Each takes the same random draws."""
    spec, held_out = collector.spec, collector.task.held_out
    # By reward function, or None for their weighted sum, and then by prompt.
    tallies: dict[str | None, dict[int, Tally]] = defaultdict(lambda: defaultdict(Tally))
    shown = spread(len(held_out))
    costs: dict[str, float] = {}
    for prompts, members in _parts(spec, len(held_out)):
        size, first = len(members), (prompts.start, members.start)
        asked = held_out[prompts.start : prompts.stop]
        how = {"temperature": spec.eval.temperature, "top_p": spec.eval.top_p, "repeatable": True}
        rollouts, sampling = collector.collect(asked, size, "held out", steps_trained, first, **how)
        if _CAPTURE in sampling:
            costs[_CAPTURE] = costs.get(_CAPTURE, 0.0) + sampling[_CAPTURE]
        passes = (rollouts.main_rewards >= 1).flatten().tolist()
        for name, rewards in [(None, rollouts.scores.total), *rollouts.scores.parts.items()]:
            for row, reward in enumerate(rewards):
                if reward is not None and math.isfinite(reward):
                    tally = tallies[name][prompts[row // size]]
                    tally.total += reward
                    tally.rewarded += 1
                    tally.passed += passes[row]
        if spec.eval.only:
            logger.samples(step, "held_out", rollouts, range(len(rollouts.completions)))
        elif members.start == 0:
            places = [place * size for place, prompt in enumerate(prompts) if prompt in shown]
            logger.samples(step, "held_out", rollouts, places)
    metrics = held_out_metrics(list(tallies.pop(None, {}).values()), spec.eval.draws)
    for name, by_prompt in tallies.items():
        means = (tally.total / tally.rewarded for tally in by_prompt.values())
        metrics[f"eval/by_function/{name}"] = statistics.fmean(means)
    logger.emit("eval", step, metrics=metrics | costs)
    return metrics


def record_as_last(logger: RunLogger, metrics: dict[str, float]) -> None:
    logger.emit("summary", metrics=metrics | {"reward/eval_after": metrics.get(REWARD, math.nan)})
    logger.sum_up()


def held_out_metrics(tallies: Sequence[Tally], samples: int) -> dict[str, float]:
    """A prompt's completions are not independent, so the error is that of the prompts' means."""
    scored = [tally for tally in tallies if tally.rewarded]
    metrics: dict[str, float] = {"eval/prompts": len(scored)}
    if not scored:
        return metrics
    means = [tally.total / tally.rewarded for tally in scored]
    metrics[REWARD] = statistics.fmean(means)
    if len(means) > 1:
        metrics["eval/reward_se"] = statistics.stdev(means) / math.sqrt(len(means))
    smaller = {f"eval/pass_at/{2**i}": 2**i for i in range((samples - 1).bit_length())}
    prompts = Counter(tally.passed for tally in scored)
    for name, k in (smaller | {"eval/pass_at_k": samples}).items():
        chances = [pass_at_k(samples, passed, k) for passed in prompts]
        metrics[name] = statistics.fmean(chances, list(prompts.values()))
    return metrics


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The unbiased estimator: the share of all draws of k of the samples that hold a pass."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def _parts(spec: RunSpec, prompts: int) -> Iterator[tuple[range, range]]:
    """The prompts, and which of their samples, to collect at once.

    A part is no larger than one sample of every prompt, or than a training batch. Its groups are no
    larger than in training, for which the sampler's buffers and graphs are made.
    """
    size = min(spec.eval.draws, spec.train.group_size)
    count = max(prompts // size, spec.train.prompts)
    for start in range(0, prompts, count):
        for member in range(0, spec.eval.draws, size):
            yield (
                range(start, min(start + count, prompts)),
                range(member, min(member + size, spec.eval.draws)),
            )
