"""With no flag for it, a run that fails keeps its steps, and resumes to an unbroken run's bits."""

import json
import math
import random
import shutil
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import pytest

from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.records import RunFolder
from grpo_frontier.spec import flatten
from grpo_frontier.worker import checkpoints
from grpo_frontier.worker.runtime.run_logger import RunLogger
from grpo_frontier.worker.update.passes import Updater
from tests.models import make_trainer
from tests.runs import curve, finish, run, stored
from tests.worker.test_stopping import assert_same_run, saved, start_ranks, to_the_end

REWARD = """
import os, signal, time
from pathlib import Path

held = []

def reward(completion_ids, trainer_state, **_):
    fault = Path(__file__).with_name("fault")
    kind, step, rank = fault.read_text().split() if fault.exists() else ("", -1, "0")
    is_evaluation = len(completion_ids) < 4
    if trainer_state.global_step == int(step) and os.environ["RANK"] == rank:
        if kind == ("evaluation" if is_evaluation else "reward"):
            raise ValueError("the judge is down")
        if kind == "memory" and not is_evaluation:
            held.append(bytes([1]) * 2**30)
        if kind == "kill" and not is_evaluation:
            os.kill(os.getpid(), signal.SIGKILL)
    return [sum(ids) / 1000 for ids in completion_ids]
"""
STEPS = 6
WORDS = ["model=tiny", "device=cpu", "train.prompts=2", "train.group_size=4", "train.lr=1e-3"]
WORDS += [f"train.steps={STEPS}", "task.eval_size=3", "eval.every=1", "rollout.max_new_tokens=6"]


def settings(folder, *words):
    """Today's defaults, as a command line gives them."""
    folder.mkdir(exist_ok=True)
    (folder / "judge.py").write_text(REWARD)
    spec = Composer.open().spec([*WORDS, f"task.rewards=[{folder}/judge.py:reward]", *words])
    return flatten(spec.to_dict())


def failed(folder, changes, kind, after, rank=0):
    """Start or resume the run, and have it fail once so many steps are done."""
    (folder / "fault").write_text(f"{kind} {after} {rank}")
    resume = {"resume": str(folder / "run")} if (folder / "run").exists() else {}
    record, processes = start_ranks(folder / "run", changes | resume)
    for process in processes:
        finish(process, 240)
    (folder / "fault").unlink()
    return record


def resumed(folder, changes):
    return run(folder.path, changes | {"resume": str(folder.path)})


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return run(folder / "run", settings(folder))


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 9))]
)
def test_after_failures_at_random_steps_a_run_ends_in_the_unbroken_weights(
    seed, unbroken, tmp_path
):
    draws, peak = random.Random(seed), unbroken.result().summary["memory/peak_mib"]
    changes = settings(tmp_path, f"budget.host_gib={peak / 1024 + 0.5}")
    kinds = draws.sample(["reward", "evaluation", "memory", "kill"], 4)
    checkpoint = None
    for kind, after in zip(kinds, sorted(draws.sample(range(1, STEPS), 4)), strict=True):
        folder = failed(tmp_path, changes, kind, after)
        result = folder.outcome()
        assert result.status == ("oom" if kind == "memory" else "crashed")
        assert ("the judge is down" in result.message) == (kind in ("reward", "evaluation"))
        # A budget may only be noticed in the optimizer's step, which is then finished.
        assert result.steps in ((after, after + 1) if kind == "memory" else (after,))
        checkpoint = checkpoint if kind == "kill" else result.steps
        assert folder.last_checkpoint() == checkpoint
    assert_same_run(resumed(folder, changes), unbroken)
    assert folder.samples_file.read_bytes() == unbroken.samples_file.read_bytes()


def test_the_model_is_saved_before_the_final_evaluation(unbroken, tmp_path):
    folder = failed(tmp_path, settings(tmp_path), "evaluation", STEPS)
    weights = [(f.model_dir / "model.safetensors").read_bytes() for f in (folder, unbroken)]
    assert (folder.outcome().status, weights[0] == weights[1]) == ("crashed", True)
    assert (folder.model_step(), folder.last_checkpoint()) == (STEPS, STEPS)


def test_a_kill_loses_no_more_than_the_minutes_between_checkpoints(tmp_path):
    changes = settings(tmp_path, "train.checkpoint_minutes=1e-6", "train.keep_checkpoint=false")
    folder = failed(tmp_path, changes, "kill", 4)
    assert saved(folder) == ["step-4"]
    assert not resumed(folder, changes).checkpoints_dir.exists()


def test_one_slow_step_does_not_bring_a_checkpoint_after_every_later_one(tmp_path, monkeypatch):
    now, due_at = 0.0, [0.0]
    monkeypatch.setattr(checkpoints, "time", SimpleNamespace(monotonic=lambda: now))
    trainer = make_trainer(tmp_path, {"train.checkpoint_minutes": 10, "train.steps": 200})
    schedule = checkpoints.CheckpointSchedule(trainer, RunLogger(RunFolder(tmp_path), True))
    for step in range(1, 200):
        now += 900 if step == 80 else 20
        due_at += [now] if schedule.is_due(step) else []
    gaps = sorted(after - before for before, after in pairwise(due_at))
    assert 300 <= gaps[0] <= gaps[-2] <= 600


def test_a_short_run_writes_only_its_last_checkpoint(unbroken):
    written = [event.step for event in unbroken.read_events()[0] if event.kind == "checkpoint"]
    assert (written, saved(unbroken)) == ([STEPS], [f"step-{STEPS}"])


def with_a_small_disk():
    usage = shutil.disk_usage("/")
    shutil.disk_usage = lambda _: usage._replace(free=300_000)


def test_a_checkpoint_that_nobody_asked_for_does_not_fill_the_disk(tmp_path):
    changes = settings(tmp_path, "train.checkpoint_minutes=1e-6", "train.steps=2")
    folder = run(tmp_path / "run", changes, with_a_small_disk)
    assert (saved(folder), folder.model_step()) == ([], 2)
    assert "A checkpoint was left out" in folder.outcome().notices[-1]


def fail_in_backward(call):
    original, calls = Updater.backward, iter(range(1, 10**6))

    def backward(*arguments):
        outcome = original(*arguments)
        if next(calls) == call:
            raise RuntimeError("CUDA out of memory.")
        return outcome

    Updater.backward = backward


@pytest.mark.parametrize(
    ("words", "call", "kept"),
    [
        ([], 3, ["step-2"]),
        (["train.mini_batches=2"], 6, []),  # the first mini-batch has moved the weights
        pytest.param(["optimizer.in_backward=true"], 3, [], marks=pytest.mark.slow),
        pytest.param(["offload.zero_stage=3"], 3, ["step-2"], marks=pytest.mark.slow),
    ],
)
def test_a_failed_update_is_saved_only_while_the_weights_are_whole(words, call, kept, tmp_path):
    changes = settings(tmp_path, *words)
    folder = run(tmp_path / "run", changes, partial(fail_in_backward, call), status="oom")
    assert (saved(folder), folder.outcome().phase) == (kept, "update")
    if kept:
        two_steps = run(tmp_path / "two", changes | {"train.steps": 2})
        for name in ("weight", "exp_avg"):
            assert (stored(folder, name) == stored(two_steps, name)).all()


@pytest.mark.extended
def test_two_processes_save_together_when_one_of_their_rewards_fails(tmp_path):
    changes = settings(tmp_path, "train.processes=2")
    folder = failed(tmp_path, changes, "reward", 2, rank=1)
    assert (saved(folder), "the judge is down" in folder.outcome().message) == (["step-2"], True)
    assert_same_run(to_the_end(folder.path, changes), to_the_end(tmp_path / "whole", changes))


def test_a_resume_clears_what_a_kill_or_a_full_disk_left_half_written(unbroken, tmp_path):
    changes = settings(tmp_path, "train.checkpoint_every=2")
    folder = failed(tmp_path, changes, "kill", 3)
    (partial_folder := folder.checkpoints_dir / ".partial").mkdir()
    for file in (folder.events_file, folder.samples_file):
        with file.open("ab") as torn:
            torn.write(b'{"step": 4, "split": "tr')
    folder.emit("notice", message="written once there was room again")

    failed(tmp_path, changes, "reward", 2)  # and so writes no checkpoint of its own
    assert not partial_folder.exists()
    resumed(folder, changes)
    assert all(json.loads(line)["kind"] for line in folder.events_file.read_text().splitlines())
    assert folder.samples_file.read_bytes() == unbroken.samples_file.read_bytes()


@pytest.mark.parametrize("schedule", ["cosine", pytest.param("linear", marks=pytest.mark.slow)])
def test_the_rate_of_an_extended_run_goes_on_falling(schedule, tmp_path):
    changes = settings(tmp_path, f"train.schedule={schedule}", "train.lr=0.01", "eval.every=0")
    folder = run(tmp_path / "run", changes | {"train.steps": 4})
    first = curve(folder, "lr")
    failed(tmp_path, changes | {"train.steps": 12}, "reward", 7)
    rates = curve(resumed(folder, changes | {"train.steps": 12}), "lr")
    assert (rates[:4], len(rates)) == (first, 12)
    assert all(0.2 * before < after < before for before, after in pairwise(rates))
    doubled = curve(resumed(folder, changes | {"train.steps": 13, "train.lr": 0.02}), "lr")
    last_share = {"cosine": (1 + math.cos(math.pi * 12 / 13)) / 2, "linear": 1 / 13}[schedule]
    assert doubled[-1] == pytest.approx(0.02 * last_share)
    assert f"had decayed to {first[-1]:.2g}" in " ".join(folder.outcome().notices)
