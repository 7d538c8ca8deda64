from dataclasses import asdict, replace

import pytest

from grpo_frontier.records import RunResult, write_json
from grpo_frontier.spec import RunSpec

SUMMARY = {
    "memory/peak_mib": 60_900,
    "memory/rollout_peak_mib": 50_000,
    "memory/update_peak_mib": 60_900,
    "time/step_s": 4.0,
    "entropy/error_mean": 0.05,
    "gradient/error": 1e-7,
    "reward/eval_after": 0.7,
}
BASELINE = RunResult(
    "ok", RunSpec().to_dict(), SUMMARY, hardware={"gpu": "A"}, versions={"torch": "2.11"}
)


@pytest.fixture
def gate(lab):
    def call(metrics, *options, baseline=BASELINE, **fields):
        summary = {name: value for name, value in (SUMMARY | metrics).items() if value is not None}
        write_json(lab.path / "baseline.json", asdict(baseline))
        write_json(lab.path / "result.json", asdict(replace(BASELINE, summary=summary, **fields)))
        return lab.call("gate", "baseline.json", ".", *options)

    return call


@pytest.mark.parametrize(
    ("name", "passes", "fails"),
    [
        ("memory/peak_mib", 66_900, 67_000),
        ("memory/peak_mib", 100, None),
        ("time/step_s", 4.9, 5.1),
        ("entropy/error_mean", 0.054, 0.056),
        ("gradient/error", 5e-7, 0.009),
        ("reward/eval_after", 0.61, 0.59),
        ("reward/eval_after", 1.0, None),
    ],
)
def test_each_metric_may_improve_freely_and_worsen_only_within_its_tolerance(
    gate, name, passes, fails
):
    assert gate({name: passes}).code == 0
    done = gate({name: fails})  # None: a metric that is no longer measured cannot pass
    assert done.code == 1
    assert f"Regression in {name}." in done.out


def test_a_regression_names_the_phase_the_settings_and_the_versions(gate):
    done = gate(
        {"memory/peak_mib": 69_200, "memory/rollout_peak_mib": 69_200},
        spec=RunSpec().with_values({"cuda_graph.name": "exponential"}).to_dict(),
        versions={"torch": "2.13"},
    )
    assert done.code == 1
    assert "+13.6%" in done.out
    assert "Memory grew in: rollout (+19,200 MiB)." in done.out
    assert "cuda_graph.name: none → exponential" in done.out
    assert "torch: 2.11 → 2.13" in done.out


def test_tolerances_can_be_set(gate):
    assert (
        gate({"memory/peak_mib": 69_200, "time/step_s": 99}, "--memory=0.15", "--time=inf").code
        == 0
    )
    assert gate({}, "--memory=nan").code == 2


def test_unlike_hardware_is_refused(gate):
    done = gate({}, hardware={"gpu": "B"})
    assert (done.code, done.out) == (2, "")
    assert "gpu: A → B" in done.err


def test_reward_and_error_compare_across_hardware(gate):
    skips, elsewhere = ("--memory=inf", "--time=inf"), {"hardware": {"gpu": "B"}}
    done = gate({"time/step_s": 99}, *skips, **elsewhere)
    assert (done.code, "gpu: A → B" in done.out) == (0, True)
    assert gate({"reward/eval_after": 0.1}, *skips, **elsewhere).code == 1
    assert gate({"gradient/error": 0.1}, *skips, **elsewhere).code == 1
    assert [gate({}, skip, **elsewhere).code for skip in skips] == [2, 2]


@pytest.mark.parametrize(
    ("metrics", "options", "effective", "named"),
    [
        ({}, ["--reward=inf"], {}, "reward/eval_after (--reward inf)"),
        ({}, [], {"shared_device": True}, "time/step_s (a run shared its device)"),
        ({"memory/host_peak_mib": 9}, [], {}, "memory/host_peak_mib (not in the baseline)"),
    ],
)
def test_the_verdict_names_a_skipped_check_and_strict_fails_on_it(
    gate, metrics, options, effective, named
):
    for strict in ([], ["--strict"]):
        done = gate(metrics, *options, *strict, effective=effective)
        assert done.code == len(strict)
        assert done.out.endswith(f"Skipped: {named}.\n")
    assert gate({}, "--strict").code == 0


def test_a_run_that_did_not_finish_regresses_and_cannot_be_a_baseline(gate):
    assert "ended as oom in the update phase" in gate({}, status="oom", phase="update").out
    assert gate({}, status="oom").code == 1
    assert gate({}, baseline=replace(BASELINE, status="oom")).code == 2


def test_time_is_not_held_against_a_run_that_shared_its_device(gate):
    done = gate({"time/step_s": 99}, effective={"shared_device": True})
    assert done.code == 0
    assert "Time is not checked" in done.out


def test_what_is_not_a_result_is_refused(gate, lab):
    assert "not a number" in gate({"memory/peak_mib": float("nan")}).err
    assert "Cannot read absent" in lab.call("gate", "absent", ".").err
