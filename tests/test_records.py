"""The run folder's record."""

import errno
import json
import math
import os
import shutil
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_frontier.errors import BadInput
from grpo_frontier.records import RunFolder, RunResult
from grpo_frontier.records.files import replacing_folder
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


_EVENTS = st.tuples(
    st.integers(1, 10**6),
    st.dictionaries(st.text(), st.floats(allow_nan=False, allow_infinity=False), max_size=1),
    st.text(max_size=8),
)


@settings(derandomize=True, database=None, deadline=None, max_examples=6)
@given(st.lists(_EVENTS, min_size=1, max_size=3))
def test_an_event_log_cut_at_any_byte_reads_as_a_prefix(tmp_path_factory, written):
    folder = RunFolder(tmp_path_factory.mktemp("log"))
    sizes = []
    for step, metrics, message in written:
        folder.emit("step", step, metrics, message=message)
        sizes.append(folder.events_file.stat().st_size)
    whole = folder.events_file.read_bytes()

    def read(offset=0):
        events, offset = folder.read_events(offset)
        return [(event.step, event.metrics, event.info["message"]) for event in events], offset

    for cut in range(len(whole) + 1):
        os.truncate(folder.events_file, cut)
        prefix, offset = read()
        assert prefix == written[: sum(size <= cut for size in sizes)]
        with folder.events_file.open("ab") as file:  # the writer goes on, and so does its reader
            file.write(whole[cut:])
        assert prefix + read(offset)[0] == written


@pytest.mark.parametrize("first", ["ok", "oom"])
def test_the_result_of_the_run_before_a_resume_counts_only_as_a_copy(folder, first, tmp_path):
    folder.record_end(first)
    folder.conclude()
    (tmp_path / "alone").mkdir()
    copies = [shutil.copy(folder.result_file, tmp_path / name) for name in ("base.json", "alone")]

    def statuses():
        return {RunResult.read(str(path)).status for path in (folder.path, folder.result_file)}

    assert statuses() == {first}
    with folder.claim():
        folder.emit("start")
        assert statuses() == {"running"}
    assert statuses() == {"interrupted"}
    folder.record_end("timeout", "the cause")
    folder.record_end("crashed", "its consequence")
    assert statuses() == {"timeout"}
    assert [RunResult.read(copy).status for copy in (*copies, tmp_path / "alone")] == [first] * 3


def test_a_failed_write_names_its_file(folder):
    folder.events_file.unlink()
    folder.events_file.symlink_to("/dev/full")
    with pytest.raises(OSError, match=r"No space left.*events\.jsonl") as failure:
        folder.emit("start")
    assert folder.cannot_write(failure.value).startswith("The disk is full")


def test_the_last_checkpoint_is_the_one_on_disk_though_a_kill_kept_it_from_the_record(tmp_path):
    folder = RunFolder(tmp_path)
    folder.emit("checkpoint", 9)
    for name in ("step-9", "step-10", ".partial"):
        (folder.checkpoints_dir / name).mkdir(parents=True)
    assert folder.last_checkpoint() == 10


@pytest.mark.parametrize("number", [errno.EINVAL, errno.EIO])
def test_a_folder_is_replaced_where_nothing_can_be_flushed_but_not_after_a_failed_write(
    number, tmp_path, monkeypatch
):
    def fsync(_):
        raise OSError(number, os.strerror(number))

    (model := tmp_path / "model").mkdir()
    (model / "weights").write_text("old")
    monkeypatch.setattr(os, "fsync", fsync)
    with suppress(OSError), replacing_folder(model) as partial:
        (partial / "weights").write_text("new")
    assert (model / "weights").read_text() == ("new" if number == errno.EINVAL else "old")
    assert list(tmp_path.iterdir()) == [model]
