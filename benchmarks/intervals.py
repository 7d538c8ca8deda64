"""How often a comparison of settings claims a false difference, and finds a true one.

    python benchmarks/intervals.py [--sweeps 2000]

Each generated sweep has ten settings, three seeds and 64 held-out prompts, which all its runs
share. A run's chance of a right answer is its setting's, moved by the luck of its seed, and each
completion then earns 0 or 1. The runs go through the report's own functions.
"""

import argparse
import itertools
from dataclasses import dataclass

import numpy as np
from scipy import stats

from grpo_frontier.lab.results.comparison import REWARD, Estimate, Scores, compare
from grpo_frontier.records import RunResult

SETTINGS, SEEDS, PROMPTS, SEED_DEVIATION, LOSS = 10, 3, 64, 0.03, 0.15
# The share of a score's variance that is its prompt's difficulty. At 0.5 and a reward of 0.5, a
# fifth of the prompts are solved less than one time in ten, and a fifth more than nine in ten.
DIFFICULTIES = {"equal": 0.0, "varying": 0.5}


@dataclass(frozen=True)
class Rates:
    false_claims: float  # sweeps of equal settings in which any difference is claimed
    found: float  # sweeps in which the one setting with a true loss is found lower
    covered: float  # sweeps in which that setting's interval holds the true loss


def sweep(
    rng: np.random.Generator, level: float, shared: float, loss: float, recorded: bool, samples: int
) -> list[Estimate]:
    """The first setting is the baseline, and the last has the loss."""
    means = level + rng.normal(0, SEED_DEVIATION, (SETTINGS, SEEDS, 1))
    means[-1] -= loss
    # A prompt is solved when its ease and the draw's luck together pass the run's threshold.
    weight = np.sin(shared * np.pi / 2)  # gives that share exactly at a reward of 0.5
    ease, luck = rng.normal(size=PROMPTS), rng.normal(size=(samples, SETTINGS, SEEDS, PROMPTS))
    solved = weight**0.5 * ease + (1 - weight) ** 0.5 * luck < stats.norm.ppf(means.clip(0, 1))
    scores = solved.mean(0)
    rewards, errors = scores.mean(-1).tolist(), (scores.std(-1, ddof=1) / PROMPTS**0.5).tolist()
    settings = []
    for setting in range(SETTINGS):
        results = []
        for seed in range(SEEDS):
            summary = {REWARD: rewards[setting][seed]}
            if recorded:
                summary |= {"eval/reward_se": errors[setting][seed], "eval/prompts": PROMPTS}
            results.append(RunResult("ok", {"seed": seed, "task": {"eval_size": PROMPTS}}, summary))
        settings.append(Scores.of(REWARD, results))
    return compare(settings[0], settings[1:])


def rates(
    sweeps: int, level: float, shared: float, recorded: bool = True, samples: int = 1
) -> Rates:
    rng = np.random.default_rng(0)
    equal = [sweep(rng, level, shared, 0, recorded, samples) for _ in range(sweeps)]
    losers = [sweep(rng, level, shared, LOSS, recorded, samples)[-1] for _ in range(sweeps)]
    return Rates(
        sum(any(item.differs for item in found) for found in equal) / sweeps,
        sum(item.differs and item.gap < 0 for item in losers) / sweeps,
        sum(abs(item.gap + LOSS) <= item.gap_margin for item in losers) / sweeps,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sweeps", type=int, default=2000)
    sweeps = parser.parse_args().sweeps
    print("reward  prompts  samples  eval/reward_se  false claims  loss found  loss covered")
    kinds = (1, True), (4, True), (1, False)  # runs without a standard error drew one sample
    for (samples, recorded), level, name in itertools.product(kinds, (0.5, 0.8), DIFFICULTIES):
        got = rates(sweeps, level, DIFFICULTIES[name], recorded, samples)
        print(
            f"{level:<8}{name:<9}{samples:<9}{'recorded' if recorded else 'absent':<16}"
            f"{got.false_claims:>12.1%}{got.found:>12.1%}{got.covered:>14.1%}"
        )


if __name__ == "__main__":
    main()
