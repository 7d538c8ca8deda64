"""Settings, the run folder's record, and secrets."""

import json
import math
import re

import pytest

from grpo_frontier.errors import BadInput
from grpo_frontier.records import RunFolder, RunResult
from grpo_frontier.redact import redact
from grpo_frontier.spec import RunSpec, flatten


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"train.stepz": 2}, "Did you mean steps?"),
        ({"train.steps": 0}, "train.steps=0 must be at least 1"),
        ({"train.steps": True}, "a whole number"),
        ({"train.lr": math.nan}, "train.lr=nan must be a number"),
        ({"train.group_size": 1}, "at least 2"),
        ({"entropy.k": -1}, "entropy.k=-1"),
        ({"rollout.stop": "x"}, "must be a list"),
        ({"head.name": "fuse"}, "Did you mean fused?"),
        ({"entropy.name": "none", "algo.entropy_coef": 0.1}, "need an entropy"),
        ({"rollout.max_sequences": 4}, "cannot hold one group"),
        ({"offload.zero_stage": 2, "offload.params_to_cpu": True}, "ignores it at stage 2"),
        ({"offload.optimizer_to_cpu": True}, "ignores it at stage 0"),
        ({"offload.cpu_adam": True}, "needs offload.optimizer_to_cpu"),
        ({"offload.force_ds_cpu_optimizer": True}, "needs offload.cpu_adam"),
        ({"offload.moments_to_disk": True, "offload.zero_stage": 1}, "zero_stage=0"),
        ({"offload.moments_to_disk": True, "train.processes": 2}, "runs in one process"),
    ],
)
def test_a_spec_that_cannot_work_is_refused_with_its_cause(changes, named):
    with pytest.raises(BadInput, match=re.escape(named)):
        RunSpec().with_values(changes)


@pytest.mark.parametrize(
    ("changes", "same"),
    [
        ({"entropy.k": 7}, True),
        ({"entropy.name": "topk", "entropy.k": 0}, True),
        ({"head.k": 7, "cuda_graph.count": 2, "lora.alpha": 1, "offload.reference": True}, True),
        ({"output_dir": "elsewhere", "offload.pin_memory": False}, True),
        ({"entropy.name": "topk"}, False),
        ({"head.chunk_tokens": 7}, False),
        ({"seed": 1}, False),
    ],
)
def test_a_runs_identity_leaves_out_paths_and_inert_keys(changes, same):
    assert (RunSpec().with_values(changes).hash() == RunSpec().hash()) is same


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


def test_credentials_are_masked_and_ordinary_text_is_not(monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "correct-horse")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "harmless-value")
    given = [
        "key correct-horse",
        "postgresql://lab:p@ss@db/x",
        "hf_" + "a" * 34,
        "/x?token=abc&b=1",
    ]
    assert redact({"a": given}) == {
        "a": ["key ***", "postgresql://lab:***@db/x", "***", "/x?token=***&b=1"]
    }
    plain = "harmless-value http://127.0.0.1:5000/a@b max_tokens=5"
    assert redact(plain) == plain
