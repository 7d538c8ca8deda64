"""The run folder's record."""

import json
import math

import pytest

from grpo_frontier.errors import BadInput
from grpo_frontier.records import RunFolder, RunResult
from grpo_frontier.spec import RunSpec, flatten


@pytest.fixture
def folder(tmp_path):
    folder = RunFolder(tmp_path)
    folder.write_spec(RunSpec().with_values({"seed": 3}))
    folder.emit("start")
    return folder


def test_step_time_is_the_median_without_each_processs_first_step(folder):
    for step, seconds in [(1, 90), (2, 1), (3, 2)]:
        folder.emit("step", step, {"time/step_s": seconds})
    folder.emit("start")
    for step, seconds in [(4, 90), (5, 4)]:
        folder.emit("step", step, {"time/step_s": seconds})
    assert folder.result().summary == {"time/step_s": 2}


def test_steps_after_the_checkpoint_that_a_resume_goes_on_from_no_longer_count(folder):
    for step in range(1, 6):
        folder.emit("step", step, {"time/step_s": step})
    folder.emit("resume", 3)
    assert (list(folder.curves()), folder.result().steps) == ([1, 2, 3], 3)
    assert folder.result().summary == {"time/step_s": 2.5}


def test_a_worker_that_left_no_end_is_crashed_in_its_last_phase_with_its_highest_peak(folder):
    for mib in (5, 9, 7):
        folder.emit("peaks", metrics={"memory/peak_mib": mib, "kl": math.nan})
    folder.emit("phase", phase="update")
    assert folder.conclude() == (result := RunResult.read(folder.path))
    assert (result.status, result.phase) == ("crashed", "update")
    assert result.summary == {"memory/peak_mib": 9}
    assert flatten(result.spec)["seed"] == 3


def test_a_half_written_line_is_held_back_and_then_costs_no_other(folder):
    whole = folder.events_file.stat().st_size
    with folder.events_file.open("a") as file:
        file.write('{"kind": "step", "st')
    assert folder.read_events()[1] == whole
    folder.emit("step", 2, {"reward/mean": 0.5})
    assert folder.curves() == {2: {"reward/mean": 0.5}}


def test_a_newer_format_is_refused_rather_than_guessed(folder):
    folder.conclude()
    folder.result_file.write_text(
        json.dumps(json.loads(folder.result_file.read_text()) | {"format": 99})
    )
    with pytest.raises(BadInput, match="format 99"):
        RunResult.read(folder.path)
