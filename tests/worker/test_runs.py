"""Whole runs of the worker: what is recorded, and how they end."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from grpo_frontier.records import RunFolder, RunResult, files
from grpo_frontier.records.metrics import Summary, describe
from grpo_frontier.records.stops import GRACE_VARIABLE
from grpo_frontier.spec import flatten
from grpo_frontier.worker import train
from grpo_frontier.worker.engines.plain import PlainEngine
from grpo_frontier.worker.measure import meters
from grpo_frontier.worker.update.passes import Updater
from tests.models import plain_model, quick_spec, save_tiny
from tests.runs import curve, finish, run, start, stored, wait_for

LEARNING = {"task.name": "arithmetic", "task.eval_size": 16, "rollout.max_new_tokens": 4}


def reward_file(tmp_path, body):
    path = tmp_path / "mine.py"
    path.write_text(
        f"def reward(completion_ids, **_):\n    return [{body} for ids in completion_ids]\n"
    )
    return {"task.rewards": [f"{path}:reward"]}


def test_a_run_learns_and_leaves_a_whole_record(tmp_path):
    low_tokens = reward_file(tmp_path, "sum(i < 128 for i in ids) / len(ids)")
    changes = {
        "train.steps": 25,
        "train.lr": 1e-2,
        "train.save_model": True,
        "train.updates_per_batch": 2,
    }
    changes |= {
        "algo.beta": 0.001,
        "entropy.name": "topk",
        "entropy.k": 8,
        "algo.top_entropy_quantile": 0.9,
    }
    folder = run(tmp_path / "run", LEARNING | low_tokens | changes)
    result = RunResult.read(folder.path)
    summary = result.summary
    assert summary["reward/eval_after"] > summary["reward/eval_before"] + 0.3
    assert summary["entropy/bias"] == pytest.approx(-summary["entropy/error_mean"])
    assert (
        0
        < summary["entropy/error_p50"]
        <= summary["entropy/error_p99"]
        <= summary["entropy/error_max"]
    )
    assert 0 < summary["entropy/kept_mass"] < 1
    assert 0 < summary["entropy/mask_mismatch"] < 1
    assert summary["gradient/error"] < 1e-5
    phases = [
        summary[f"memory/{p}_peak_mib"]
        for p in ("load", "rollout", "reference", "update", "optimizer", "save")
    ]
    assert summary["memory/peak_mib"] == summary["memory/host_peak_mib"] == max(phases)
    assert summary["time/step_s"] == np.median(curve(folder, "time/step_s")[1:])
    assert (result.steps, result.effective["memory.measure"], result.hardware["device"]) == (
        25,
        "resident",
        "cpu",
    )

    by_step = {name for metrics in folder.curves().values() for name in metrics}
    rules = {name: describe(name).summary for name in by_step | summary.keys()}
    assert [name for name in rules if not describe(name).name] == []
    assert {name for name, rule in rules.items() if rule is not Summary.NONE} == summary.keys()
    assert {name for name, rule in rules.items() if rule is Summary.ONCE} & by_step == set()
    assert summary["update/largest_micro_batch"] == max(curve(folder, "update/largest_micro_batch"))

    assert curve(folder, "kl")[0] < 1e-9 < curve(folder, "kl")[1]
    assert max(curve(folder, "update/clipped_share")) > 0
    for name in ("mean", "min", "max", "p25", "p50", "p75"):
        assert curve(folder, f"rollout_is/{name}") == pytest.approx([1] * 25, abs=1e-3)
    samples = [json.loads(line) for line in folder.samples_file.read_text().splitlines()]
    assert {(s["split"], s["step"]) for s in samples} >= {
        ("held_out", 0),
        ("train", 7),
        ("held_out", 25),
    }
    assert plain_model(folder.model_dir).config.vocab_size == 512


def test_probes_change_no_weight_and_unmeasured_metrics_are_absent(tmp_path):
    changes = {"train.checkpoint_every": 2, "head.name": "sparse", "head.k": 8}
    probed, unprobed = (run(tmp_path / str(n), changes | {"probe.every": n}) for n in (1, 0))
    assert np.array_equal(stored(probed, "weight"), stored(unprobed, "weight"))
    assert probed.result().summary["gradient/error"] > 0.01
    assert probed.result().summary["entropy/error_max"] < 1e-5
    absent = {
        "gradient/error",
        "entropy/error_mean",
        "reward/eval_before",
        "memory/reference_peak_mib",
    }
    assert not absent & set(unprobed.result().summary)


def test_each_phase_has_its_own_peak_and_unmetered_work_is_in_none():
    meter = meters.Meters(torch.device("cpu"), lambda phase: None)
    for name, mib in (("load", 0), ("update", 200), ("optimizer", 0)):
        with meter.phase(name):
            torch.ones(mib * 2**18)
        with meter.unmetered("probe"):
            torch.ones(400 * 2**18)
        if name == "load":
            meter.take()  # it covers the life of this test process
    peaks = meter.take()
    assert peaks["memory/update_peak_mib"] - peaks["memory/optimizer_peak_mib"] == pytest.approx(
        200, abs=10
    )
    assert peaks["memory/peak_mib"] == peaks["memory/update_peak_mib"]


def test_disk_offload_lowers_the_resident_peak_and_leaves_no_file(tmp_path):
    name = save_tiny(tmp_path / "model", hidden_size=256, intermediate_size=6000)
    mib = sum(p.nbytes for p in plain_model(name).parameters()) / 2**20
    changes = {
        "model.name": name,
        "algo.beta": 0.1,
        "task.max_prompt_tokens": 4,
        "rollout.max_new_tokens": 2,
    }
    offloaded = {
        "offload.moments_to_disk": True,
        "offload.disk_buffer_mib": 1,
        "offload.reference": True,
    }
    plain, lean = run(tmp_path / "plain", changes), run(tmp_path / "lean", changes | offloaded)
    peaks = [folder.result().summary["memory/optimizer_peak_mib"] for folder in (plain, lean)]
    assert peaks[0] - peaks[1] > 2.6 * mib  # two moments and the reference
    assert curve(lean, "kl") == pytest.approx(curve(plain, "kl"), rel=1e-4, abs=1e-9)
    assert {p.name for p in lean.path.iterdir()} == {p.name for p in plain.path.iterdir()}


@pytest.mark.parametrize(
    ("body", "changes", "advice"),
    [
        ("0.5", {"rollout.stop": list("abcdefghijklmnopqrstuvwxyz")}, "The reward is always 0.5"),
        (
            "None",
            {"rollout.stop": list("abcdefghijklmnopqrstuvwxyz")},
            "No completion gets a reward",
        ),
        (
            "ids[0]",
            {
                "rollout.top_k": 1,
                "rollout.stop": list("abcdefghijklmnopqrstuvwxyz"),
                "rollout.max_new_tokens": 40,
            },
            "all rewards are equal",
        ),
        (
            "ids[0]",
            {"algo.mask_truncated": True, "rollout.max_new_tokens": 1, "rollout.top_k": 4},
            "cut off, so nothing",
        ),
        (
            "0.5",
            {"task.require_finished": False, "rollout.max_new_tokens": 3},
            "The reward is always 0.5",
        ),
    ],
)
def test_a_run_that_cannot_learn_says_why_once(body, changes, advice, tmp_path):
    changes = LEARNING | reward_file(tmp_path, body) | {"train.steps": 5} | changes
    folder = run(tmp_path / "run", changes)
    notices = [e.info["message"] for e in folder.read_events()[0] if e.kind == "notice"]
    assert [advice in notice for notice in notices] == [True]
    assert curve(folder, "grad_norm") == [0] * 5


def allocate_too_much():
    Updater.backward = lambda *_: torch.ones(2**50)


def hang_in_the_optimizer():
    os.environ[GRACE_VARIABLE] = "0.01"
    PlainEngine.step = lambda *_: time.sleep(600)


def grow_in_the_optimizer():
    step = PlainEngine.step
    PlainEngine.step = lambda *args: (torch.ones(2**28), step(*args))[1]


@pytest.mark.parametrize(
    ("changes", "prepare", "status", "phase", "message"),
    [
        ({"train.lr": 1e30, "train.steps": 9}, None, "diverged", "optimizer", "Lower train.lr"),
        ({}, allocate_too_much, "oom", "update", "allocate"),
        ({"budget.host_gib": 1}, grow_in_the_optimizer, "oom", "optimizer", "budget.host_gib=1"),
        (
            {"budget.device_gib": 1},
            grow_in_the_optimizer,
            "oom",
            "optimizer",
            "budget.device_gib=1",
        ),
        ({"budget.minutes": 0.08}, hang_in_the_optimizer, "timeout", "optimizer", "budget.minutes"),
        ({"model.name": "./absent"}, None, "crashed", "load", "is not a folder"),
    ],
)
def test_failures_get_a_true_status(changes, prepare, status, phase, message, tmp_path):
    folder, process = start(tmp_path, changes, prepare)
    code, result = finish(process), RunResult.read(folder.path)
    assert (result.status, result.phase) == (status, phase)
    assert message in result.message
    assert (code, result.bad_input) == ((2, True) if status == "crashed" else (1, False))


def make_the_probes_hungry():
    real = train.probe

    def probe(*arguments):
        held = torch.ones(2**28 if arguments[-1] == 1 else 2**50)
        time.sleep(0.2)  # so that the guard looks
        del held
        return real(*arguments)

    train.probe = probe


def test_a_probe_that_is_over_the_budget_or_finds_no_memory_does_not_end_the_run(tmp_path):
    folder = run(tmp_path, {"budget.host_gib": 1, "probe.every": 1}, make_the_probes_hungry)
    assert ["gradient/error" in metrics for metrics in folder.curves().values()] == [True, False]
    assert "A probe ran out of memory" in folder.result().notices[-1]


def test_an_interrupt_loses_no_recorded_step(tmp_path):
    folder, process = start(tmp_path, {"train.steps": 10**6})
    wait_for(lambda: len(folder.curves()) >= 3)
    os.kill(process.pid, signal.SIGINT)
    finish(process)
    result = RunResult.read(folder.path)
    assert (result.status, result.message) == ("interrupted", "Stopped by Ctrl-C.")
    assert list(folder.curves()) == list(range(1, result.steps + 1))


def die_in_the_second_checkpoint():
    flush = files._flush

    def dying(path):
        if path.name == ".step-2.partial":
            os.kill(os.getpid(), signal.SIGKILL)
        flush(path)

    files._flush = dying


def limit_file_size():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))


NO_MASTERS = {"model.dtype": "bfloat16", "model.master_weights": False}


@pytest.mark.parametrize(
    "changes",
    [
        {"optimizer.name": "sgd", "optimizer.in_backward": True} | NO_MASTERS,
        *(
            pytest.param({"optimizer.name": name} | more, marks=pytest.mark.slow)
            for name in ("adamw", "adamw_8bit", "adafactor", "sgd")
            for more in (
                {},
                NO_MASTERS | {"offload.moments_to_disk": True},
                {"model.dtype": "float16", "optimizer.in_backward": True, "lora.rank": 2},
            )
        ),
    ],
    ids=lambda changes: ",".join(f"{key.partition('.')[2]}={x}" for key, x in changes.items()),
)
def test_a_killed_run_resumes_to_the_same_bits_under_each_optimizer(tmp_path, changes):
    changes = changes | {"train.checkpoint_every": 1, "train.steps": 3}
    killed = run(tmp_path / "killed", changes, die_in_the_second_checkpoint, status="crashed")
    run(killed.path, changes | {"resume": str(killed.path)})
    whole = run(tmp_path / "whole", changes)
    sums = [(f.checkpoints_dir / "step-3/SHA256SUMS").read_text() for f in (killed, whole)]
    assert sums[0] == sums[1]
    assert killed.result().summary["update/error"] == whole.result().summary["update/error"]
    assert min(curve(whole, "grad_norm")) > 0


def test_a_kill_or_a_full_disk_during_a_checkpoint_loses_nothing_older(tmp_path):
    changes = {"train.checkpoint_every": 1, "train.steps": 3}
    folder = run(tmp_path / "hurt", changes, die_in_the_second_checkpoint, status="crashed")
    assert {path.name for path in folder.checkpoints_dir.iterdir()} == {"step-1", ".step-2.partial"}

    changes["resume"] = str(folder.path)
    run(folder.path, changes, limit_file_size, status="crashed")
    assert "The disk is full" in folder.result().message
    assert [path.name for path in folder.checkpoints_dir.iterdir()] == ["step-1"]

    run(folder.path, changes)
    whole = run(tmp_path / "whole", changes | {"resume": None})
    assert np.array_equal(stored(folder, "weight"), stored(whole, "weight"))


def test_no_room_for_the_moments_is_said_at_load(tmp_path):
    folder = run(tmp_path, {"offload.moments_to_disk": True}, limit_file_size, status="crashed")
    assert folder.result().phase == "load"
    assert "offload.disk_dir" in folder.result().message


def test_a_row_that_only_this_release_refuses_does_not_strand_an_older_run(tmp_path):
    source = Path(__file__).parents[1] / "stored/format-2-file"
    project = shutil.copytree(source, tmp_path / "project")
    rows, folder = project / "rows.jsonl", RunFolder(project / "outputs/runs/lora")
    rows.write_text(rows.read_text().replace('"answer": 16', '"answer": "more than 9"'))
    paths = {"task.path": str(rows), "task.rewards": ["number"], "resume": str(folder.path)}
    result = run(
        folder.path, flatten(folder.read_spec().to_dict()) | paths | {"train.steps": 3}
    ).result()
    assert (result.steps, result.effective["task.rows"]) == (3, 5)


def test_an_older_run_is_not_resumed_on_a_data_set_that_has_lost_a_row(tmp_path):
    project = shutil.copytree(Path(__file__).parents[1] / "stored/format-2-file", tmp_path / "p")
    (data := tmp_path / "data").mkdir()
    rows = (project / "rows.jsonl").read_text().splitlines(keepends=True)
    (data / "train.jsonl").write_text("".join(rows[1:]))
    folder = RunFolder(project / "outputs/runs/lora")
    changes = flatten(folder.read_spec().to_dict()) | {"resume": str(folder.path), "train.steps": 3}
    changes |= {"task.path": None, "task.dataset": str(data), "task.rewards": ["number"]}
    assert "has changed" in run(folder.path, changes, status="crashed").result().message


def test_resuming_notices_changed_data_and_a_damaged_checkpoint(tmp_path):
    data = tmp_path / "data.jsonl"
    data.write_text(
        "".join(json.dumps({"question": f"{i}?", "answer": i}) + "\n" for i in range(9))
    )
    changes = {"task.name": "file", "task.path": str(data), "train.checkpoint_every": 1}
    folder = run(tmp_path / "run", changes)
    changes |= {"resume": str(folder.path), "train.steps": 3}
    data.write_text(data.read_text().replace("3?", "4?"))
    assert "has changed" in run(folder.path, changes, status="crashed").result().message
    shard = min(folder.checkpoints_dir.glob("step-2/*.safetensors"))
    shard.write_bytes(bytes(shard.stat().st_size))
    message = run(folder.path, changes, status="crashed").result().message
    assert f"{shard.name} does not match its checksum" in message


def test_the_worker_needs_none_of_the_labs_libraries_and_overwrites_no_run(tmp_path):
    folder = RunFolder(tmp_path)
    folder.write_spec(quick_spec({"train.save_model": True}))
    absent = [
        "hydra",
        "omegaconf",
        "mlflow",
        "optuna",
        "deepspeed",
        "datasets",
        "pyarrow",
        "pandas",
    ]
    program = (
        f"import sys, runpy; sys.modules.update(dict.fromkeys({absent}));"
        "runpy.run_module('grpo_frontier.worker', run_name='__main__')"
    )
    command = [sys.executable, "-c", program, str(folder.spec_file)]
    first, again = (subprocess.run(command, capture_output=True, text=True) for _ in range(2))
    assert (first.returncode, first.stdout + first.stderr) == (0, "")
    assert (again.returncode, RunResult.read(tmp_path).status) == (2, "ok")
    assert "already holds a run" in again.stderr


@pytest.mark.real_model
@pytest.mark.extended
def test_on_the_real_model_the_shortcuts_hold_and_the_tail_estimate_beats_top_k(tmp_path):
    real = {"model.name": "HuggingFaceTB/SmolLM2-135M-Instruct", "task.name": "arithmetic"}
    real["task.max_prompt_tokens"] = 64
    real |= {"train.steps": 1, "train.prompts": 2, "rollout.max_new_tokens": 8, "lora.rank": 2}
    top, tail = (
        run(tmp_path / name, real | {"entropy.name": name}) for name in ("topk", "topk_tail")
    )
    assert top.result().effective["train.share_prefixes"]
    assert curve(top, "rollout_is/max") == pytest.approx([1], abs=1e-3)
    errors = [folder.result().summary["entropy/error_mean"] for folder in (top, tail)]
    assert errors[1] < errors[0] / 5
