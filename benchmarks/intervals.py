"""How often a sweep claims a false difference, how often it finds a true loss, and at what cost.

    python benchmarks/intervals.py [--sweeps 1000]

Each generated sweep has a baseline and five settings, which vary between seeds by different
amounts. Its seeds are chosen by the sweep's own stopping rule, and judged by its own comparison.
"""

import argparse
from dataclasses import dataclass

import numpy as np

from grpo_frontier.lab.results.comparison import BASELINE, Difference, Scores, design_of, difference
from grpo_frontier.lab.sweep.resolution import Rule
from grpo_frontier.lab.sweep.settings import FEWEST_SEEDS, SweepSettings
from grpo_frontier.spec import RunSpec

RESOLUTION, PROMPTS = 0.05, 256
GAIN, SEED_LUCK, EVALUATION_LUCK = 0.45, 0.06, 0.014  # the last two are standard deviations
OWN_LUCK = np.array([0.02, 0.005, 0.01, 0.02, 0.03, 0.04])  # the baseline's, and each setting's
PROGRESS = np.array([0.4, 0.7, 0.9, 1.0])  # the share of its gain that a run has at each evaluation
SPEC = RunSpec().with_values({"train.steps": 20, "eval.every": 5})


@dataclass(frozen=True)
class Rates:
    false_claims: float  # sweeps of equal settings in which any difference is claimed
    covered: float  # those in which every setting's last interval holds the true difference
    found: float  # sweeps in which the one setting that loses twice the resolution is found worse
    seeds: float  # that a setting got, in the sweeps of equal settings
    resolved: float  # the share of those settings that are known to the resolution


@dataclass(frozen=True)
class Collapsing:
    """Shares of the sweeps in which one setting collapses on some seeds, and no other does."""

    unseen: float  # it stopped before any of its seeds collapsed
    passed: float  # it ended as known to the resolution and not known to differ
    passed_though_seen: float
    covered_once_seen: float  # of the sweeps that saw a collapse; the interval holds the mean loss


def sweep(
    rng: np.random.Generator,
    looks: range,
    collapses: float | np.ndarray,
    loser: int | None = None,
    spread: float = 1,
) -> list[Difference]:
    """A run that collapses falls back to where it began, from one of its evaluations on."""
    shape = len(OWN_LUCK), looks[-1]
    own = rng.normal(size=shape) * spread * OWN_LUCK[:, None]
    gains = GAIN + rng.normal(0, SEED_LUCK, looks[-1]) + own
    if loser:
        gains[loser] -= 2 * RESOLUTION
    falls_at = np.where(rng.random(shape) < collapses, rng.integers(0, len(PROGRESS), shape), 99)
    curves = gains[..., None] * PROGRESS * (np.arange(len(PROGRESS)) < falls_at[..., None])
    curves += rng.normal(0, EVALUATION_LUCK, curves.shape)
    last, whole = curves[..., -1].tolist(), curves.mean(-1).tolist()

    def scores(name: str | None, seeds: int) -> Scores:
        by_seed = (dict(enumerate(rows[int(name or 0)][:seeds])) for rows in (last, whole))
        return Scores(next(by_seed), next(by_seed), one_prompt=1 / PROMPTS)

    design = design_of([SPEC], len(OWN_LUCK), [], looks)
    rule = Rule(RESOLUTION, design, "0")
    seeds: dict[str | None, int] = {}
    wanted: dict[str | None, int] = {str(n): looks[0] for n in range(len(OWN_LUCK))}
    while wanted != seeds:
        seeds = wanted
        had = {name: scores(name, count) for name, count in seeds.items()}
        wanted = rule.seeds(had)
    baseline, *others = had.values()
    return [difference(own, baseline, design) for own in others]


def rates(sweeps: int, looks: range, collapses: float, spread: float = 1) -> Rates:
    rng, others = np.random.default_rng(0), len(OWN_LUCK) - 1
    equal = [sweep(rng, looks, collapses, None, spread) for _ in range(sweeps)]
    losers = [
        sweep(rng, looks, collapses, 1 + n % others, spread)[n % others] for n in range(sweeps)
    ]
    settings = [found for one in equal for found in one]
    return Rates(
        sum(any(found.side(BASELINE) for found in one) for one in equal) / sweeps,
        sum(all(found.last.low <= 0 <= found.last.high for found in one) for one in equal) / sweeps,
        sum(found.side(BASELINE) < 0 for found in losers) / sweeps,
        sum(len(found.by_seed) for found in settings) / len(settings),
        sum(found.last.margin <= RESOLUTION for found in settings) / len(settings),
    )


def collapsing(sweeps: int, looks: range, share: float) -> Collapsing:
    rng, others = np.random.default_rng(0), len(OWN_LUCK) - 1
    shares = share * np.eye(len(OWN_LUCK))[1:, :, None]
    found = [sweep(rng, looks, shares[n % others])[n % others] for n in range(sweeps)]
    seen = np.array([min(one.by_seed) < -GAIN / 2 for one in found])
    passed = np.array([one.last.margin <= RESOLUTION and not one.side(BASELINE) for one in found])
    covered = np.array([one.last.low <= -share * GAIN <= one.last.high for one in found])
    return Collapsing(1 - seen.mean(), passed.mean(), (passed & seen).mean(), covered[seen].mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sweeps", type=int, default=1000)
    sweeps, adaptive = parser.parse_args().sweeps, range(FEWEST_SEEDS, SweepSettings.max_seeds + 1)
    cases: list[tuple[range, float, float]] = [
        (adaptive, share, 1) for share in (0, 0.02, 0.05, 0.1)
    ]
    cases += [(adaptive, 0.05, 2), (range(FEWEST_SEEDS, 41), 0.05, 2)]
    cases += [(range(n, n + 1), share, 1) for n, share in ((3, 0), (8, 0), (20, 0.05))]
    print("seeds    collapses  spread  false claims  covered  loss found  mean seeds  resolved")
    for looks, collapses, spread in cases:
        got = rates(sweeps, looks, collapses, spread)
        print(
            f"{f'{looks[0]} to {looks[-1]}':<9}{collapses:<11.0%}{spread:<8}"
            f"{got.false_claims:>12.1%}{got.covered:>9.1%}{got.found:>12.1%}"
            f"{got.seeds:>12.1f}{got.resolved:>10.0%}"
        )
    print("\none setting collapses  unseen  passed  passed though seen  covered once seen")
    for share in (0.05, 0.1, 0.22):
        alone = collapsing(sweeps, adaptive, share)
        print(
            f"{share:<21.0%}{alone.unseen:>8.1%}{alone.passed:>8.1%}"
            f"{alone.passed_though_seen:>20.1%}{alone.covered_once_seen:>19.1%}"
        )


if __name__ == "__main__":
    main()
