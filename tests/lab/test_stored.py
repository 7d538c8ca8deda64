"""What earlier versions stored still opens. Never regenerate tests/stored/: add a folder to it.

format-1         a LoRA run with its checkpoint, and a finished grid
format-1-run     a run with a checkpoint of all weights, its model, and a baseline for `gate`
format-1-search  a user's sweep file, and its search and MLflow store, killed in the third trial
format-1-chat    a run on rows with the roles human and model, and answers such as 6.022e23
format-2-file    a cosine run on a file, with the defaults that task=file and lora=r16 had then
format-2-grid    a grid that Ctrl-C stopped in its third run
format-2         a LoRA run with a checkpoint in safetensors
format-2-8bit    the same with 8-bit moments, a loss scale and the update probe's reference
"""

import csv
import json
import shutil
import sqlite3
from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.lab.results.labels import RunLabel
from grpo_frontier.lab.sweep.naming import first_record
from grpo_frontier.lab.sweep.planning import make_plan
from grpo_frontier.lab.sweep.settings import SweepSettings
from grpo_frontier.records import RunFolder, RunResult
from grpo_frontier.spec import flatten
from tests.models import accumulate, fixed_rollouts, make_trainer, weights_of
from tests.runs import curve, run, stored
from tests.tensors import relative

STORED = Path(__file__).parents[1] / "stored"


def unpack(version, lab):
    """Into the lab's folder, with each database made from its dump."""
    from mlflow.tracking._tracking_service import utils

    utils._artifact_repos_cache.clear()  # it is kept by run id, which every copy of a sample shares
    source = STORED / version
    target = lab.path if (source / "outputs").exists() else lab.outputs
    shutil.copytree(source, target, dirs_exist_ok=True)
    for dump in lab.outputs.rglob("*.sql"):
        dump.with_suffix(".db").unlink(missing_ok=True)
        with closing(sqlite3.connect(dump.with_suffix(".db"))) as database:
            database.executescript(dump.read_text().replace("@FOLDER@", str(lab.path)))


def test_stored_events_and_overrides_give_the_stored_result_and_settings():
    files, composer = list(STORED.rglob("result.json")), Composer.open()
    assert len(files) == 14
    for file in files:
        folder, was = RunFolder(file.parent), json.loads(file.read_text())
        assert folder.result().summary == RunResult.read(file).summary == was["summary"]
        spec, typed = folder.read_spec(), RunLabel.read(folder).overrides
        assert flatten(was["spec"]).items() <= flatten(spec.to_dict()).items()
        assert composer.spec(composer.repeating(spec, typed)).hash() == spec.hash()


def test_the_command_that_repeats_a_stored_run_spells_out_the_defaults_that_have_changed():
    folder = RunFolder(STORED / "format-2-file/outputs/runs/lora")
    typed = RunLabel.read(folder).overrides
    assert set(Composer.open().repeating(folder.read_spec(), typed)) - set(typed) == {
        *("train.lr=1e-05", "rollout.max_new_tokens=16", "task.max_prompt_tokens=512"),
        *("task.require_finished=false", "task.join_columns=false", "task.main_reward=null"),
    }


def test_a_stopped_grid_goes_on_and_is_found_unless_a_default_changes_its_results(bare_lab):
    unpack("format-2-grid", bare_lab)
    was, words = bare_lab.sweep(), ("-m", "head=fused,full,chunked")
    assert bare_lab.run(*words, *was.overrides).code == 0
    now = bare_lab.sweep()
    assert (now.name, len(bare_lab.starts())) == (was.name, 1)
    unmarked = [replace(trial, frontier=False) for trial in now.trials]  # a grid had no frontier
    assert (unmarked[:2], now.trials[2].status) == (was.trials[:2], "ok")
    for more in ("lora=r16", "lora.rank=0,4", "sampler=vllm"):
        old = ["train.lr=1e-5", "rollout_is.level=none"]
        plans = (
            make_plan(Composer.open(), SweepSettings(), [*was.overrides, more, *given])
            for given in ([], old)
        )
        assert len({first_record(plan).name for plan in plans}) == 2


@pytest.mark.parametrize("version", ["format-1-chat", "format-2-file"])
def test_a_stored_run_on_a_file_goes_on_with_its_own_settings_unless_the_file_changed(
    version, make_lab
):
    lab = make_lab(scripted=False, forked=True, mirrors=False)
    unpack(version, lab)
    (folder,), rows = lab.folders(), lab.path / "rows.jsonl"
    was, text = folder.outcome(), rows.read_text()
    words = (*RunLabel.read(folder).overrides, f"resume={folder.path}", "train.steps=4")
    rows.write_text(text.replace("1", "9"))
    assert "has changed since its checkpoint" in lab.run(*words).err
    rows.write_text(text)
    assert lab.run(*words).code == 0

    now, rates = folder.outcome(), curve(folder, "lr")
    changed = {key for key, value in flatten(was.spec).items() if flatten(now.spec)[key] != value}
    assert (now.steps, rates) == (4, sorted(rates, reverse=True))
    assert changed == {"train.steps", "resume"}
    same_rows = now.effective["task.data_hash"] == was.effective["task.data_hash"]
    assert same_rows == (version == "format-2-file")


def test_stored_runs_are_mirrored_reported_and_gated(lab):
    unpack("format-1", lab)
    peaks = sorted(RunResult.read(run.path).summary["memory/peak_mib"] for run in lab.folders())
    assert lab.call("sync").code == 0
    mirrored = [run.data.metrics for run in lab.mlflow_runs() if run.data.metrics]
    assert sorted(metrics["memory/peak_mib"] for metrics in mirrored) == peaks
    assert lab.call("report", "outputs", "--to", "page").code == 0
    with (lab.path / "page/report.csv").open(encoding="utf-8-sig") as file:
        reported = sorted(float(row["memory/peak_mib"]) for row in csv.DictReader(file))
    assert reported == pytest.approx(peaks, rel=1e-4)
    exact, topk = (run.path for run in lab.folders()[1:])
    assert (lab.call("gate", topk, exact).code, lab.call("gate", exact, topk).code) == (0, 1)


def test_a_stored_baseline_passes_its_run_and_fails_a_larger_one(lab):
    unpack("format-1-run", lab)
    (folder,) = lab.folders()
    folder.conclude()  # with every key of this version
    done = lab.call("gate", "baseline.json", folder.path)
    assert (done.code, "Settings that differ" in done.out) == (0, False)
    folder.emit("peaks", metrics={"memory/peak_mib": 9000})
    folder.conclude()
    done = lab.call("gate", "baseline.json", folder.path)
    assert (done.code, "Regression in memory/peak_mib." in done.out) == (1, True)


def test_a_stored_sweep_is_found_by_its_command_and_repeats_no_run(lab):
    unpack("format-1", lab)
    was = lab.sweep()
    sweep = ("-m", *was.overrides, "hydra.sweeper.minimize=[entropy/error_mean]")
    assert lab.run(*sweep, "entropy=exact,topk").code == 0
    assert (lab.sweep().name, lab.sweep().trials, lab.starts()) == (was.name, was.trials, [])
    assert lab.run(*sweep, "entropy=exact,topk,topk_tail").code == 0
    assert (len(lab.sweep().trials), len(lab.starts())) == (3, 1)


def test_a_sweep_whose_file_gives_whole_numbers_for_real_ones_keeps_its_name(tmp_path):
    (file := tmp_path / "mine.yaml").write_text(
        "defaults: [config, override model: tiny, _self_]\n"
        "train: {steps: 2, lr: 1, max_grad_norm: 2}\n"
        "task: {reward_weights: [1]}\n"
        "budget: {minutes: 30}\n"
        "rollout: {temperature: 1}\n"
    )
    plan = make_plan(Composer.open(str(file)), SweepSettings(), ["seed=0,1"])
    assert first_record(plan).name == "mine-96107de0"  # as 0.1.0 named it


def test_a_half_finished_search_goes_on_in_the_same_study_and_mlflow_runs(lab):
    unpack("format-1-search", lab)
    was, mirrored = lab.sweep(), {run.info.run_id: run for run in lab.mlflow_runs()}
    assert (was.status, [trial.status for trial in was.trials]) == ("running", ["ok", "ok"])
    done = lab.run("-cn", "mine.yaml")
    assert (done.code, "2 already done" in done.out, len(lab.starts())) == (0, True, 2)

    now = lab.sweep()
    assert (now.name, [trial.status for trial in now.trials]) == (was.name, ["ok"] * 4)
    assert [trial.summary for trial in now.trials[:2]] == [trial.summary for trial in was.trials]
    assert now.trials[2].point == {"entropy": "topk", "entropy.k": 176}  # the one that was killed
    runs = {run.info.run_id: run for run in lab.mlflow_runs()}
    assert Counter(run.info.status for run in runs.values()) == {"FINISHED": 5, "KILLED": 1}
    assert mirrored.keys() <= runs.keys()


def test_mlflow_gets_the_names_that_it_got_and_stored_runs_keep_theirs(lab, make_lab):
    unpack("format-1-search", lab)
    fresh, stored_runs = make_lab(), lab.mlflow_runs()
    assert fresh.call("sync", lab.outputs).code == lab.call("sync").code == 0
    was = {r.info.run_name: r.data.metrics for r in stored_runs if r.info.status == "FINISHED"}
    finished = [run.data for run in fresh.mlflow_runs() if run.info.status == "FINISHED"]
    assert len(was) == 2
    assert {data.tags["name"]: data.metrics for data in finished} == was
    names = {run.info.run_id: run.info.run_name for run in lab.mlflow_runs()}
    assert [names[r.info.run_id] for r in stored_runs] == [r.info.run_name for r in stored_runs]


@pytest.mark.parametrize("version", ["format-1", "format-1-run", "format-2"])
def test_a_stored_checkpoint_resumes_to_the_weights_of_an_unbroken_run(version, tmp_path):
    (source,) = (STORED / version).glob("**/runs/*")
    folder = RunFolder(shutil.copytree(source, tmp_path / "resumed"))
    before, settings = stored(folder, "weight"), flatten(folder.read_spec().to_dict())
    unbroken = run(tmp_path / "unbroken", settings | {"train.steps": 3})
    run(folder.path, settings | {"train.steps": 3, "resume": str(folder.path)})
    moved = (torch.tensor(stored(one, "weight") - before) for one in (folder, unbroken))
    assert relative(*moved) < 1e-2  # the first two steps were rounded by another machine


def test_stored_8bit_moments_and_scalars_keep_their_meaning(tmp_path):
    folder = RunFolder(shutil.copytree(STORED / "format-2-8bit/runs/lora", tmp_path / "run"))
    settings = flatten(folder.read_spec().to_dict()) | {"resume": str(folder.path)}

    def moment(name, top):
        codes = stored(folder, f"{name}_codes").reshape(-1, 64) / top
        return torch.tensor(codes * abs(codes) * stored(folder, f"{name}_scales")[:, None])

    # A third step, on a gradient of zero.
    mean = 0.9 * moment("exp_avg", 127) / (1 - 0.9**3)
    root = moment("exp_avg_rms", 255) * (0.999 / (1 - 0.999**3)) ** 0.5
    expected = (-0.1 * mean / (root + 1e-8))[mean != 0]
    trainer = make_trainer(folder.path, settings | {"device": "cpu"})
    assert trainer.engine.get_scalars()["last_norm"] == pytest.approx(14.8124, abs=1e-4)
    assert trainer.update_probe.state()["updates"] == 2
    before = weights_of(trainer)
    accumulate(trainer, fixed_rollouts([1] * 12), lr=0.1)
    moved = weights_of(trainer) - before
    assert relative(moved[moved != 0].double(), expected) < 1e-4
