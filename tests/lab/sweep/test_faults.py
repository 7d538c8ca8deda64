"""Sweeps that are killed, interrupted, changed, shared and spread out."""

import os
import time
from collections import Counter
from dataclasses import replace

import psutil
import pytest
from optuna.samplers import RandomSampler
from optuna.trial import TrialState

from grpo_frontier.lab.results.sweep import SweepRecord
from grpo_frontier.lab.runs.devices import are_apart
from grpo_frontier.lab.sweep.abandoned import close_abandoned
from grpo_frontier.lab.sweep.owner import SILENCE_S, this_machine
from grpo_frontier.lab.sweep.settings import SweepSettings
from grpo_frontier.lab.tracking.store import sqlite_url
from grpo_frontier.records import RunResult
from tests.lab.harness import finished, open_study, wait_for
from tests.processes import is_gone

GRID = ("-m", "train.steps=2", "seed=range(0,6)")
SEARCH = (
    *("-m", "train.steps=2", "train.lr=interval(0,1)", "hydra.sweeper.sampler=tpe"),
    *("hydra.sweeper.n_trials=6", "hydra.sweeper.minimize=[time/step_s]"),
)


@pytest.fixture
def lab(lab):
    """These tests look at MLflow, and draw no report unless they ask for it."""
    lab.reports = False
    return lab


def statuses(lab):
    return [trial.status for trial in lab.sweep().trials]


@pytest.mark.parametrize("sweep", [GRID, SEARCH], ids=["grid", "search"])
@pytest.mark.extended
def test_a_sweep_killed_after_three_of_six_runs_only_what_is_missing(lab, sweep):
    child = lab.spawn(*sweep, SCRIPTED_HANG_AT="4")
    wait_for(lambda: lab.steps_recorded() == 7, "the fourth run")
    if sweep is GRID:
        wait_for(lambda: lab.mlflow().get_experiment_by_name("grpo-frontier"), "the experiment")
        wait_for(lambda: len(lab.mlflow_runs()) == 5, "MLflow to show the fourth run")
    child.kill()
    child.wait()

    done = lab.run(*sweep)
    assert (done.code, statuses(lab)) == (0, ["ok"] * 6)
    assert "3 already done" in done.out
    hashes = [start["hash"] for start in lab.starts()]
    assert (len(hashes), len(set(hashes)), hashes[3]) == (7, 6, hashes[4])
    assert all(is_gone(start["pid"]) for start in lab.starts())
    states = Counter(trial.state for trial in lab.study().trials)
    assert states == {TrialState.COMPLETE: 6, TrialState.FAIL: 1}
    # The search judges time, and one step after the resume would give none: it starts over.
    ended = {"FINISHED": 7} if sweep is GRID else {"FINISHED": 7, "KILLED": 1}
    assert Counter(run.info.status for run in lab.mlflow_runs()) == ended


def test_a_sweep_where_all_fail_exits_non_zero_and_the_same_command_tries_them_again(lab):
    grid = ("-m", "train.steps=2", "seed=0,1")
    done = lab.run(*grid, SCRIPTED_FAULTS='{"0": "kill", "1": "exit"}')
    assert (done.code, statuses(lab)) == (1, ["crashed", "crashed"])
    assert {trial.state for trial in lab.study().trials} == {TrialState.FAIL}
    assert {run.info.status for run in lab.mlflow_runs()} == {"FAILED"}
    assert (lab.run(*grid, SCRIPTED_FAULTS='{"1": "exit"}').code, len(lab.starts())) == (0, 4)
    assert statuses(lab) == ["ok", "crashed"]


def test_a_setting_cut_short_among_its_seeds_keeps_the_finished_ones(bare_lab):
    sweep = ("-m", "train.steps=2", "hydra.sweeper.seeds=[0,1,2]")
    bare_lab.run(*sweep, SCRIPTED_FAULTS='{"1": "kill"}')
    assert (statuses(bare_lab), len(bare_lab.starts())) == (["crashed"], 2)
    bare_lab.run(*sweep)
    assert (statuses(bare_lab), len(bare_lab.starts())) == (["ok"], 4)


def test_an_edited_data_file_is_named_and_nothing_stale_is_reused(bare_lab):
    data = bare_lab.path / "rows.jsonl"
    data.write_text("one")
    sweep = ("-m", "train.steps=2", "task=file", "task.path=rows.jsonl", "seed=0,1")
    bare_lab.run(*sweep)
    data.touch()
    assert "2 already done" in bare_lab.run(*sweep).out
    data.write_text("two")
    assert "rows.jsonl was edited" in bare_lab.run(*sweep).out
    assert len(bare_lab.starts()) == 4


def test_an_edit_while_the_sweep_runs_stops_it(bare_lab):
    reward = bare_lab.path / "starts.py"
    reward.touch()
    done = bare_lab.run(*GRID, "task.rewards=[starts.py:score]", SCRIPTED_STARTS=str(reward))
    assert (done.code, len(bare_lab.folders())) == (2, 1)
    assert "starts.py changed while the sweep ran" in done.err


def test_an_edit_between_a_settings_seeds_stops_it_before_they_are_mixed(bare_lab):
    reward = bare_lab.path / "starts.py"
    reward.touch()
    sweep = ("-m", "train.steps=1", "hydra.sweeper.seeds=[0,1]", "task.rewards=[starts.py:score]")
    done = bare_lab.run(*sweep, SCRIPTED_STARTS=str(reward))
    assert (done.code, len(bare_lab.folders())) == (2, 1)
    assert "starts.py changed while the sweep ran" in done.err


def test_an_edited_option_is_named_and_only_it_runs_again(bare_lab):
    (presets := bare_lab.path / "mine" / "preset").mkdir(parents=True)
    sweep = ("-m", "-cd", "mine", "train.steps=1", "preset=none,other")
    for seed in (1, 2):
        (presets / "other.yaml").write_text(f"# @package _global_\nseed: {seed}")
        done = bare_lab.run(*sweep)
    assert "preset=other was edited" in done.out
    assert (len(bare_lab.starts()), statuses(bare_lab)) == (3, ["ok", "ok"])


def test_under_hydras_basic_sweeper_the_exit_code_is_true_too(bare_lab):
    basic = ("-m", "hydra/sweeper=basic", "train.steps=1", "seed=0,1")
    assert bare_lab.run(*basic, SCRIPTED_FAULTS='{"0": "exit"}').code == 0
    assert bare_lab.run(*basic, SCRIPTED_FAULTS='{"0": "exit", "1": "exit"}').code == 1


def test_files_with_different_contents_are_different_runs(bare_lab):
    for name, text in (("a", "one"), ("b", "two"), ("copy", "one")):
        (bare_lab.path / name).write_text(text)
    bare_lab.run("-m", "train.steps=1", "task=file", "task.path=a,b,copy")
    assert [trial.name for trial in bare_lab.sweep().trials] == ["task.path=a", "task.path=b"]


def test_a_widened_space_is_named_and_runs_only_the_new_values(bare_lab):
    bare_lab.run("-m", "train.steps=2", "entropy=topk", "entropy.k=16,64")
    done = bare_lab.run("-m", "train.steps=2", "entropy=topk", "entropy.k=16,64,256")
    assert "entropy.k was 16,64 and is now 16,64,256" in done.out
    assert (len(bare_lab.starts()), statuses(bare_lab)) == (3, ["ok"] * 3)
    assert [trial.summary["entropy/error_mean"] for trial in bare_lab.sweep().trials] == [
        1 / 16,
        1 / 64,
        1 / 256,
    ]


@pytest.mark.extended
def test_two_processes_share_a_study_without_repeating_a_run(lab):
    sweep = ("-m", "train.steps=2", "seed=range(0,8)")
    first = lab.spawn(*sweep, SCRIPTED_HANG_AT="1")
    wait_for(lab.steps_recorded, "the first process to be at work")
    lab.reports = True  # both write it, perhaps at once
    with lab.going_on_when(lambda: len(lab.starts()) >= 3, "this process to be at work"):
        second = lab.run(*sweep)
    for done in (finished(first), second):
        assert (done.code, done.err) == (0, "")
        assert "Read the report:" in done.out
    assert len(lab.starts()) == len({start["hash"] for start in lab.starts()}) == 8
    assert statuses(lab) == ["ok"] * 8
    assert sum("mlflow.parentRunId" not in run.data.tags for run in lab.mlflow_runs()) == 1


def test_a_trial_on_another_machine_is_given_up_only_after_a_long_silence(tmp_path):
    url = sqlite_url(tmp_path / "study.db")
    there, here = (open_study(tmp_path, SweepSettings(), url) for _ in range(2))

    def silent_for(seconds):
        handle = there.ask(RandomSampler())
        owner = {"machine": "elsewhere", "pid": 2**22 + 1, "seen": time.time() - seconds}
        handle.set_user_attr("owner", owner)

    silent_for(SILENCE_S * 2)
    assert there.fail_lost_trials() == []  # a process that was only suspended keeps its own
    there.beat()
    silent_for(SILENCE_S / 2)
    silent_for(SILENCE_S * 2)
    assert [trial.number for trial in here.fail_lost_trials()] == [2]
    assert [trial.status for trial in here.trials()] == ["running", "running", "interrupted"]


@pytest.mark.parametrize("is_reused", [False, True])
def test_a_silent_process_on_this_machine_keeps_its_trial_unless_its_id_is_anothers(
    tmp_path, is_reused
):
    url = sqlite_url(tmp_path / "study.db")
    suspended, other = (open_study(tmp_path, SweepSettings(), url) for _ in range(2))
    seen = psutil.Process().create_time() + (-1 if is_reused else 1)
    owner = {"machine": this_machine(), "pid": os.getpid(), "seen": seen}
    suspended.ask(RandomSampler()).set_user_attr("owner", owner)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("grpo_frontier.lab.sweep.study.SILENCE_S", -1)
        assert len(other.fail_lost_trials()) == is_reused


def test_a_storage_that_cannot_be_opened_is_named_without_its_password(bare_lab):
    done = bare_lab.run(*GRID, "hydra.sweeper.storage='nosuchdb://me:hunter2@127.0.0.1/studies'")
    assert (done.code, bare_lab.starts()) == (2, [])
    assert "nosuchdb://me:***@127.0.0.1/studies" in done.err
    assert "hunter2" not in done.out + done.err


def test_parallel_runs_each_get_a_gpu_of_their_own(bare_lab):
    sweep = ("-m", "train.steps=2", "seed=range(0,4)", "hydra.sweeper.parallel=0")
    with bare_lab.going_on_when(
        lambda: len(bare_lab.starts()) == 4, "three runs to pass the first"
    ):
        assert bare_lab.run(*sweep, CUDA_VISIBLE_DEVICES="4,7", SCRIPTED_HANG_AT="1").code == 0
    waiting, *others = [start["gpus"] for start in bare_lab.starts()]
    assert others == [({"4", "7"} - {waiting}).pop()] * 3


@pytest.mark.parametrize(("asked", "threads"), [("", "2"), ("1", "1")])
def test_parallel_runs_and_their_ranks_divide_the_cores_that_the_command_may_use(
    bare_lab, monkeypatch, asked, threads
):
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    sweep = ("-m", "train.steps=1", "train.processes=2", "hydra.sweeper.parallel=2")
    bare_lab.run(*sweep, OMP_NUM_THREADS=asked)
    assert [start["threads"] for start in bare_lab.starts()] == [threads]


def test_runs_that_share_a_device_are_marked(bare_lab, monkeypatch):
    def noticed():
        events = [event for folder in bare_lab.folders() for event in folder.read_events()[0]]
        return sum(event.kind == "notice" for event in events) == 2

    monkeypatch.setattr("grpo_frontier.lab.runs.process._SHARING_CHECK_S", 0.1)
    sweep = ("-m", "train.steps=1", "seed=0,1", "hydra.sweeper.parallel=2")
    with bare_lab.going_on_when(noticed, "each run to notice the other"):
        done = bare_lab.run(*sweep, SCRIPTED_HANG_AT="1,2", CUDA_VISIBLE_DEVICES="")
    assert [trial.shared_device for trial in bare_lab.sweep().trials] == [True, True]
    assert all(
        RunResult.read(folder.path).effective["shared_device"] for folder in bare_lab.folders()
    )
    assert "not comparable" in done.out


@pytest.mark.parametrize(("gpu", "slower"), [("A", ["update.attention=sdpa"]), ("", [])])
def test_a_setting_that_took_a_slower_kernel_for_its_device_is_marked(bare_lab, gpu, slower):
    kernels = '{"0": "chunks flash", "1": "flash sdpa"}'
    sweep = ("-m", "train.steps=1", "seed=0,1")
    out = bare_lab.run(*sweep, SCRIPTED_ATTENTION=kernels, SCRIPTED_GPU=gpu).out
    assert [trial.slower_kernels for trial in bare_lab.sweep().trials] == [[], slower]
    assert ("† seed=1 took a slower kernel: update.attention=sdpa." in out) == bool(slower)
    assert out.count("†") == 2 * len(slower)


@pytest.mark.parametrize(
    ("one", "other", "apart"),
    [
        ({"CUDA_VISIBLE_DEVICES": "0"}, {"CUDA_VISIBLE_DEVICES": "1,2"}, True),
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, {"CUDA_VISIBLE_DEVICES": "1"}, False),
        ({"CUDA_VISIBLE_DEVICES": "0"}, {}, False),
        ({"CUDA_VISIBLE_DEVICES": ""}, {"CUDA_VISIBLE_DEVICES": "-1"}, False),
        (
            {"CUDA_VISIBLE_DEVICES": "0", "SLURM_JOB_GPUS": "2"},
            {"CUDA_VISIBLE_DEVICES": "0", "SLURM_JOB_GPUS": "3"},
            True,
        ),
        (
            {"CUDA_VISIBLE_DEVICES": "0", "SLURM_JOB_GPUS": "2,3"},
            {"CUDA_VISIBLE_DEVICES": "1", "SLURM_JOB_GPUS": "2,3"},
            True,
        ),
        (
            {"CUDA_VISIBLE_DEVICES": "1", "SLURM_STEP_GPUS": "2,3"},
            {"CUDA_VISIBLE_DEVICES": "1", "SLURM_STEP_GPUS": "2,3"},
            False,
        ),
        (
            {"CUDA_VISIBLE_DEVICES": "0", "SLURM_JOB_GPUS": "2,3", "SLURM_STEP_GPUS": "3"},
            {"CUDA_VISIBLE_DEVICES": "1", "SLURM_JOB_GPUS": "2,3"},
            False,
        ),
    ],
)
def test_only_runs_confined_to_different_gpus_are_apart(one, other, apart):
    assert are_apart(one, other) == apart


def test_closing_a_killed_sweep_leaves_alone_its_run_that_was_resumed_by_hand(bare_lab):
    bare_lab.run("-m", "train.steps=1")
    (folder,) = bare_lab.folders()
    replace(bare_lab.sweep(), status="running").write(folder.path.parent)
    folder.write_spec(folder.read_spec().with_values({"resume": str(folder.path)}))
    with folder.claim():  # what a worker does as it begins
        folder.emit("start")
        folder.result_file.unlink()
        assert list(close_abandoned(bare_lab.outputs)) == []
        assert folder.outcome().status == "running"


@pytest.mark.extended
def test_a_killed_sweep_is_closed_by_the_next_one_and_a_living_one_is_not(lab):
    child = lab.spawn(*GRID, SCRIPTED_HANG_AT="1")
    wait_for(lab.steps_recorded, "the first run")
    lab.call("sync")  # sooner than the sweep would mirror itself
    first, changed = lab.outputs / "sweeps" / lab.sweep().name, ("-m", "train.steps=1", "seed=0")
    lab.run(*changed)
    assert Counter(run.info.status for run in lab.mlflow_runs()) == {"FINISHED": 2, "RUNNING": 2}

    child.kill()
    wait_for(lambda: is_gone(lab.starts()[0]["pid"]), "its worker to save and end")
    child.wait()
    lab.run(*changed)
    assert Counter(run.info.status for run in lab.mlflow_runs()) == {"FINISHED": 2, "KILLED": 2}
    assert SweepRecord.read(first).status == "interrupted"
