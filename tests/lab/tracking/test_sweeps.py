"""What tells a sweep's runs apart in MLflow: names, marks, the frontier and the leading error."""

import itertools
import random
from dataclasses import replace

import pytest

from grpo_frontier.lab.results.labels import RunLabel
from grpo_frontier.lab.results.sweep import SweepRecord, Trial
from grpo_frontier.lab.tracking.names import run_name
from grpo_frontier.lab.tracking.views import leading_errors
from grpo_frontier.records import RunFolder
from tests.lab.tracking.test_tracking import bare_folder

BLANK = SweepRecord("grid", "grid", "grid", [], {}, {}, {}, [], {}, [], {}, 1, 1, "ok")
KEYS = ("train.activation_checkpointing", "train.micro_batch_tokens", "entropy.k")
POINTS = list(itertools.product(("true", "false"), (1024, 2048), (8, 64, 512)))


def grid(path, count, failing=()):
    """A sweep's folder, whose runs have long names and jagged curves."""
    rng, trials = random.Random(0), []
    for number, point in enumerate(POINTS[:count]):
        name = " ".join(f"{key}={value}" for key, value in zip(KEYS, point, strict=True))
        steps = [{"reward/mean": rng.random(), "entropy/mean": rng.random()} for _ in range(6)]
        folder = bare_folder(path / f"{number:03d}", steps, end=None)
        (label := RunLabel(name, sweep=path.name, trial=number)).write(folder)
        for step in (0, 3, 6):
            folder.emit("eval", step, {"eval/reward": rng.random()})
        summary = {name: rng.random() for name in ("reward/eval_after", "time/step_s")}
        summary |= {"memory/peak_mib": 2000 + number, "entropy/error_mean": 1 / point[2]}
        folder.emit("summary", metrics=summary)
        folder.emit("end", status=(status := "oom" if number in failing else "ok"))
        runs = {folder.path.name: label.id}
        trials.append(Trial(number, status=status, name=name, runs=runs, summary=summary))
    replace(BLANK, name=path.name, trials=trials).write(path)
    return path


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("head=fused seed=0", ""),
        ("entropy=topk entropy.k=64", "#3 topk 64 · "),
        ("train.lr=1.2345678e-05 algo.beta=0.0123456789", "#3 1.23e-05 0.0123 · "),
        ("model.name=HuggingFaceTB/SmolLM2-360M seed=1", "#3 SmolLM2-360M 1 · "),
        ("bf16 stochastic tuning train.lr=0.001", "#3 "),
    ],
)
def test_a_long_name_starts_with_what_differs_and_only_in_a_sweep(name, start):
    assert run_name(RunLabel(name, sweep="grid", trial=3)) == start + name
    assert run_name(RunLabel(name)) == name


@pytest.mark.parametrize(
    ("objectives", "summaries", "leading"),
    [
        (["time/step_s", "entropy/error_p99"], [{"update/error": 1}, {}], ["entropy/error_p99"]),
        ([], [{"update/error": 0.2}, {"update/error": 0.3, "quantize/kl": 0.1}], ["quantize/kl"]),
        ([], [{"gradient/error": 1.8e-7}, {"gradient/error": 9e-7}], []),
        ([], [{"update/error": 0.30}, {"update/error": 0.31}], []),
        ([], [], []),
    ],
)
def test_a_sweep_is_about_the_error_that_it_names_or_that_differs(objectives, summaries, leading):
    trials = [Trial(0, status="ok", summary=summary) for summary in summaries]
    aims = dict.fromkeys(objectives, "minimize")
    record = replace(BLANK, objectives=aims, trials=[*trials, Trial(9, status="oom")])
    assert leading_errors(record) == leading


def test_the_frontier_tag_follows_the_record_in_sync(lab):
    path = grid(lab.outputs / "sweeps" / "grid", 3)

    def put_on_the_frontier(*numbers):
        record = SweepRecord.read(path)
        trials = [replace(trial, frontier=trial.number in numbers) for trial in record.trials]
        replace(record, trials=trials).write(path)

    def found():
        experiment = lab.mlflow_runs()[0].info.experiment_id
        runs = lab.mlflow().search_runs([experiment], 'tags.frontier = "true"')
        return sorted(int(run.data.tags["trial"]) for run in runs)

    put_on_the_frontier(1, 2)
    lab.call("sync")
    assert found() == [1, 2]
    put_on_the_frontier(0)
    assert "1 added or updated" in lab.call("sync").out
    assert found() == [0]


def test_a_run_is_marked_until_it_finishes_and_the_users_name_and_colour_stay(lab):
    path = grid(lab.outputs / "sweeps" / "grid", 2, failing=(0, 1))

    def looks():
        assert lab.call("sync").code == 0
        runs = lab.mlflow_runs()[1:]
        return [(r.info.run_name.split(" ·")[0], r.data.tags.get("mlflow.runColor")) for r in runs]

    assert looks() == [("✗ #0 true 1024 8", "#c8c8c8"), ("✗ #1 true 1024 64", "#c8c8c8")]
    theirs = lab.mlflow_runs()[2].info.run_id
    lab.mlflow().update_run(theirs, name="mine")
    lab.mlflow().set_tag(theirs, "mlflow.runColor", "#ff0000")
    for folder in map(RunFolder, path.glob("00*")):
        folder.emit("start")
        folder.emit("end", status="ok")
    assert looks() == [("#0 true 1024 8", None), ("mine", "#ff0000")]
