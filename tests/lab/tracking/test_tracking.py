import json
import re
import shlex
import shutil
import signal
import sqlite3
import sys
import urllib.error
import urllib.request
from contextlib import closing
from pathlib import Path

import alembic.command
import psutil
import pytest
from click.testing import CliRunner
from mlflow.experiments import commands
from mlflow.store.db.utils import _get_alembic_config
from mlflow.tracking._tracking_service.utils import _tracking_store_registry
from mlflow.utils.validation import _validate_metric_name

from grpo_frontier.lab.tracking import views
from grpo_frontier.lab.tracking.app import SERVED
from grpo_frontier.lab.tracking.names import metric_name
from grpo_frontier.lab.tracking.store import open_store, sqlite_url
from grpo_frontier.records import RunFolder, RunResult
from grpo_frontier.spec import RunSpec
from tests.lab.harness import contents, finished, free_port, wait_for
from tests.processes import is_gone


def bare_folder(path, steps, end="ok", **changes):
    """As a worker started by hand leaves it."""
    folder = RunFolder(path)
    folder.write_spec(RunSpec().with_values(changes))
    folder.emit("start", format=1, pid=1)
    for step, metrics in enumerate(steps, 1):
        folder.emit("step", step, metrics)
    if end:
        folder.emit("end", status=end)
        folder.conclude()
    return folder


def history(lab, run, name, uri=None):
    points = lab.mlflow(uri).get_metric_history(run.info.run_id, name)
    return sorted((point.step, point.value) for point in points)


def test_awkward_names_become_valid_and_stay_distinct():
    names = [
        "pass@1",
        "pass#1",
        "pass_1",
        "a//b",
        "a/b",
        "../x",
        "/",
        ".",
        "",
        "é²",
        "x" * 300,
        "x" * 301,
    ]
    for name in names:
        _validate_metric_name(metric_name(name))
    assert len({metric_name(name) for name in names}) == len(names)
    assert metric_name("reward/mean") == "reward/mean"


def test_an_awkward_reward_and_a_long_prompt_are_logged_and_kept_whole(lab):
    prompt = "Think. " * 1500
    bare_folder(lab.path / "run", [{"reward/pass@1": 0.5}], **{"task.system_prompt": prompt})
    assert lab.call("sync", "run").code == 0
    (run,) = lab.mlflow_runs()
    assert run.data.metrics["reward/pass_at_1"] == 0.5
    assert "10,500 characters" in run.data.params["task.system_prompt"]
    kept = lab.mlflow().download_artifacts(run.info.run_id, "spec.json", str(lab.path))
    assert json.loads(Path(kept).read_text())["task"]["system_prompt"] == prompt


def test_tables_show_the_whole_runs_metric_and_not_the_last_steps(lab):
    steps = [{"time/step_s": seconds, "odd/metric": seconds} for seconds in (9, 1, 2, 7)]
    folder = bare_folder(lab.path / "run", steps, end=None)
    folder.emit("summary", metrics={"odd/metric": 4.75})
    folder.emit("end", status="ok")
    lab.call("sync", "run")
    (run,) = lab.mlflow_runs()
    assert (run.data.metrics["time/step_s"], run.data.metrics["odd/metric"]) == (2, 4.75)
    assert history(lab, run, "time/step_s_by_step") == [(1, 9), (2, 1), (3, 2), (4, 7)]


def test_a_run_longer_than_one_batch_arrives_whole(lab):
    bare_folder(lab.path / "run", [{f"m{i}": step for i in range(30)} for step in range(70)])
    lab.call("sync", "run")
    assert history(lab, lab.mlflow_runs()[0], "m29") == [(step + 1, step) for step in range(70)]


def test_sync_takes_cut_short_folders_reads_only_and_never_repeats(lab):
    steps = [{"reward/mean": 0.25}, {"reward/mean": 0.5}]
    bare_folder(lab.path / "far" / "whole", steps)
    cut = bare_folder(lab.path / "far" / "deep" / "cut", steps, end=None, seed=1)
    with cut.events_file.open("a") as events:
        events.write('{"kind": "step", "st')
    before = contents(lab.path / "far")

    assert "2 added or updated" in lab.call("sync", "far").out
    assert contents(lab.path / "far") == before
    shutil.move(lab.path / "far", lab.path / "moved")
    assert "0 added or updated, 2 already there" in lab.call("sync", "moved").out
    runs = {run.info.run_name: run for run in lab.mlflow_runs()}
    assert {name: run.info.status for name, run in runs.items()} == {
        "whole": "FINISHED",
        "✗ cut": "KILLED",
    }

    cut = RunFolder(lab.path / "moved" / "deep" / "cut")
    cut.emit("step", 3, {"reward/mean": 1.0})
    cut.emit("end", status="ok")
    lab.call("sync", "moved")
    assert [run.info.status for run in lab.mlflow_runs()] == ["FINISHED", "FINISHED"]
    assert history(lab, runs["✗ cut"], "reward/mean") == [(1, 0.25), (2, 0.5), (3, 1.0)]


def test_sync_names_a_damaged_folder_and_takes_the_rest(lab):
    bare_folder(lab.path / "far" / "a", []).spec_file.write_text("{")
    bare_folder(lab.path / "far" / "b", [])
    done = lab.call("sync", "far")
    assert done.code == 1
    assert "far/a/spec.json is not valid JSON" in done.err
    assert [run.info.run_name for run in lab.mlflow_runs()] == ["b"]


def test_sync_rebuilds_a_sweep_as_it_was_mirrored_live(lab, empty_store):
    def view(uri=None):
        runs = lab.mlflow_runs(uri)
        names = {run.info.run_id: run.info.run_name for run in runs}
        return {
            run.info.run_name: (
                run.info.status,
                run.data.params,
                run.data.metrics,
                run.data.tags.get("frontier"),
                names.get(run.data.tags.get("mlflow.parentRunId")),
            )
            for run in runs
        }

    lab.run("-m", "head=full,fused", "train.steps=2", "hydra.sweeper.minimize=[memory/peak_mib]")
    other = f"sqlite:///{shutil.copy(empty_store, lab.path / 'other.db')}"
    assert lab.call("sync", MLFLOW_TRACKING_URI=other).code == 0
    assert view(other) == view()
    assert view()["head=fused"][3:] == ("true", lab.sweep().name)
    assert view()["head=full"][3:] == (None, lab.sweep().name)


def test_parents_that_two_machines_made_at_once_become_one(make_lab):
    lab = make_lab(reports=False)
    sweep = ("-m", "train.steps=1", "seed=0,1")
    lab.run(*sweep)
    client, (parent, _, child) = lab.mlflow(), lab.mlflow_runs()
    twin = client.create_run(parent.info.experiment_id, tags=parent.data.tags)
    client.set_tag(child.info.run_id, "mlflow.parentRunId", twin.info.run_id)
    lab.run(*sweep)
    parents = [run.data.tags.get("mlflow.parentRunId") for run in lab.mlflow_runs()]
    assert parents == [None, parent.info.run_id, parent.info.run_id]


@pytest.mark.extended
def test_three_runs_that_start_at_once_on_an_empty_store_are_all_recorded(make_lab):
    lab = make_lab(store=False)
    children = [lab.spawn("train.steps=2") for _ in range(3)]
    assert [(done.code, done.err) for done in map(finished, children)] == [(0, "")] * 3
    assert [run.info.status for run in lab.mlflow_runs()] == ["FINISHED"] * 3
    assert len(lab.folders()) == 3


def test_an_output_folder_with_odd_characters_holds_its_own_store(lab, empty_store):
    odd = lab.path / "a b?c%20#d"
    odd.mkdir()
    shutil.copy(empty_store, odd)
    done = lab.run("train.steps=1", f"output_dir='{odd.name}'")
    assert "MLflow" not in done.out
    assert b"grpo_frontier.mirrored" in (odd / "mlflow.db").read_bytes()
    assert {path.name for path in lab.path.iterdir()} == {odd.name, "outputs", "starts.jsonl"}


@pytest.mark.extended
def test_a_run_outlives_its_tracking_server_and_is_mirrored_live_until_then(lab, tracking_server):
    uri = tracking_server.uri
    child = lab.spawn("train.steps=3", SCRIPTED_HANG_AT="1", MLFLOW_TRACKING_URI=uri)
    wait_for(lambda: lab.mlflow(uri).get_experiment_by_name("grpo-frontier"), "the experiment")
    wait_for(lambda: any(run.data.metrics for run in lab.mlflow_runs(uri)), "a live metric")
    assert lab.mlflow_runs(uri)[0].info.status == "RUNNING"
    tracking_server.kill()
    (lab.path / "go-on").touch()
    done = finished(child)

    result = RunResult.read(lab.folders()[0].path)
    assert (done.code, done.err, result.status, result.steps) == (0, "", "ok", 3)
    assert "grpo-frontier sync" in done.out
    tracking_server.start()
    assert lab.call("sync", MLFLOW_TRACKING_URI=uri).code == 0
    (run,) = lab.mlflow_runs(uri)
    assert run.info.status == "FINISHED"
    assert [step for step, _ in history(lab, run, "reward/mean", uri)] == [1, 2, 3]


def test_a_sweeps_view_leaves_out_tuning_runs_and_plots_reward_only_if_it_has_some(lab):
    store = open_store(lab.outputs)
    client, experiment = store.client, store.experiment_id
    parent = client.create_run(experiment, run_name="s").info.run_id
    for key in ("sweep.sampler", "sweep.objectives", "sweep.tune"):
        client.log_param(parent, key, "[]")
    kept = client.create_run(experiment, tags={"sweep": "s"}).info.run_id
    tuning = client.create_run(experiment, tags={"sweep": "s", "tuning": "true"}).info.run_id

    def scattered_once_rewarded(run_id):
        client.log_metric(run_id, "reward/eval_after", -2)
        views.save(store)
        tag = client.get_experiment(experiment).tags["mlflow.sharedViewState.grpo-frontier-s"]
        state = json.loads(json.loads(tag)["state"])
        shown = client.search_runs([experiment], state["searchFilter"])
        assert [run.info.run_id for run in shown] == [kept]
        return [chart["yaxis"]["key"] for chart in state["compareRunCharts"] if "yaxis" in chart]

    assert scattered_once_rewarded(tuning) == ["time/step_s"]
    assert scattered_once_rewarded(kept) == ["reward/eval_after", "time/step_s"]


def test_ui_without_a_store_says_how_to_get_one(make_lab):
    done = make_lab(store=False).call("ui")
    assert done.code == 2
    assert "no mlflow.db in outputs" in done.err


@pytest.mark.slow
def test_ui_serves_the_runs_on_loopback_and_leaves_no_process(lab):
    lab.run("train.steps=1")
    port = free_port()
    child = lab.spawn("ui", "--port", port, program=[Path(sys.executable).parent / "grpo-frontier"])
    link = re.fullmatch(
        rf"Open (http://127.0.0.1:{port})/#/experiments/(\d+)/runs\S*\n", child.stdout.readline()
    )
    search = urllib.request.Request(
        f"{link[1]}/api/2.0/mlflow/runs/search",
        json.dumps({"experiment_ids": [link[2]]}).encode(),
        {"Content-Type": "application/json"},
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(search) as reply:
        assert [run["info"]["run_name"] for run in json.load(reply)["runs"]] == ["train.steps=1"]
    for feature in ("3.0/mlflow/assistant/config", "2.0/mlflow/webhooks"):
        with pytest.raises(urllib.error.HTTPError, match="404"):
            direct.open(f"{link[1]}/ajax-api/{feature}")
    family = psutil.Process(child.pid).children(recursive=True)
    sockets = [item for process in family for item in process.net_connections()]
    assert {item.laddr.ip for item in sockets if item.status == "LISTEN"} == {"127.0.0.1"}
    child.send_signal(signal.SIGINT)
    assert finished(child).code == 0
    assert all(is_gone(process.pid) for process in family)


def test_uis_server_shows_runs_and_has_nothing_that_runs_code_or_calls_out():
    """Over every route of the installed MLflow. No request is made to any of them."""
    from mlflow.server import app as pages
    from mlflow.server.fastapi_app import app

    paths = {rule.rule for rule in pages.url_map.iter_rules()} | set(app.openapi()["paths"])
    served = {path for path in paths if SERVED.fullmatch(path)}
    assert {"/", "/ajax-api/2.0/mlflow/runs/search", "/ajax-api/2.0/mlflow/runs/set-tag"} <= served
    risky = "assistant gateway webhook job scorer invoke promptlab mcp skill demo telemetry create"
    for word in risky.split():
        assert any(word in path for path in paths), word
        assert [path for path in served if word in path] == []


def artifacts(run):
    return {file.name for file in Path(run.info.artifact_uri.removeprefix("file://")).iterdir()}


def test_statuses_are_true_where_artifacts_cannot_be_written_and_sync_attaches_them_later(lab):
    lab.reports = False
    (lab.outputs / "mlartifacts").write_text("a file in the folder's place")
    done = lab.run("-m", "train.steps=1", "seed=0,1", SCRIPTED_FAULTS='{"1": "exit"}')
    assert (done.code, done.out.count("cannot store files in")) == (0, 1)
    bare_folder(lab.outputs / "unseen", [])
    done = lab.call("sync")
    assert (done.code, f"{lab.outputs}/mlartifacts" in done.err) == (1, True)
    states = [run.info.status for run in lab.mlflow_runs()]
    assert states == ["FINISHED", "FINISHED", "FAILED", "FINISHED"]

    (lab.outputs / "mlartifacts").unlink()
    assert lab.call("sync").code == 0
    assert all({"spec.json", "sweep.json"} & artifacts(run) for run in lab.mlflow_runs())


@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree])
def test_an_output_folder_that_was_moved_or_copied_keeps_its_artifacts_with_it(lab, carry):
    bare_folder(lab.outputs / "before", [])
    lab.call("sync")
    first = lab.mlflow_runs()[0].info
    old, lab.outputs = lab.outputs, Path(carry(lab.outputs, lab.path / "kept"))
    left = contents(old)
    assert lab.run("train.steps=1", "output_dir=kept").code == 0
    assert (contents(old), old.exists()) == (left, carry is shutil.copytree)
    runs = lab.mlflow_runs()
    assert len(runs) == 2
    for run in runs:
        assert "result.json" in artifacts(run)
        assert run.info.artifact_uri.startswith(lab.outputs.as_uri())
        assert Path(run.data.tags["folder"]).is_relative_to(lab.outputs)
    assert lab.mlflow().get_experiment(first.experiment_id).name.endswith(f" in {old}")


def test_an_output_folder_that_is_moved_back_and_forth_has_its_runs_each_time(lab):
    bare_folder(lab.outputs / "run", [])
    lab.call("sync")
    for _ in range(2):
        lab.outputs.rename(lab.path / "away")
        assert lab.call("sync", "--output-dir", "away").code == 0
        (lab.path / "away").rename(lab.outputs)
        assert lab.call("sync").code == 0
        assert ["result.json" in artifacts(run) for run in lab.mlflow_runs()] == [True]


def to_a_newer_schema(file):
    with closing(sqlite3.connect(file)) as database, database:
        database.execute("UPDATE alembic_version SET version_num = 'of_the_future'")


def to_the_previous_schema(file):
    alembic.command.downgrade(_get_alembic_config(sqlite_url(file)), "-1")


def as_another_version_left_it(lab, migrate):
    """A store with one run that has a note, as a new process finds it."""
    bare_folder(lab.outputs / "run", [{"reward/mean": 0.5}])
    lab.call("sync")
    lab.mlflow().set_tag(lab.mlflow_runs()[0].info.run_id, "mine", "a note")
    migrate(lab.outputs / "mlflow.db")
    _tracking_store_registry._get_store_with_resolved_uri.cache_clear()
    return (lab.outputs / "mlflow.db").read_bytes()


@pytest.mark.extended
def test_a_store_of_a_newer_mlflow_is_kept_aside_and_rebuilt(lab):
    was = as_another_version_left_it(lab, to_a_newer_schema)
    done = lab.run("train.steps=1")
    (kept,) = lab.outputs.glob("mlflow-*.db")
    assert (done.code, done.err, kept.name in done.out, kept.read_bytes()) == (0, "", True, was)
    runs = lab.mlflow_runs()
    assert len(runs) == 2
    assert (runs[0].data.metrics["reward/mean"], "spec.json" in artifacts(runs[0])) == (0.5, True)


@pytest.mark.extended
def test_a_store_of_an_older_mlflow_is_upgraded_with_all_that_it_holds(lab):
    as_another_version_left_it(lab, to_the_previous_schema)
    assert "0 added or updated" in lab.call("sync").out
    assert lab.mlflow_runs()[0].data.tags["mine"] == "a note"


def test_a_database_of_another_version_that_is_not_the_output_folders_is_left_alone(lab):
    was = as_another_version_left_it(lab, to_a_newer_schema)
    uri = sqlite_url(lab.outputs / "mlflow.db")
    done = lab.call("sync", "outputs", "--output-dir", "other", MLFLOW_TRACKING_URI=uri)
    assert (done.code, "schema" in done.err) == (1, True)
    assert (lab.outputs / "mlflow.db").read_bytes() == was


def test_a_store_that_two_output_folders_share_is_left_pointing_at_the_first(lab, empty_store):
    uri = f"sqlite:///{shutil.copy(empty_store, lab.path / 'shared.db')}"
    for name in ("a", "b"):
        bare_folder(lab.path / name / "run", [])
        assert lab.call("sync", "--output-dir", name, MLFLOW_TRACKING_URI=uri).code == 0
    assert ["result.json" in artifacts(run) for run in lab.mlflow_runs(uri)] == [True, True]


def test_a_deleted_experiment_is_named_with_a_fix_that_works(lab):
    lab.mlflow().delete_experiment(open_store(lab.outputs).experiment_id)
    bare_folder(lab.outputs / "run", [])
    done = lab.call("sync")
    assert (done.code, "MLFLOW_EXPERIMENT_NAME" in done.err) == (2, True)

    variable, _, _, _, _, *words = shlex.split(done.err.split("`")[1])
    assert CliRunner().invoke(commands, words, env=dict([variable.split("=", 1)])).exit_code == 0
    assert lab.call("sync").code == 0
    assert [run.info.status for run in lab.mlflow_runs()] == ["FINISHED"]
