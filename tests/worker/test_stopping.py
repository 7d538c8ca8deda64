"""A run that is stopped keeps its last whole step, and resumes to the bits of an unbroken one."""

import itertools
import os
import random
import re
import signal
import time
from functools import partial
from pathlib import Path

import pytest

from grpo_frontier.records import RunFolder
from grpo_frontier.records.stops import GRACE_VARIABLE
from grpo_frontier.worker import train
from grpo_frontier.worker.engines import checkpoint
from grpo_frontier.worker.engines.in_backward import InBackwardEngine
from grpo_frontier.worker.evaluation import schedule
from grpo_frontier.worker.rollout.collect import Collector
from grpo_frontier.worker.runtime import process_tree
from grpo_frontier.worker.update.passes import Updater
from tests.runs import as_rank, curve, finish, run, start, wait_for

# Each prompt is another, so a cursor that is off changes the weights.
TRAINING = {
    "task.name": "arithmetic",
    "task.max_prompt_tokens": 64,
    "task.rewards": [f"{Path(__file__).with_name('process_rewards.py')}:sums_tokens"],
    "train.steps": 4,
    "train.save_model": True,
}
PLACES = {
    "load": (train, "assemble"),
    "sampling": (Collector, "collect"),  # the cursor has moved by then
    "backward": (Updater, "backward"),
    "a weight's update": (InBackwardEngine, "_follow_master"),
    "evaluation": (schedule, "evaluate"),
    "checkpoint": (checkpoint, "_write_shard"),
    "model": (train, "save_model"),
}


def stop_in(path, place, call, send=os.kill, number=signal.SIGINT, then="go on", grace=None):
    """For `prepare`: that call of that function signals the worker, and then acts as told."""
    (owner, name), calls, worker = PLACES[place], itertools.count(1), os.getpid()
    original = getattr(owner, name)
    process_tree.GRACE_S = 0.2
    if grace:
        os.environ[GRACE_VARIABLE] = grace

    def stopping(*arguments, **options):
        if next(calls) == call:
            if then == "hold the interpreter":  # as C code that looks for no signal does
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])
            send(worker, number)
            wait_for(lambda: {"stop", "end"} & set(latest(RunFolder(path))))
            if then == "press again":
                time.sleep(0.2)
                send(worker, number)
            if then == "hold the interpreter":
                re.fullmatch("(a+)+", "a" * 80 + "b")
            if then == "fail":
                raise OSError(28, os.strerror(28))
            if then != "go on":
                time.sleep(3600)
        return original(*arguments, **options)

    setattr(owner, name, stopping)


def latest(folder):
    """The kinds of the latest worker's events."""
    kinds = [event.kind for event in reversed(folder.read_events()[0])]
    return kinds[: kinds.index("start")] if "start" in kinds else []


def continued(folder, changes):
    return changes | {"resume": str(folder.path) if folder.last_checkpoint() else None}


def stopped(path, changes, *where, status="interrupted", **how):
    """Start or continue the run in `path`, and stop it."""
    prepare = partial(stop_in, path, *where, **how)
    return run(path, continued(RunFolder(path), changes), prepare, status)


def saved(folder):
    return sorted(path.name for path in folder.checkpoints_dir.glob("step-*"))


def assert_same_run(one, other):
    weights = [(f.model_dir / "model.safetensors").read_bytes() for f in (one, other)]
    assert weights[0] == weights[1]
    for name in ("reward/mean", "grad_norm"):
        assert curve(one, name) == curve(other, name)
    assert min(curve(one, "grad_norm")) > 0
    rewards = [{n: e["eval/reward"] for n, e in f.evaluations().items()} for f in (one, other)]
    assert rewards[0] == rewards[1]
    assert one.result().summary["update/error"] == other.result().summary["update/error"]


def test_sampling_is_dropped_and_an_update_that_has_begun_is_finished(tmp_path):
    changes, path = TRAINING | {"optimizer.in_backward": True}, tmp_path / "stopped"
    folder = stopped(path, changes, "sampling", 2, os.killpg, signal.SIGTERM, "hang")
    result = folder.outcome()
    assert (saved(folder), result.steps, result.message) == (["step-1"], 1, "Stopped by SIGTERM.")

    result = stopped(path, changes, "a weight's update", 30, os.killpg, signal.SIGUSR1).outcome()
    assert (saved(folder), result.steps, result.message) == (["step-2"], 2, "Stopped by SIGUSR1.")
    assert result.phase == "update"
    assert_same_run(run(path, continued(folder, changes)), run(tmp_path / "whole", changes))


def test_after_the_grace_period_the_worker_is_killed_and_the_older_checkpoint_kept(tmp_path):
    changes = TRAINING | {"train.checkpoint_every": 2}
    folder = stopped(tmp_path, changes, "backward", 3, then="hang", grace="0.1")
    assert (saved(folder), folder.outcome().message) == (["step-2"], "Stopped by Ctrl-C.")
    assert "had not saved after 0.1 s" in folder.outcome().notices[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("place", "call", "then"),
    [
        ("backward", 3, "press again"),
        ("sampling", 4, "hold the interpreter"),
        ("backward", 3, "fail"),
    ],
)
def test_a_stop_that_cannot_save_keeps_its_cause_and_the_older_checkpoint(
    tmp_path, place, call, then
):
    changes = TRAINING | {"train.checkpoint_every": 2}
    grace = "1" if then == "hold the interpreter" else "inf"
    folder = stopped(tmp_path, changes, place, call, then=then, grace=grace)
    assert (saved(folder), folder.outcome().message) == (["step-2"], "Stopped by Ctrl-C.")
    assert any("The disk is full" in text for text in folder.outcome().notices) == (then == "fail")


@pytest.mark.slow
@pytest.mark.parametrize("steps", [0, 2])
def test_without_checkpoint_on_stop_the_run_ends_at_once_and_keeps_its_peak(tmp_path, steps):
    changes = TRAINING | {"train.checkpoint_on_stop": False}
    folder = stopped(tmp_path, changes, "backward", steps + 1, then="hang", grace="inf")
    assert (saved(folder), folder.outcome().steps) == ([], steps)
    assert folder.outcome().summary["memory/peak_mib"] > 0


@pytest.mark.slow
def test_the_time_budget_leaves_a_checkpoint(tmp_path):
    changes = TRAINING | {"train.steps": 10**6, "budget.minutes": 0.1}
    folder = run(tmp_path, changes, status="timeout")
    assert saved(folder) == [f"step-{folder.outcome().steps}"]


@pytest.mark.slow
def test_a_stop_while_loading_evaluating_or_saving_loses_nothing(tmp_path):
    changes = TRAINING | {"task.eval_size": 4, "eval.every": 1, "eval.keep_best": True}
    changes |= {"train.checkpoint_every": 3, "train.steps": 5}
    path, found = tmp_path / "stopped", []
    for place, call, then in [
        ("load", 1, "hang"),
        ("evaluation", 1, "hang"),  # before the first step
        ("evaluation", 2, "hang"),
        ("load", 1, "hang"),
        ("checkpoint", 2, "go on"),
        ("evaluation", 3, "hang"),  # the last one
    ]:
        found.append(stopped(path, changes, place, call, then=then, grace="inf").last_checkpoint())
    assert found == [None, None, 1, 1, 3, 5]
    assert stopped(path, changes, "model", 1).model_step() == 5
    folder, whole = to_the_end(path, changes), run(tmp_path / "whole", changes)
    assert_same_run(folder, whole)
    assert folder.best_score() == whole.best_score()


def as_rank_with(rank, store, prepare):
    as_rank(rank, store)
    if prepare:
        prepare()


def start_ranks(path, changes, prepares=(None, None)):
    """The folder, and its workers: one, or one for each rank if those are prepared apart."""
    if not any(prepares):
        folder, process = start(path, changes)
        return folder, [process]
    (store := path / ".store").unlink(missing_ok=True)
    started = [
        start(path, changes, partial(as_rank_with, rank, store, prepare))
        for rank, prepare in enumerate(prepares)
    ]
    return started[0][0], [process for _, process in started]


def to_the_end(path, changes, prepares=(None, None)):
    folder, processes = start_ranks(path, continued(RunFolder(path), changes), prepares)
    for process in processes:
        finish(process, 240)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("stage", [2, 3])
def test_two_processes_stop_together_whichever_is_asked(tmp_path, stage):
    changes = TRAINING | {"train.processes": 2, "offload.zero_stage": stage, "train.steps": 5}
    path, found = tmp_path / "stopped", []
    for rank, place, call, then in [
        (1, "sampling", 2, "hang"),
        (0, "sampling", 2, "hang"),
        (1, "backward", 1, "go on"),
        (0, "backward", 1, "go on"),
    ]:
        prepare = partial(stop_in, path, place, call, then=then)
        folder = to_the_end(path, changes, [prepare if n == rank else None for n in range(2)])
        found.append((folder.outcome().message, folder.last_checkpoint()))
    assert found == [("Stopped by Ctrl-C.", step) for step in (1, 2, 3, 4)]
    assert_same_run(to_the_end(path, changes), to_the_end(tmp_path / "whole", changes))


KINDS = {
    "plain": {},
    "in_backward": {"optimizer.in_backward": True, "model.dtype": "float16"},
    "disk": {"offload.moments_to_disk": True, "algo.beta": 0.1, "offload.reference": True},
    "three_updates": {"train.updates_per_batch": 3, "train.checkpoint_every": 4},
    "lora": {"lora.rank": 2, "algo.beta": 0.1, "train.schedule": "cosine"},
    "two_processes": {"train.processes": 2},
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_ctrl_c_at_ten_random_moments_ends_in_the_weights_of_an_unbroken_run(tmp_path, kind):
    changes = TRAINING | KINDS[kind] | {"train.steps": 60, "task.eval_size": 8, "eval.every": 2}
    whole, draws = to_the_end(tmp_path / "whole", changes), random.Random(kind)
    folder, seen = RunFolder(tmp_path / "stopped"), []
    for _ in range(10):
        _, offset = folder.read_events()
        _, processes = start_ranks(folder.path, continued(folder, changes))
        # Counted in events, of which a step has about ten, so that a slow machine draws the same.
        count = draws.randrange(1, 50)
        wait_for(lambda: len(folder.read_events(offset)[0]) >= count)  # noqa: B023
        time.sleep(draws.uniform(0, 0.02))
        for process in processes:
            os.killpg(process.pid, signal.SIGINT)
        for process in processes:
            finish(process, 240)
        result = folder.outcome()
        assert (result.status, result.message) == ("interrupted", "Stopped by Ctrl-C.")
        assert (folder.last_checkpoint() or 0) == result.steps
        seen.append((result.steps, result.phase))
    print(kind, seen)  # with -rP
    assert_same_run(to_the_end(folder.path, changes), whole)
    steps = [event.step for event in folder.read_events()[0] if event.kind == "step"]
    assert steps == list(range(1, 61))
