"""TensorBoard and W&B, each read back with its own reader. W&B is always offline."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.tracking.mirror import Busy
from grpo_frontier.lab.tracking.store import open_store
from grpo_frontier.lab.tracking.trackers import open_mirror, require
from grpo_frontier.records import append_lines
from grpo_frontier.spec import flatten
from tests.lab.harness import contents, faults, finished, wait_for
from tests.lab.tracking.test_samples import sample
from tests.lab.tracking.test_sharing import ASKED, holding
from tests.lab.tracking.test_tracking import bare_folder
from tests.processes import is_gone

BOTH = "report_to=[tensorboard,wandb]"


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "DOCKER": ""}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)


def in_tensorboard(outputs):
    (file,) = outputs.glob("tensorboard/*/events.out.tfevents.*")
    assert file.name.removeprefix("events.out.tfevents.").isdecimal()  # and so names no host
    reader = EventAccumulator(str(file.parent), purge_orphaned_data=False).Reload()
    curves = {t: [(p.step, p.value) for p in reader.Scalars(t)] for t in reader.Tags()["scalars"]}
    summary = {t[8:]: curves.pop(t)[0][1] for t in list(curves) if t.startswith("summary/")}
    (text,) = reader.Tensors("result")
    (start,) = reader.PluginTagToContent("hparams").values()
    settings = parse_session_start_info_plugin_data(start).hparams
    steps = settings["train.steps"].number_value
    assert "resume" not in settings
    status = json.loads(text.tensor_proto.string_val[0])["status"]
    return SimpleNamespace(curves=curves, summary=summary, steps=steps, status=status, rel=1e-7)


def in_wandb(outputs):
    (file,) = outputs.glob("wandb/offline-run-*/*.wandb")
    command = [sys.executable, "-P", "-m", "wandb", "leet", "inspect", "--json", file]
    printed = subprocess.run(command, cwd=outputs, capture_output=True, check=True).stdout
    records, curves = defaultdict(list), defaultdict(list)
    for record in map(json.loads, printed.splitlines()):
        records[record["type"]].append(record[record["type"]])
    for row in (record["item"] for record in records["history"]):
        for name in (name for name in row if not name.startswith("_")):
            curves[name].append((row["_step"], row[name]))
    # W&B's summary starts from each curve's last value, and a metric's definition can hide it.
    summary = {name: points[-1][1] for name, points in curves.items()}
    for record in records["summary"]:
        summary |= record["update"]
    for metric in records["metric"]:
        assert metric["summary"] == {"none": True}
        del summary[metric["name"]]
    told = {key: summary.pop(key) for key in ("status", "failed_phase", "message", "notices")}
    (run,), (end,) = records["run"], records["exit"]
    assert end["exit_code"] == (told["status"] != "ok")
    settings = flatten(run["config"]["update"])
    assert "resume" not in settings
    summary = {name: value for name, value in summary.items() if not name.startswith("_")}
    found = {"curves": curves, "summary": summary, "steps": settings["train.steps"]}
    return SimpleNamespace(**found, status=told["status"], rel=0, run=run, kinds=set(records))


def wandbs_processes(pid):
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            if process.cmdline()[-1:] == ["grpo_frontier.lab.tracking.wandb_mirror"]:
                found += [process, *process.children(recursive=True)]
    return found


def assert_is_the_record(copy, folder):
    result, curves = folder.outcome(), defaultdict(list)
    for step, metrics in [*folder.curves().items(), *folder.evaluations().items()]:
        for name, value in metrics.items():
            curves[name].append((step, pytest.approx(value, rel=copy.rel, abs=0)))
    assert copy.curves == curves
    assert copy.summary == pytest.approx(result.summary, rel=copy.rel, abs=0)
    assert (copy.status, copy.steps) == (result.status, result.spec["train"]["steps"])


@pytest.mark.parametrize(("name", "read"), [("tensorboard", in_tensorboard), ("wandb", in_wandb)])
def test_a_resume_that_goes_back_leaves_each_step_once_and_in_one_copy(tmp_path, name, read):
    steps = [{"reward/pass@1": n / 7, "time/step_s": n} for n in (9, 1, 2)]
    folder = bare_folder(tmp_path / "run", steps, end=None)
    for step in (1, 3):
        folder.emit("eval", step, {"eval/reward": 0.9})
    with closing(open_mirror(name, tmp_path)) as mirror:

        def follow():
            with suppress(Busy):  # W&B waits for the run's end
                mirror.update(folder.path, live=True)

        follow()
        with closing(open_mirror(name, tmp_path)) as of_another_command, pytest.raises(Busy):
            of_another_command.update(folder.path, live=True)
        folder.emit("start")
        folder.emit("resume", 1)
        follow()
        folder.emit("eval", 1, {"eval/reward": 0.1})
        for step, seconds in enumerate((3, 4, 5, 8), 2):
            folder.emit("step", step, {"reward/pass@1": 1 / step, "time/step_s": seconds})
            follow()
            folder.emit("eval", step, {"eval/reward": 0.1 * step})
        folder.emit("end", status="diverged")
        assert [mirror.update(folder.path, live=False) for _ in range(2)] == [True, False]
    assert folder.outcome().summary["time/step_s"] == 5  # the median, and not the last step's
    assert_is_the_record(read(tmp_path), folder)


@pytest.mark.extended
def test_a_run_that_failed_and_was_resumed_is_whole_in_both_and_sync_rebuilds_them(lab):
    assert lab.run("train.steps=3", BOTH, **faults("raise")).code == 1
    (folder,) = lab.folders()
    assert in_tensorboard(lab.outputs).status == "crashed"
    done = lab.run(f"resume={folder.path}")
    assert "tensorboard --logdir" in done.out
    assert ("wandb sync" in done.out, done.code, len(folder.curves())) == (True, 0, 3)
    for read in (in_tensorboard, in_wandb):
        assert_is_the_record(read(lab.outputs), folder)

    bare_folder(lab.outputs / "only-for-mlflow", [{"reward/mean": 1.0}])
    record = contents(folder.path)
    assert lab.call("sync").out.count("0 added or updated, 1 already there") == 2
    for name in ("tensorboard", "wandb"):
        shutil.rmtree(lab.outputs / name)
    assert (lab.call("sync").code, contents(folder.path)) == (0, record)
    for read in (in_tensorboard, in_wandb):
        assert_is_the_record(read(lab.outputs), folder)


def test_text_is_held_only_while_asked_for_and_a_rewrite_keeps_the_users_files_and_project(lab):
    secret, places = "correct-horse-battery", [lab.outputs / "tensorboard", lab.outputs / "wandb"]
    settings = {"report_to": ["tensorboard", "wandb"], "task.system_prompt": f"key {secret}"}
    folder = bare_folder(lab.outputs / "run", [{"reward/mean": 0.5}], end=None, **settings)
    folder.emit("notice", message="NOTICED")
    folder.emit("end", status="crashed", message="QUOTED")
    append_lines(folder.samples_file, [sample(prompt="ASKED", completion="<b>ANSWERED</b>")])
    (lab.path / "config-defaults.yaml").write_text("extra: {value: AROUND}")
    lab.variables |= {"JUDGE_API_KEY": secret, "SLURM_JOB_NAME": "AROUND"}
    texts = ("NOTICED", "QUOTED", "ASKED", "ANSWERED")

    lab.variables["WANDB_RUN_ID"] = "AROUND"
    with ThreadPoolExecutor(1) as pool:
        syncing = pool.submit(lab.call, "sync", **ASKED, WANDB_PROJECT="mine", WANDB_ENTITY="us")
        while not wait([syncing], timeout=0.05).done:
            for process in wandbs_processes(os.getpid()):
                with suppress(psutil.Error):
                    assert process.net_connections("inet") == []
    done = syncing.result()
    assert (done.code, "without WANDB_RUN_ID." in done.out) == (0, True)
    assert done.out.count("Some runs there hold samples and messages") == 2
    assert all(holding(text, place) for text in (*texts, "key ***") for place in places)
    assert holding(secret, *places) == holding("AROUND", *places) == set()

    ours = [one for place in places for one in place.glob("[!.]*")]
    for one in ours:
        (one / "notes.txt").write_text("mine")
        shutil.copytree(one, one.with_name(f"before-{one.name}"))
    backups = [one.with_name(f"before-{one.name}") for one in ours]
    kept = list(map(contents, backups))
    (uploaded := next(ours[1].glob("*.wandb")).with_suffix(".wandb.synced")).touch()
    done = lab.call("sync")
    assert (done.code, "Some runs there" in done.out, uploaded.exists()) == (0, False, False)
    assert list(map(contents, backups)) == kept
    assert [(one / "notes.txt").read_text() for one in ours] == ["mine"] * 2
    for backup in backups:
        shutil.rmtree(backup)

    assert [holding(text, *places) for text in (*texts, "AROUND", secret)] == [set()] * 6
    copy = in_wandb(lab.outputs)
    assert copy.kinds == {"header", "run", "telemetry", "metric", "history", "summary", "exit"}
    assert (copy.run["project"], copy.run["entity"]) == ("mine", "us")
    assert {"host", "git"} & copy.run.keys() == set()
    assert list(lab.outputs.glob("wandb/*/files/*")) == []
    (log,) = lab.outputs.glob("wandb/*/logs/debug-core.log")
    assert '"disable-analytics":true' in log.read_text()


def test_trackers_that_cannot_be_written_are_named_and_the_run_ends_well(lab):
    for name in ("tensorboard", "wandb"):
        (lab.outputs / name).write_text("a file in the folder's place")
    done = lab.run("train.steps=2", BOTH)
    assert (done.code, done.err, lab.mlflow_runs()[0].info.status) == (0, "", "FINISHED")
    for title in ("TensorBoard", "W&B"):
        assert done.out.count(f"Cannot write to {title}") == 1
        assert f"{title} is missing part of this" in done.out
    done = lab.call("sync")
    assert (done.code, done.err.count("Cannot write to")) == (1, 2)


@pytest.mark.extended
def test_a_tracker_that_hangs_holds_up_neither_the_run_nor_the_others_and_leaves_no_process(lab):
    child = lab.spawn("train.steps=3", BOTH)
    family = wait_for(lambda: wandbs_processes(child.pid), "W&B to start")
    family[0].suspend()
    wait_for(lambda: list(lab.outputs.glob("mlartifacts/*/*/result.json")), "MLflow to have it")
    ledgers = partial(lab.outputs.glob, "tensorboard/.*/[!.]*.json")
    wait_for(lambda: any(json.loads(f.read_text())["size"] for f in ledgers()), "TensorBoard")
    child.send_signal(signal.SIGINT)  # in place of waiting for a minute
    done = finished(child)

    assert (done.code, "W&B is missing part of this" in done.out) == (0, True)
    assert_is_the_record(in_tensorboard(lab.outputs), lab.folders()[0])
    wait_for(lambda: all(is_gone(process.pid) for process in family), "W&B's processes to end")


def test_a_missing_package_is_refused_by_name_even_beside_a_folder_of_that_name(
    tmp_path, monkeypatch
):
    require(["tensorboard", "wandb"])
    (tmp_path / "wandb").mkdir()
    monkeypatch.delitem(sys.modules, "wandb", raising=False)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    with pytest.raises(BadInput, match=r"wandb, which is not installed.*grpo-frontier\[wandb\]"):
        require(["wandb"])


@pytest.mark.parametrize("words", [(), ("-m", "seed=0,1")])
def test_nothing_starts_without_the_trackers_package(bare_lab, monkeypatch, words):
    monkeypatch.setitem(sys.modules, "wandb", None)
    done = bare_lab.run(*words, "report_to=[wandb]")
    assert (done.code, "wandb, which is not installed" in done.err) == (2, True)
    assert list(bare_lab.path.iterdir()) == []


def test_a_finished_sweep_that_is_repeated_with_a_tracker_gives_it_its_runs_or_says_how(make_lab):
    lab, sweep = make_lab(reports=False), ("-m", "train.steps=2", "seed=1")
    lab.run(*sweep)
    assert (lab.run(*sweep, "report_to=[tensorboard]").code, len(lab.starts())) == (0, 1)
    assert_is_the_record(in_tensorboard(lab.outputs), lab.folders()[0])

    shutil.rmtree(place := lab.outputs / "tensorboard")
    place.write_text("a file in the folder's place")
    advice = lab.run(*sweep, "report_to=[tensorboard]").out.partition("to copy it over: ")[2]
    place.unlink()
    bare_folder(lab.outputs / "not-of-the-sweep", [])
    assert lab.call(*shlex.split(advice.splitlines()[0])[1:]).code == 0
    assert_is_the_record(in_tensorboard(lab.outputs), lab.folders()[0])


def test_sync_goes_on_after_a_deleted_experiment_and_tells_a_busy_copy_from_a_whole_one(lab):
    lab.mlflow().delete_experiment(open_store(lab.outputs).experiment_id)
    folder = bare_folder(lab.outputs / "run", [{"reward/mean": 0.5}], report_to=["tensorboard"])
    with closing(open_mirror("tensorboard", lab.outputs)) as of_another_command:
        of_another_command.update(folder.path, live=True)
        assert "0 already there, 1 left to a command that is still going" in lab.call("sync").out
    done = lab.call("sync")
    assert (done.code, "TensorBoard: 1 added or updated" in done.out) == (2, True)
