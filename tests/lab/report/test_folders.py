"""Which folders a report reads and where it is written; and the runs that its tests are made of."""

import csv
import html
import json
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.lab.config.overrides import literal
from grpo_frontier.lab.report import plots
from grpo_frontier.lab.results.labels import RunLabel, name_from
from grpo_frontier.lab.results.sweep import SweepRecord
from grpo_frontier.lab.tracking import views as mlflow_views
from grpo_frontier.lab.tracking.store import open_store
from grpo_frontier.records import RunFolder
from grpo_frontier.spec import RunSpec
from tests.lab.harness import Lab, contents, printed_commands

CPU = {"device": "cpu", "cpu": "Test CPU", "cores": 2}
GPU = {"device": "cuda", "cpu": "Test CPU", "cores": 16, "gpu": "Test GPU", "gpu_gib": 80}
_DEFAULT = RunSpec()


def record(
    parent,
    changes=None,
    mib=2000.0,
    seconds=5.0,
    summary=None,
    steps=({}, {}),
    end=None,
    hardware=CPU,
    effective=None,
    held_out=(),
):
    """A run folder, written as a worker and the lab write it."""
    changes = changes or {}
    parent.mkdir(parents=True, exist_ok=True)
    folder = RunFolder(parent / f"run-{len(list(parent.iterdir())):04d}")
    folder.write_spec(_DEFAULT.with_values(changes))
    overrides = [f"{key}={literal(value)}" for key, value in changes.items()]
    RunLabel(name_from(overrides), overrides).write(folder)
    folder.emit("start")
    folder.emit("setup", hardware=hardware, versions={"torch": "2.13.0"}, effective=effective or {})
    shares = {"load": 0.5, "rollout": 0.7, "update": 1}
    peaks = {f"memory/{phase}_peak_mib": share * mib for phase, share in shares.items()}
    folder.emit("peaks", metrics=peaks | {"memory/peak_mib": mib, "memory/host_peak_mib": mib})
    for step, metrics in enumerate(() if end else steps, 1):
        folder.emit("step", step, {"time/step_s": seconds} | metrics)
    for step, reward in dict(held_out).items():
        folder.emit("eval", step, {"eval/reward": reward})
    folder.emit("summary", metrics=summary)
    folder.emit("end", **(end or {"status": "ok"}))
    folder.conclude()
    return folder


def page_text(folder):
    """What a reader of the page sees."""
    page = (folder / "report.html").read_text("utf-8")
    body = re.sub(r"<(style|script)>.*?</\1>|</?(code|b|a|wbr)\b[^>]*>", "", page, flags=re.S)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())


def csv_rows(folder, name="report.csv"):
    with (folder / name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def desk(tmp_path):
    """A working folder with no MLflow store: a report needs none."""
    return Lab(tmp_path, scripted=True)


@pytest.fixture
def no_plots(monkeypatch):
    """Drawing takes most of a report's time, and test_page.py covers it."""
    monkeypatch.setattr(plots, "draw", lambda analysis: [])


@pytest.fixture(scope="module")
def swept(make_lab):
    lab = make_lab()
    space = ("head=fused,full", "entropy=exact,topk", "train.steps=2", "budget.host_gib=3")
    done = lab.run("-m", *space, "hydra.sweeper.minimize=[memory/peak_mib,time/step_s]")
    return lab, done, lab.outputs / "sweeps" / lab.sweep().name


def copy_of(swept, desk):
    """It has no report, so that a test cannot mistake the old one for a new one."""
    copy = desk.outputs / "sweeps" / swept[2].name
    return shutil.copytree(swept[2], copy, ignore=shutil.ignore_patterns("report*"))


def test_a_sweep_ends_with_its_report_on_disk_and_in_mlflow(swept):
    lab, done, folder = swept
    assert f"Read the report:   {folder.relative_to(lab.path) / 'report.html'}" in done.out
    assert [row["status"] for row in csv_rows(folder)] == ["ok", "ok", "oom", "oom"]
    assert "exact Not known to be better than #0" in page_text(folder)
    (parent,) = [run for run in lab.mlflow_runs() if run.info.run_name == folder.name]
    attached = {file.path for file in lab.mlflow().list_artifacts(parent.info.run_id)}
    assert {"report.html", "report.csv", "report-frontier.png"} <= attached


def test_each_command_of_a_sweep_gives_the_settings_that_were_measured(swept):
    composer, rows = Composer.open(), csv_rows(swept[2])
    specs = [composer.spec(shlex.split(row["command"])[2:]) for row in rows]
    specs = [spec.with_values({"train.keep_checkpoint": False}) for spec in specs]  # as in a sweep
    assert specs == [RunFolder(swept[2] / row["folders"]).read_spec() for row in rows]
    assert len(specs) == 4


def test_a_report_that_cannot_be_written_costs_the_sweep_nothing(lab, monkeypatch):
    def block_the_page(analysis):
        (lab.outputs / "sweeps" / lab.sweep().name / "report.html").mkdir()
        return []

    monkeypatch.setattr(plots, "draw", block_the_page)
    done = lab.run("-m", "entropy=exact,topk", "train.steps=2")
    assert (done.code, done.err, lab.sweep().status) == (0, "", "ok")
    _, note, answer = done.out.partition("The report was not written")
    assert note
    assert "report.html" in answer.splitlines()[0]
    assert "entropy=topk" in answer.split("──")[-1]
    assert {run.info.status for run in lab.mlflow_runs()} == {"FINISHED"}


def test_the_report_of_a_fit_gives_the_same_command_as_the_fit(lab, no_plots):
    fit = ("-cn", "fit", "task=synthetic", "task.max_prompt_tokens=48", "budget.host_gib=2.2")
    done = lab.run(*fit, SCRIPTED_PREDICTED="0.8")  # so that its first trials do not fit
    rows = csv_rows(lab.outputs / "sweeps" / lab.sweep().name)
    (fastest,) = [row for row in rows if row["outcome"] == "Run this"]
    assert [shlex.split(fastest["command"])[2:]] == printed_commands(done.out)
    assert sum(row["outcome"].startswith("Did not fit") for row in rows) == 2


def test_mlflow_gets_a_view_of_each_sweep_and_keeps_the_users_own(swept):
    lab, _, folder = swept
    store, prefix = open_store(lab.outputs), "mlflow.sharedViewState."
    for key in ("mine", "grpo-frontier-a-deleted-sweep"):
        store.client.set_experiment_tag(store.experiment_id, prefix + key, "{}")
    _, pages = mlflow_views.save(store)
    tags = store.client.get_experiment(store.experiment_id).tags
    views = {key.removeprefix(prefix): view for key, view in tags.items() if prefix in key}
    assert views.keys() == {"mine", "grpo-frontier-runs", f"grpo-frontier-{folder.name}"}
    state = json.loads(json.loads(views[f"grpo-frontier-{folder.name}"])["state"])
    order = [state["orderByKey"]]
    runs = store.client.search_runs([store.experiment_id], state["searchFilter"], order_by=order)
    assert [int(run.data.tags["trial"]) for run in runs] == [t.number for t in lab.sweep().trials]
    assert pages.report is not None


@pytest.mark.usefixtures("no_plots")
class TestWhichRuns:
    def test_with_no_argument_it_is_the_sweep_that_ran_last(self, swept, desk):
        newer = copy_of(swept, desk)
        older = shutil.copytree(newer, newer.with_name("copied-later"))
        replace(SweepRecord.read(older), updated=1.0).write(older)
        record(desk.outputs / "runs")
        done = desk.call("report")
        assert done.out.splitlines()[-1].endswith(f"sweeps/{newer.name}/report.html")

    def test_with_no_argument_and_no_sweep_it_is_all_runs(self, desk):
        for head in ("fused", "full"):
            folder = record(desk.outputs / "runs", {"head.name": head})
        shutil.copytree(folder.path, desk.outputs / "mlartifacts" / "copy")
        assert desk.call("report").code == 0
        rows = csv_rows(desk.outputs / "reports" / "all")
        assert [(row["head"], row["folders"]) for row in rows] == [
            ("fused", "run-0000"),
            ("full", "run-0001"),
        ]

    def test_folders_named_twice_count_once_and_are_only_read(self, swept, desk):
        sweep = copy_of(swept, desk)
        run = next(sweep.glob("000-*"))
        before = contents(desk.outputs)
        assert desk.call("report", sweep, run, desk.outputs, "--to", "out").code == 0
        assert csv_rows(desk.path / "out") == csv_rows(swept[2])
        assert contents(desk.outputs) == before

    def test_an_attempt_that_the_sweep_has_replaced_is_left_out(self, swept, desk):
        sweep = copy_of(swept, desk)
        record(sweep, end={"status": "crashed", "message": "An old crash."})
        assert desk.call("report", sweep).code == 0
        assert "An old crash" not in page_text(sweep)

    def test_a_worker_started_by_hand_gets_a_command_from_its_settings(self, desk):
        folder = record(desk.path / "far", {"head.name": "sparse", "rollout.stop": ["a b", "]"]})
        (folder.path / "run.json").unlink()
        desk.call("report", folder.path)
        words = shlex.split(csv_rows(folder.path)[0]["command"])[2:]
        assert Composer.open().spec(words).hash() == folder.read_spec().hash()

    def test_a_run_that_was_killed_is_listed_as_cut_short(self, desk):
        folder = record(desk.path / "far")
        folder.result_file.unlink()
        folder.events_file.write_bytes(folder.events_file.read_bytes()[:-20])
        assert desk.call("report", folder.path, "--share-text").code == 0
        assert "It was interrupted. The run was cut short" in page_text(folder.path)


@pytest.mark.usefixtures("no_plots")
class TestDamage:
    @pytest.mark.parametrize(
        "damage",
        [
            '{"status": "ok", "sp',
            "[]",
            {"format": 2},
            {"status": ["ok"]},
            {"spec": {"head": {"name": "unheard-of"}}},
            {"summary": {"memory/peak_mib": "many"}},
            {"summary": {"time/step_s": 0}},
            {"summary": None},
            {"hardware": 7},
        ],
    )
    def test_a_damaged_run_is_named_and_the_rest_are_reported(self, desk, damage):
        record(desk.path / "runs")
        file = record(desk.path / "runs", {"head.name": "full"}).result_file
        whole = json.loads(file.read_text())
        file.write_text(damage if isinstance(damage, str) else json.dumps(whole | damage))
        done = desk.call("report", "runs", "--to", "out")
        assert (done.code, done.err) == (0, "")
        assert "Left out: runs/run-0001" in done.out
        assert "Could not be read run-0001" in page_text(desk.path / "out")
        assert [row["folders"] for row in csv_rows(desk.path / "out")] == ["run-0000"]

    def test_a_sweep_with_a_damaged_record_is_reported_from_its_runs(self, swept, desk):
        sweep = copy_of(swept, desk)
        (sweep / "sweep.json").write_text("{")
        done = desk.call("report")
        assert "sweep.json is not valid JSON" in done.out
        lost = {"outcome": "", "frontier": ""}  # with the objectives
        assert [row | lost for row in csv_rows(sweep)] == [row | lost for row in csv_rows(swept[2])]

    def test_a_run_missing_from_its_sweep_is_named_and_read_from_the_record(self, swept, desk):
        sweep = copy_of(swept, desk)
        shutil.rmtree(next(sweep.glob("000-*")))
        assert desk.call("report").code == 0
        assert "run folders are not here: head=fused entropy=exact." in page_text(sweep)
        assert csv_rows(sweep) == csv_rows(swept[2])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "no run or sweep in outputs"),
        (["nowhere"], "nowhere is not a folder"),
        (["empty"], "no run folder under empty"),
        (["broken"], "No run could be read. broken/run-0000/result.json is not valid JSON"),
        (["good", "--to", "file"], "--to file must be a folder"),
        (["good", "--time-noise", "10"], "--time-noise 10 must be a share"),
        (["good", "--memory-noise", "nan"], "--memory-noise nan must be a share"),
    ],
)
def test_bad_input_gets_one_line_that_names_the_cause(desk, words, cause):
    (desk.path / "empty").mkdir()
    (desk.path / "file").touch()
    record(desk.path / "good")
    record(desk.path / "broken").result_file.write_text("")
    done = desk.call("report", *words)
    assert (done.code, done.err.count("\n")) == (2, 1)
    assert cause in done.err


def test_starting_a_sweep_imports_nothing_that_draws():
    code = (
        "import sys, grpo_frontier.cli, grpo_frontier.lab.runs.launch;"
        "import grpo_frontier.lab.sweep.driver;"
        "print([name for name in ('matplotlib', 'jinja2') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
