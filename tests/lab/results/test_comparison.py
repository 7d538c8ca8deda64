"""Intervals against scipy's own tests, by hand, and by simulation."""

import math

import numpy as np
import pytest
from scipy import stats

from benchmarks import intervals
from grpo_frontier.lab.results.comparison import (
    BASELINE,
    CURVE,
    REWARD,
    Scores,
    design_of,
    difference,
)
from grpo_frontier.lab.results.intervals import Design
from grpo_frontier.spec import RunSpec


def scores(*rewards, first=0, curve=(), spec=None, **more):
    summaries = [{REWARD: r} | {f"eval/{name}": v for name, v in more.items()} for r in rewards]
    for summary, mean in zip(summaries, curve, strict=False):
        summary[CURVE] = mean
    return Scores.of(REWARD, spec or RunSpec(), list(enumerate(summaries, first)))


@pytest.mark.parametrize("seeds", [2, 3, 7])
def test_a_few_seeds_get_the_paired_t_interval_at_bonferronis_level(seeds):
    mine, theirs = np.random.default_rng(0).normal(1000, 1, (2, seeds))
    found = difference(scores(*mine), scores(*theirs), Design(intervals=10)).last
    expected = stats.ttest_rel(mine, theirs).confidence_interval(1 - 0.05 / 10)
    assert (found.low, found.high) == pytest.approx(expected)


@pytest.mark.parametrize("seeds", [8, 17])
def test_more_seeds_get_the_interval_of_a_trimmed_mean(seeds):
    gaps = np.random.default_rng(0).normal(size=seeds)
    # Against a constant, Yuen's test of two samples is the test of one.
    low, high = stats.ttest_ind(
        gaps, np.zeros(seeds), equal_var=False, trim=1 / 8
    ).confidence_interval()
    found = Design().paired(list(gaps))
    assert (found.low, found.high) == pytest.approx((low, high))


def test_a_collapsed_seed_is_set_aside_and_named():
    gaps = [-0.1 + 0.01 * n for n in range(-3, 4)]
    found = Design().paired([*gaps, 0.4])
    assert (found.high < -0.05, found.outliers) == (True, (0.4,))


@pytest.mark.parametrize("looks", [range(3, 7), range(3, 21)])
def test_all_looks_together_err_as_often_as_one_may(looks):
    design, draws = Design(2, looks), np.random.default_rng(1).normal(size=(60_000, looks[-1]))
    level = 2 * stats.t.sf(design.critical(5), 4)
    errs = [stats.ttest_1samp(draws[:, :n], 0, axis=1).pvalue < level for n in looks]
    assert np.any(errs, axis=0).mean() == pytest.approx(0.025, rel=0.08)


def test_the_luck_that_a_seed_gives_both_settings_cancels():
    base, lower = scores(0.3, 0.6, 0.9, 0.5), (0.2, 0.51, 0.79, 0.4)
    assert difference(scores(*lower), base, Design()).side(BASELINE) == -1
    assert difference(scores(*lower[1:], first=1), base, Design()).side(BASELINE) == -1
    unshared = difference(scores(*lower[::-1], first=1000), base, Design())
    assert (unshared.side(BASELINE), len(unshared.by_seed)) == (0, 4)


def test_the_curve_finds_a_setting_that_ends_level_and_learned_later():
    base = scores(0.8, 0.7, 0.9, curve=(0.6, 0.5, 0.7))
    late = {"curve": (0.4, 0.31, 0.5)}
    assert difference(scores(0.8, 0.7, 0.9, **late), base, Design(2)).side(BASELINE) == -1
    other_steps = scores(0.8, 0.7, 0.9, spec=RunSpec().with_values({"eval.every": 3}), **late)
    assert difference(other_steps, base, Design(2)).curve is None


def test_seeds_that_tie_one_prompt_apart_show_no_difference():
    found = difference(scores(*[0.75] * 3, prompts=4), scores(*[0.5] * 3, prompts=4), Design())
    assert (found.last.deviation, found.side(BASELINE)) == (0.25, 0)


def test_one_seed_claims_nothing_and_a_seed_that_ran_twice_is_one_seed():
    twice = Scores.of(REWARD, RunSpec(), [(0, {REWARD: 0.8}), (0, {REWARD: 1.0})])
    found = difference(twice, scores(0.1, 0.1, 0.1), Design())
    assert (found.last.gap, found.last.margin, found.side(BASELINE)) == (0.8, math.inf, 0)


def test_an_interval_that_is_wider_than_the_scale_of_rewards_is_none():
    assert difference(scores(0.9, 0.4), scores(0.5, 0.6), Design(10)).last.margin == math.inf


def test_every_setting_curve_and_objective_that_seeds_judge_shares_the_error():
    specs = [RunSpec(), RunSpec().with_values({"eval.every": 5})]
    aims = ["memory/peak_mib", "eval/reward", "reward/area"]
    assert design_of(specs[:1], 6, aims[:2], range(0)).intervals == 5
    assert design_of(specs, 6, aims, range(0)).intervals == 15


@pytest.mark.parametrize(
    ("reward", "more", "error"),
    [
        (0.5, {"reward_se": 0.03}, 0.03),
        (0.5, {}, math.sqrt(0.25 / 68)),
        (0.5, {"prompts": 396}, 0.025),
        (0.0, {"reward_se": 0.0}, math.sqrt(2 * 66 / 68**3)),
        (1.0, {"reward_se": 0.0}, math.sqrt(2 * 66 / 68**3)),
        (-0.5, {}, math.sqrt(0.25 / 68)),
        (1.5, {"prompts": 96}, 2 * math.sqrt(0.74 * 0.26 / 100)),
    ],
)
def test_a_run_without_a_standard_error_or_with_0_gets_that_of_coin_flips(reward, more, error):
    assert scores(reward, **more).prompt_error == pytest.approx(error)


def test_sweeps_that_add_seeds_claim_few_false_differences_and_find_a_loss_of_two_resolutions():
    found = intervals.rates(300, range(3, 21), collapses=0.05)
    assert found.false_claims <= 0.05
    assert found.found >= 0.9
    assert found.seeds < 16
