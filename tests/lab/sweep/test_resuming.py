"""A sweep's run that was stopped or failed goes on from its checkpoint."""

import os
import signal
from collections import Counter

import pytest

from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.lab.results.labels import RunLabel
from grpo_frontier.records import RunResult
from tests.lab.harness import TINY, finished, printed_commands, wait_for

GRID = ("-m", "train.steps=3", "seed=0,1")
RAISES = {"SCRIPTED_FAULTS": '{"0": "raise"}'}
REWARD = """
import os, signal, time
from pathlib import Path

def length(completions, trainer_state, **columns):
    if trainer_state.global_step == 2 and (order := Path("order")).exists():
        what = order.read_text()
        order.unlink()
        if what == "raise":
            raise ConnectionError("the judge is away")
        os.kill(int(what), signal.SIGINT)
        time.sleep(300)
    return [len(set(str(completion))) / 10 for completion in completions]
"""


def steps(folder):
    return [event.step for event in folder.read_events()[0] if event.kind == "step"]


def statuses(lab):
    return [trial.status for trial in lab.sweep().trials]


@pytest.mark.extended
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_goes_on_in_its_folder_and_its_mlflow_run(make_lab, number):
    """After SIGKILL, the same command finds the worker still saving, and waits for it."""
    lab = make_lab(reports=False)
    saving = "4" if number == signal.SIGKILL else "0"
    child = lab.spawn(*GRID, SCRIPTED_HANG_AT="2", SCRIPTED_SAVE_S=saving)
    wait_for(lambda: lab.steps_recorded() == 4, "the second run")
    os.killpg(child.pid, number)
    assert child.wait(120) == (-9 if number == signal.SIGKILL else 130)
    if number != signal.SIGKILL:
        assert (finished(child).err, statuses(lab)) == ("", ["ok", "interrupted"])
        assert Counter(run.info.status for run in lab.mlflow_runs()) == {"FINISHED": 1, "KILLED": 2}

    done = lab.run(*GRID)
    assert (done.code, "seed=1 resumes from step 1" in done.out) == (0, True)
    assert [steps(folder) for folder in lab.folders()] == [[1, 2, 3]] * 2
    assert [run.info.status for run in lab.mlflow_runs()] == ["FINISHED"] * 3


@pytest.mark.parametrize("how", ["ctrl-c", "raise"])
def test_a_resumed_run_of_a_sweep_ends_in_the_weights_of_an_unbroken_one(make_lab, how):
    lab = make_lab(scripted=False, forked=True, mirrors=False, reports=False, store=False)
    (lab.path / "my.py").write_text(REWARD)
    sweep = ("-m", *TINY, "train.steps=4", "train.lr=0.01", "task.rewards=[my.py:length]")
    assert lab.run(*sweep, "hydra.sweeper.name=a").code == 0
    (lab.path / "order").write_text("raise" if how == "raise" else str(os.getpid()))
    assert lab.run(*sweep, "hydra.sweeper.name=b").code == (1 if how == "raise" else 130)
    assert lab.run(*sweep, "hydra.sweeper.name=b").code == 0

    unbroken, resumed = lab.folders()
    assert steps(resumed) == [1, 2, 3, 4]
    was, now = (f.model_dir.joinpath("model.safetensors").read_bytes() for f in lab.folders())
    assert was == now
    assert all(metrics["grad_norm"] > 0 for metrics in unbroken.curves().values())
    assert not any(folder.last_checkpoint() for folder in lab.folders())


def test_a_tuning_run_goes_on_too(bare_lab):
    sweep = ("-m", "train.steps=3", "hydra.sweeper.tune=[train.lr]", "hydra.sweeper.tune_runs=2")
    child = bare_lab.spawn(*sweep, SCRIPTED_HANG_AT="2")
    wait_for(lambda: bare_lab.steps_recorded() == 4, "the second tuning run")
    child.terminate()
    assert finished(child).code == 130
    assert bare_lab.run(*sweep).code == 0
    assert [steps(folder) for folder in bare_lab.folders()] == [[1, 2, 3]] * 5
    assert [RunLabel.read(folder).tuning for folder in bare_lab.folders()].count(True) == 4


def test_runs_in_hand_save_when_the_sweep_itself_fails(bare_lab):
    sweep = ("-m", "train.steps=3", "head=fused,full", "hydra.sweeper.parallel=2")
    sweep += ("hydra.sweeper.minimize=[memory/peak_mb]",)
    assert bare_lab.run(*sweep, SCRIPTED_HANG_AT="1", SCRIPTED_SAVE_S="0.3").code == 2
    assert Counter(folder.last_checkpoint() for folder in bare_lab.folders()) == {1: 1, None: 1}


@pytest.mark.parametrize(("gpu", "alike"), [("A", True), ("B", False)])
def test_a_run_resumed_on_other_hardware_is_compared_with_neither_kind(bare_lab, gpu, alike):
    bare_lab.run(
        "-m", "train.steps=3", "seed=0,1", "hydra.sweeper.n_trials=1", SCRIPTED_GPU="A", **RAISES
    )
    bare_lab.run(*GRID, SCRIPTED_GPU=gpu)
    resumed, whole = bare_lab.sweep().trials
    assert (resumed.hardware == whole.hardware) == alike
    assert RunResult.read(bare_lab.folders()[0].path).hardware == resumed.hardware
    assert resumed.summary["memory/peak_mib"] == whole.summary["memory/peak_mib"]


def test_a_run_that_would_have_no_timed_step_starts_over_if_its_time_is_judged(bare_lab):
    sweep = ("-m", "train.steps=2", "hydra.sweeper.minimize=[time/step_s]")
    bare_lab.run(*sweep, **RAISES)
    assert bare_lab.run(*sweep).code == 0
    assert bare_lab.sweep().trials[0].feasible


@pytest.mark.parametrize(
    ("words", "keeps"),
    [
        (["-m"], False),
        (["-m", "train.keep_checkpoint=true"], True),
        (["-cn", "mine.yaml"], True),
        (["-cn", "mine.yaml", "train.keep_checkpoint=false"], False),
    ],
)
def test_a_finished_run_keeps_a_checkpoint_only_when_asked(bare_lab, words, keeps):
    mine = "defaults: [config, _self_]\ntrain: {keep_checkpoint: true}\nhydra: {mode: MULTIRUN}"
    (bare_lab.path / "mine.yaml").write_text(mine)
    sweep = (
        *words,
        "train.steps=3",
        "train.save_model=false",
        "hydra.sweeper.minimize=[time/step_s]",
    )
    bare_lab.run(*sweep, **RAISES)
    (command,) = printed_commands(bare_lab.run(*sweep).out)
    (folder,) = bare_lab.folders()
    assert (folder.read_spec().train.keep_checkpoint, bool(folder.last_checkpoint())) == (
        keeps,
    ) * 2
    assert Composer.open().spec(command).train.keep_checkpoint == ("false" not in words[-1])
