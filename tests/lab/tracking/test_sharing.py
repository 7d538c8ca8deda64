"""Users' text leaves the output folder only when asked, and their secrets never do."""

import json
import shutil
from dataclasses import replace

import pytest

from grpo_frontier.lab.report import plots
from grpo_frontier.lab.results.sweep import SweepRecord
from grpo_frontier.lab.tracking.store import sqlite_url
from grpo_frontier.records import append_lines
from tests.lab.harness import TINY, contents
from tests.lab.report.studies import sweep
from tests.lab.report.test_folders import page_text, record
from tests.lab.tracking.test_samples import sample
from tests.lab.tracking.test_tracking import artifacts

ASKED = {"GRPO_FRONTIER_SHARE_TEXT": "1"}
REWARD = """
def quoting(completions, answer, patient, trainer_state, log_extra, **_):
    print("scoring", patient[0])
    log_extra("who", patient)
    if trainer_state.global_step and trainer_state.max_steps == 3:
        raise ValueError(f"cannot score {patient[0]}")
    return [float(len(text) % 2) for text in completions]
"""


def holding(marker, *places):
    """The names of the files that hold it, databases included."""
    files = {file: data for place in places for file, data in contents(place).items()}
    return {file.name for file, data in files.items() if marker.encode() in data}


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr(plots, "draw", lambda analysis: [])


@pytest.fixture
def other_store(lab, empty_store):
    """A database that is not the output folder's, with its artifacts beside it."""
    (folder := lab.path / "team").mkdir()
    uri = sqlite_url(shutil.copy(empty_store, folder / "team.db"))
    lab.mlflow(uri).create_experiment("grpo-frontier", (folder / "files").as_uri())
    lab.variables["MLFLOW_TRACKING_URI"] = uri
    return folder


def failed_sweep(lab):
    folder = lab.outputs / "sweeps" / "s"
    sweep(folder, [({}, [{"end": {"status": "oom", "phase": "update", "message": "Row: QUOTED"}}])])
    (run,) = lab.folders()
    run.emit("notice", message="A tool said NOTICED")
    run.conclude()
    run.log_file.write_text("PRINTED")
    append_lines(run.samples_file, [sample(prompt="ASKED", completion="ANSWERED", who="LOGGED")])
    (folder / "notes.txt").write_text("NOTED")
    return folder


def failed_run(lab):
    runs = lab.mlflow_runs(lab.variables.get("MLFLOW_TRACKING_URI"))
    (run,) = [run for run in runs if run.info.status == "FAILED"]
    return run


@pytest.mark.extended
def test_a_real_sweep_that_fails_on_a_row_sends_none_of_it_until_asked(
    forked_lab, tracking_server, tmp_path
):
    lab, server = forked_lab, {"MLFLOW_TRACKING_URI": tracking_server.uri}
    rows = [{"prompt": f"Zanzibar {n}", "answer": n, "patient": "Quillfeather"} for n in range(9)]
    (lab.path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (lab.path / "mine.py").write_text(REWARD)
    data = ("task=file", "task.path=rows.jsonl", "task.rewards=[mine.py:quoting]")
    tiny = [word for word in TINY if not word.startswith("train.steps")]
    lab.run("-m", *data, *tiny, "rollout.max_new_tokens=4", "train.steps=2,3", **server)

    assert [run.info.status for run in lab.mlflow_runs(tracking_server.uri)][1:] == [
        "FINISHED",
        "FAILED",
    ]
    assert holding("Quillfeather", tmp_path) == holding("Zanzibar", tmp_path) == set()
    sent = {file.name for file in contents(tmp_path / "mlartifacts")}
    assert {"spec.json", "result.json", "sweep.json", "report.html", "report.csv"} <= sent

    assert lab.call("sync", **server, **ASKED).code == 0
    tables = {"samples.jsonl", "samples.html", "samples_table.json"}
    assert holding("Zanzibar", tmp_path) >= tables
    told = {"server.db", "worker.log", "result.json", "sweep.json"}
    assert holding("Quillfeather", tmp_path) == tables | told


@pytest.mark.parametrize("variables", [{}, {"GRPO_FRONTIER_SHARE_TEXT": "0"}])
def test_sync_sends_another_store_no_text_and_no_report_that_has_some(
    lab, other_store, no_plots, variables
):
    folder = failed_sweep(lab)
    assert lab.call("report", folder, "--share-text").code == 0
    done = lab.call("sync", **variables)
    assert (done.code, "GRPO_FRONTIER_SHARE_TEXT=1 sends them" in done.out) == (0, True)
    for marker in ("QUOTED", "NOTICED", "PRINTED", "ASKED", "ANSWERED", "LOGGED", "NOTED"):
        assert holding(marker, folder)
        assert holding(marker, other_store) == set()
    tags = failed_run(lab).data.tags
    assert (tags["status"], tags["failed_phase"]) == ("oom", "update")
    assert "0 added or updated" in lab.call("sync").out


def test_asking_later_adds_the_text_once(lab, other_store):
    failed_sweep(lab)
    lab.call("sync")
    assert "1 added or updated" in lab.call("sync", **ASKED).out
    run = failed_run(lab)
    tags = run.data.tags
    assert (tags["message"], tags["notices"]) == ("Row: QUOTED", "A tool said NOTICED")
    assert ("text" in tags, {"worker.log", "samples.html"} <= artifacts(run)) == (False, True)
    for variables in (ASKED, {}):
        assert "0 added or updated" in lab.call("sync", **variables).out


def test_a_run_that_is_asked_sends_its_log_as_it_ends(lab, other_store):
    assert lab.run("train.steps=1").code == 0
    assert holding("started with", other_store) == set()
    assert lab.run("train.steps=1", **ASKED).code == 0
    assert holding("started with", other_store) == {"worker.log"}


def test_the_output_folders_store_has_the_text_under_any_name_of_its_file(lab):
    failed_sweep(lab)
    assert lab.call("sync", MLFLOW_TRACKING_URI="sqlite:///outputs/mlflow.db").code == 0
    assert "samples.html" in holding("ANSWERED", lab.outputs / "mlartifacts")
    assert failed_run(lab).data.tags["message"] == "Row: QUOTED"


def test_an_experiment_that_keeps_its_files_elsewhere_gets_no_text(lab):
    failed_sweep(lab)
    lab.mlflow().create_experiment("grpo-frontier", (lab.path / "bucket").as_uri())
    assert lab.call("sync").code == 0
    assert holding("oom", lab.path / "bucket") == {"result.json", "sweep.json"}
    assert holding("ANSWERED", lab.path / "bucket") == set()


def test_a_switch_that_is_neither_on_nor_off_is_refused(lab):
    failed_sweep(lab)
    done = lab.call("sync", GRPO_FRONTIER_SHARE_TEXT="no")
    assert (done.code, "GRPO_FRONTIER_SHARE_TEXT is 'no'" in done.err) == (2, True)


def test_a_report_quotes_messages_and_notices_only_with_its_flag(lab, no_plots):
    folder = failed_sweep(lab)
    done = lab.call("report", folder, "--to", "plain", **ASKED)
    assert holding("QUOTED", lab.path / "plain") == holding("NOTICED", lab.path / "plain") == set()
    shown = page_text(lab.path / "plain")
    assert "It ran out of memory in the update phase." in shown
    assert ("--share-text" in shown, "--share-text" in done.out) == (True, True)

    lab.call("report", folder, "--to", "whole", "--share-text")
    shown = page_text(lab.path / "whole")
    assert ("Row: QUOTED" in shown, "A tool said NOTICED" in shown) == (True, True)


def test_a_secret_in_the_stored_settings_is_masked_in_all_that_is_sent_or_shown(
    lab, other_store, no_plots
):
    secret = "correct-horse-battery"
    # The second puts it across the place where a long parameter is cut.
    prompts = [f"key {secret}", "x" * 485 + secret]
    runs = [({}, [{"changes": {"task.system_prompt": prompt}}]) for prompt in prompts]
    folder = sweep(lab.outputs / "sweeps" / "s", runs)
    space = {"task.system_prompt": prompts[0]}
    replace(SweepRecord.read(folder), space=space, overrides=prompts).write(folder)
    record(lab.outputs / "runs", {"task.system_prompt": prompts[0]})
    assert {"spec.json", "result.json", "run.json", "sweep.json"} <= holding(secret, lab.outputs)

    lab.variables["JUDGE_API_KEY"] = secret
    assert lab.call("report", "outputs", "--to", "page", "--share-text").code == 0
    assert lab.call("sync", **ASKED).code == 0
    assert holding(secret[:13], other_store, lab.path / "page") == set()
    assert {"team.db", "spec.json", "result.json"} <= holding("key ***", other_store)
