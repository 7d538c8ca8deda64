"""Intervals against scipy's own tests, by hand, and by simulation."""

import math
import random

import numpy as np
import pytest
from scipy import stats

from benchmarks import intervals
from grpo_frontier.lab.results.comparison import REWARD, Scores, compare
from grpo_frontier.records import RunResult


def run(reward, seed=0, prompts=64, **summary):
    named = {f"eval/{name}": value for name, value in summary.items()}
    return RunResult("ok", {"seed": seed, "task": {"eval_size": prompts}}, {REWARD: reward} | named)


def sample(*rewards, **more):
    return Scores.of(REWARD, [run(reward, seed, **more) for seed, reward in enumerate(rewards)])


@pytest.mark.parametrize("sizes", [(3, 3), (2, 5), (3, 3, 3), (4, 1, 3, 2)])
def test_where_the_seeds_spread_the_intervals_are_dunnetts(sizes):
    rng = random.Random(0)
    groups = [[rng.gauss(3 * n, 1) for _ in range(size)] for n, size in enumerate(sizes)]
    test = stats.dunnett(*groups[1:], control=groups[0], rng=1)
    low, high = test.confidence_interval()
    first, *others = (Scores(values, 0.01) for values in groups)
    found = compare(first, others)[1:]
    assert [item.gap for item in found] == pytest.approx((low + high) / 2)
    assert [item.gap_margin for item in found] == pytest.approx((high - low) / 2, rel=0.01)
    assert [item.differs for item in found] == list(test.pvalue < 0.05)


def test_very_many_settings_get_a_margin_a_little_above_dunnetts():
    first, *others = [Scores([-1, 0, 1], 0)] * 16
    critical = compare(first, others)[1].gap_margin / math.sqrt(2 / 3)
    together = stats.multivariate_t(shape=(np.eye(15) + 1) / 2, df=32, seed=0).rvs(20_000)
    assert 0.95 < np.mean(np.abs(together).max(1) < critical) < 0.975


def test_seeds_that_tie_get_the_error_of_their_prompts():
    base, other = compare(sample(*[0.75] * 3, reward_se=0.05), [sample(*[0.7] * 3, reward_se=0.06)])
    assert base.margin == pytest.approx(1.96 * 0.05, rel=1e-3)
    assert other.gap_margin == pytest.approx(1.96 * math.sqrt((0.05**2 + 0.06**2) / 3), rel=0.01)
    assert not other.differs


def test_more_seeds_do_not_shrink_the_error_of_the_prompts_that_they_share():
    few, many = (compare(sample(*[0.5] * seeds, reward_se=0.06), [])[0] for seeds in (2, 50))
    assert few.margin == many.margin > 0.1


@pytest.mark.parametrize(
    ("reward", "more", "error"),
    [
        (0.5, {}, math.sqrt(0.25 / 68)),
        (0.5, {"prompts": 396}, 0.025),
        (0.0, {"reward_se": 0.0}, math.sqrt(2 * 66 / 68**3)),
        (1.0, {"reward_se": 0.0}, math.sqrt(2 * 66 / 68**3)),
        (-0.5, {}, math.sqrt(0.25 / 68)),
        (1.5, {"prompts": 96}, 2 * math.sqrt(0.74 * 0.26 / 100)),
    ],
)
def test_a_run_without_a_standard_error_or_with_0_gets_that_of_coin_flips(reward, more, error):
    assert sample(reward, **more).prompt_error == pytest.approx(error)


def test_one_seed_claims_nothing_unless_other_settings_show_the_spread():
    assert not compare(sample(0.9), [sample(0.1)])[1].differs
    _, lone, full = compare(sample(0.9, 0.85, 0.88), [sample(0.1), sample(0.1, 0.12, 0.15)])
    assert lone.differs
    assert lone.gap_margin > full.gap_margin


def test_a_seed_that_ran_twice_is_one_seed():
    assert Scores.of(REWARD, [run(0.4), run(0.6), run(0.7, seed=1)]).values == [0.5, 0.7]


def test_the_simulation_claims_few_false_differences_and_finds_most_losses():
    found = intervals.rates(300, level=0.8, shared=0.5)
    assert found.false_claims <= 0.06
    assert found.found > 0.5
    assert found.covered >= 0.95
