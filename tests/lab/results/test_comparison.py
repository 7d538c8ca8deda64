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
    Difference,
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
def test_more_seeds_share_the_level_between_the_mean_and_a_trimmed_mean(seeds):
    gaps = np.random.default_rng(0).normal(size=seeds)
    found = Design().paired(list(gaps))
    assert (found.low, found.high) == pytest.approx(
        stats.ttest_1samp(gaps, 0).confidence_interval(0.96)
    )
    # Against a constant, Yuen's test of two samples is the test of one.
    trimmed = stats.ttest_ind(gaps, np.zeros(seeds), equal_var=False, trim=1 / 8)
    assert found.typical.high == pytest.approx(trimmed.confidence_interval(0.985).high)


def test_eight_seeds_of_equal_settings_err_no_more_than_their_level():
    draws = np.random.default_rng(0).normal(size=(20_000, 8)).tolist()
    errs = [bool(Difference(Design(2).paired(gaps)).side(BASELINE)) for gaps in draws]
    assert 0.018 < np.mean(errs) <= 0.025


@pytest.mark.parametrize(("sign", "side"), [(1, -1), (-1, 0)])
def test_trimming_shows_a_loss_and_never_a_gain(sign, side):
    gaps = [sign * gap for gap in (*(-0.1 + 0.01 * n for n in range(-3, 4)), 0.4)]
    found = difference(scores(*gaps), scores(*[0] * 8), Design())
    assert (found.side(BASELINE), found.outliers) == (side, (sign * 0.4,))
    assert found.last.gap == pytest.approx(np.mean(gaps))


@pytest.mark.parametrize("sign", [1, -1])
def test_a_curve_does_not_overrule_an_ending_that_leans_the_other_way(sign):
    last = [0.5 - sign * gap for gap in (0.3, 0.05, 0.35, 0.1)]
    own = scores(*last, curve=[0.5 + sign * 0.2] * 4)
    found = difference(own, scores(*[0.5] * 4, curve=[0.5] * 4), Design(2))
    assert (found.curve.margin < 0.2, found.side(BASELINE)) == (True, 0)


def test_two_seeds_that_tie_in_a_metric_of_unknown_steps_show_no_difference():
    lower, base = (Scores({0: value, 1: value}) for value in (0.499, 0.5))
    assert difference(lower, base, Design()).side(BASELINE) == 0


def test_scoring_a_saved_model_again_narrows_nothing():
    spec = RunSpec().with_values({"eval.only": True})
    once, often = (
        difference(scores(*[0.53] * n, spec=spec), scores(*[0.6] * n, spec=spec), Design()).last
        for n in (1, 9)
    )
    assert often.margin == pytest.approx(once.margin)


def test_under_epochs_curves_compare_by_the_steps_that_were_made():
    spec = RunSpec().with_values({"train.epochs": 1, "eval.every": 50})
    runs = [(seed, {REWARD: 0.5, CURVE: 0.4}) for seed in range(3)]
    short, long = (Scores.of(REWARD, spec, runs, steps) for steps in (200, 300))
    assert [bool(difference(own, short, Design()).curve) for own in (short, long)] == [True, False]
    assert design_of([spec], 2, [], range(0)).intervals == 2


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


def test_a_setting_that_only_learns_later_is_not_settled_until_its_ending_is():
    base = scores(0.8, 0.7, 0.9, curve=(0.6, 0.5, 0.7))
    late = difference(scores(0.7, 0.75, 0.9, curve=(0.4, 0.31, 0.5)), base, Design(2))
    assert (late.side(BASELINE), late.is_settled(0.05)) == (-1, False)
    assert difference(scores(0.5, 0.41, 0.58), base, Design(2)).is_settled(0.001)


def test_rewards_on_a_small_scale_are_told_apart():
    low, high = (scores(*[mean] * 6, prompts=64, reward_se=1e-4) for mean in (0.001, 0.009))
    assert difference(low, high, Design()).side(BASELINE) == -1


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
    found = intervals.rates(200, range(3, 21), collapses=0.05)
    assert found.false_claims <= 0.05
    assert found.covered >= 0.95
    assert found.found >= 0.9
    assert intervals.rates(20, range(3, 21), collapses=0).seeds < 16


def test_a_setting_that_was_seen_to_collapse_never_passes_and_its_interval_holds_its_mean_loss():
    found = intervals.collapsing(100, range(3, 21), share=0.22)
    assert found.passed_though_seen == 0
    assert found.passed <= 0.15
    assert found.covered_once_seen >= 0.95
