"""Whatever a reward does with processes, the status is true and nothing outlives the run."""

import os
import signal
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from grpo_frontier.records import RunResult
from grpo_frontier.worker.runtime import process_tree, watchdog
from tests.lab.forked import under_a_command
from tests.processes import is_gone
from tests.runs import finish, start, wait_for

REWARDS = Path(__file__).with_name("process_rewards.py")


def prepare(pids_file, then):
    """The watchdog's clock stands still until the reward is stuck, and then jumps by an hour."""
    os.environ["PIDS_FILE"] = str(pids_file)
    stuck, began = pids_file.with_name("stuck"), time.monotonic()
    watchdog.time = SimpleNamespace(
        monotonic=lambda: time.monotonic() + 3600 if stuck.exists() else began
    )
    process_tree.GRACE_S = 0.1
    if then:
        then()


class Scene:
    def __init__(self, path):
        self.path, self.file = path, path / "pids"

    def start(self, reward, changes=None, then=None):
        settings = {"task.name": "arithmetic", "task.rewards": [reward], "train.steps": 1}
        settings |= {"train.prompts": 1, "rollout.max_new_tokens": 1, "probe.every": 0}
        ready = partial(prepare, self.file, then)
        self.folder, self.process = start(self.path / "run", settings | (changes or {}), ready)

    def start_stuck(self, changes=None, then=None):
        self.start(f"{REWARDS}:holds_the_interpreter", changes, then)
        wait_for((self.path / "stuck").exists)

    def pids(self):
        """Of the process that trains, and then of those that its reward left."""
        return [int(word) for word in self.file.read_text().split()]

    def ends(self):
        return [event.info for event in self.folder.read_events()[0] if event.kind == "end"]

    def survivors(self):
        return [pid for pid in self.pids() if not is_gone(pid)]


@pytest.fixture
def scene(tmp_path):
    yield (scene := Scene(tmp_path))
    scene.process.kill()
    for pid in scene.survivors():
        with suppress(psutil.NoSuchProcess):
            psutil.Process(pid).kill()


def test_a_reward_may_fork_use_pools_set_alarms_and_end_its_children(scene):
    scene.start("tests.worker.process_rewards:ends_its_children")
    assert finish(scene.process) == 0
    assert scene.ends() == [{"status": "ok"}]
    assert (len(scene.pids()), scene.survivors()) == (3, [])


def test_the_time_limit_holds_while_a_reward_holds_the_interpreter(scene):
    scene.start_stuck({"budget.minutes": 30})
    assert finish(scene.process) == 1
    result = RunResult.read(scene.folder.result_file)
    assert (result.status, result.phase, len(scene.ends())) == ("timeout", "rollout", 1)
    assert scene.folder.result_file.exists()
    assert scene.survivors() == []


def test_a_stuck_run_and_all_that_it_started_end_with_their_command(scene):
    scene.start_stuck(then=under_a_command)
    (worker,) = psutil.Process(scene.process.pid).children()
    scene.process.kill()
    wait_for(lambda: is_gone(worker.pid))
    result = RunResult.read(scene.folder.path)
    assert (result.status, scene.survivors()) == ("interrupted", [])
    assert "that started this run is gone" in result.message


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_a_stuck_run_is_running_until_it_is_killed_and_then_leaves_nothing(scene, kill):
    scene.start_stuck()
    assert RunResult.read(scene.folder.path).status == "running"
    _, second = start(scene.folder.path)
    assert (finish(second), scene.ends()) == (2, [])

    kill(scene.process.pid, signal.SIGKILL)
    assert finish(scene.process) == -signal.SIGKILL
    assert RunResult.read(scene.folder.path).status == "interrupted"
    wait_for(lambda: not scene.survivors())
    assert scene.ends() == []


@pytest.mark.parametrize("generation", [0, 1], ids=["trainer", "reaper"])
def test_the_watchdog_records_a_crash_where_no_command_does(scene, generation):
    scene.start_stuck()
    trainer = psutil.Process(scene.pids()[0])
    (trainer, trainer.parent())[generation].kill()
    assert finish(scene.process) == 1
    result = RunResult.read(scene.folder.path)
    assert (result.status, result.phase, scene.survivors()) == ("crashed", "rollout", [])
    assert "killed by SIGKILL" in result.message
