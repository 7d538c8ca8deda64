"""What earlier versions stored still opens. Never regenerate tests/stored/: add a folder to it."""

import csv
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import torch

from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.lab.results.labels import RunLabel
from grpo_frontier.records import RunFolder, RunResult
from grpo_frontier.spec import flatten
from tests.runs import stored
from tests.tensors import relative

STORED = sorted((Path(__file__).parents[1] / "stored").iterdir())
pytestmark = pytest.mark.parametrize("version", STORED, ids=lambda path: path.name)


def unpack(version, lab):
    shutil.copytree(version, lab.outputs, dirs_exist_ok=True)
    for dump in lab.outputs.glob("sweeps/*/study.sql"):
        with closing(sqlite3.connect(dump.with_suffix(".db"))) as study:
            study.executescript(dump.read_text())


def test_stored_events_and_overrides_give_the_stored_result_and_settings(version):
    files = list(version.rglob("result.json"))
    assert len(files) == 3
    for file in files:
        folder, was = RunFolder(file.parent), json.loads(file.read_text())
        assert folder.result().summary == RunResult.read(file).summary == was["summary"]
        # A run's identity leaves out default values, so a default must never change.
        again = Composer.open().spec(RunLabel.read(folder).overrides)
        assert flatten(was["spec"]).items() <= flatten(again.to_dict()).items()


def test_stored_runs_are_mirrored_reported_and_gated(version, lab):
    unpack(version, lab)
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


def test_a_stored_sweep_is_found_by_its_command_and_repeats_no_run(version, lab):
    unpack(version, lab)
    was = lab.sweep()
    sweep = ("-m", *was.overrides, "hydra.sweeper.minimize=[entropy/error_mean]")
    assert lab.run(*sweep, "entropy=exact,topk").code == 0
    assert (lab.sweep().name, lab.sweep().trials, lab.starts()) == (was.name, was.trials, [])
    assert lab.run(*sweep, "entropy=exact,topk,topk_tail").code == 0
    assert (len(lab.sweep().trials), len(lab.starts())) == (3, 1)


def test_a_stored_checkpoint_resumes_to_the_weights_of_an_unbroken_run(version, real_lab):
    unpack(version, real_lab)
    resumed = RunFolder(real_lab.outputs / "runs/lora")
    before = stored(resumed, "weight")
    overrides = [text for text in RunLabel.read(resumed).overrides if "train.steps" not in text]
    assert real_lab.run("resume=outputs/runs/lora", "train.steps=3").code == 0
    assert real_lab.run(*overrides, "train.steps=3").code == 0
    unbroken = real_lab.folders()[0]
    assert unbroken.path != resumed.path
    moved = (torch.tensor(stored(run, "weight") - before) for run in (resumed, unbroken))
    assert relative(*moved) < 1e-2  # the first two steps were rounded by another machine
