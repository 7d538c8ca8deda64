"""Stopping, continuing and exporting from the command line."""

import itertools
import json
import os
import signal
from types import SimpleNamespace

import pytest

from grpo_frontier.records import RunFolder, stops
from grpo_frontier.records.stops import GRACE_VARIABLE, SignalLog
from grpo_frontier.spec import RunSpec
from tests.lab.harness import ROOT, TINY, finished, wait_for

OWN_REWARD = (
    "task.rewards=[" + str(ROOT / "tests/worker/process_rewards.py") + ":sums_tokens]",
    "train.lr=1e-3",
)


@pytest.mark.parametrize(
    ("numbers", "seconds_apart", "insists"),
    [
        ([signal.SIGUSR1, signal.SIGTERM], 1, False),
        ([signal.SIGHUP, signal.SIGTERM], 1, False),
        ([signal.SIGTERM, signal.SIGINT], 1, True),
        ([signal.SIGINT, signal.SIGINT], 1, True),
        ([signal.SIGINT, signal.SIGTERM], 1, False),  # one Ctrl-C, which the command passes on
        ([signal.SIGTERM, signal.SIGINT], 0.01, False),  # the same, but that came first
    ],
)
def test_only_a_later_ctrl_c_cuts_the_grace_period_short(
    numbers, seconds_apart, insists, monkeypatch
):
    log, clock = SignalLog(), itertools.count(0, seconds_apart)
    monkeypatch.setattr(stops, "time", SimpleNamespace(monotonic=clock.__next__))
    for number in numbers:
        log.note(number)
    first = "Ctrl-C" if numbers[0] == signal.SIGINT else numbers[0].name
    assert (log.insists, first in log.reason) == (insists, True)


def test_a_bad_grace_period_is_refused_before_there_is_a_folder(bare_lab):
    done = bare_lab.run(**{GRACE_VARIABLE: "soon"})
    assert (done.code, bare_lab.folders()) == (2, [])
    assert f"{GRACE_VARIABLE}=soon must be a number of seconds" in done.err


def test_a_run_that_made_no_step_resumes_from_the_start(bare_lab):
    folder = RunFolder(bare_lab.outputs / "runs" / "early")
    folder.write_spec(RunSpec())
    folder.emit("start")
    folder.record_end("interrupted", "Stopped by Ctrl-C.")
    assert bare_lab.run(f"resume={folder.path}", "train.steps=2").code == 0
    assert (folder.outcome().status, list(folder.curves())) == ("ok", [1, 2])


def test_a_run_that_is_killed_while_it_saves_keeps_the_cause_of_its_stop(tmp_path):
    folder = RunFolder(tmp_path)
    folder.write_spec(RunSpec())
    folder.emit("start")
    with folder.claim():
        folder.record_stop("timeout", "Over the budget.")
        folder.record_stop("interrupted", "Stopped by SIGTERM.")
        assert folder.outcome().status == "running"
    assert (folder.outcome().status, folder.outcome().message) == ("timeout", "Over the budget.")
    folder.emit("start")
    assert folder.outcome().status == "interrupted"


def test_export_says_what_is_wrong_with_its_folders(bare_lab):
    bare_lab.run("train.steps=1")
    (run,), copy = bare_lab.folders(), bare_lab.path / "copy"
    copy.mkdir()
    (copy / "state.json").touch()
    for words, cause in [
        (["absent"], "not a run folder"),
        ([run.path], "has no checkpoint"),
        ([copy], "RUN --checkpoint DIR"),
        ([run.path, "--checkpoint", "outputs"], "Cannot read outputs/state.json"),
        ([run.path, "--checkpoint", copy], "state.json is not valid JSON"),
        ([run.path, "--checkpoint", copy, "--to", "outputs"], "exists already"),
    ]:
        done = bare_lab.call("export", *words)
        assert (done.code, cause in done.err) == (2, True), done.err


def test_export_refuses_a_chat_template_that_is_no_longer_the_trained_one(bare_lab):
    (template := bare_lab.path / "mine.jinja").write_text("Q: {{ messages[-1].content }}")
    bare_lab.run("train.steps=1", f"task.chat_template={template}")
    (run,) = bare_lab.folders()
    run.model_dir.mkdir(exist_ok=True)
    template.write_text("Other: {{ messages[-1].content }}")
    done = bare_lab.call("export", run.path, "--merge")
    assert (done.code, "mine.jinja has changed" in done.err) == (2, True), done.err


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_each_signal_leaves_a_checkpoint_that_the_printed_commands_continue_and_export(
    real_lab, processes
):
    common = (*TINY, *OWN_REWARD, "train.steps=100000", f"train.processes={processes}")
    words, before = (*common, "eval.every=1"), 0
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        child = real_lab.spawn(*words)
        wait_for(lambda: real_lab.steps_recorded() > before, "a step")  # noqa: B023
        os.killpg(child.pid, number)
        done, (folder,) = finished(child), real_lab.folders()
        before = folder.outcome().steps
        assert (done.code, done.err, folder.last_checkpoint()) == (130, "", before)
        assert folder.outcome().message.endswith(("Ctrl-C.", f"{number.name}."))
        assert "failed" not in done.out
        (offer,) = [line for line in done.out.splitlines() if line.startswith("Continue it:")]
        words = offer.split()[-1:]

    assert "export" in real_lab.call("eval", folder.path).err
    assert real_lab.call("export", folder.checkpoint_dir(before)).code == 0
    assert real_lab.run(*words, f"train.steps={before + 1}").code == 0
    scored = real_lab.call("eval", folder.exported_model_dir(before), "train.processes=1", "--json")
    recorded = folder.evaluations()[before]["eval/reward"]
    assert json.loads(scored.out)["summary"]["eval/reward"] == recorded

    assert real_lab.run(*common, f"train.steps={before + 1}", "output_dir=whole").code == 0
    (whole,) = real_lab.path.glob("whole/runs/*/model/model.safetensors")
    assert whole.read_bytes() == (folder.model_dir / "model.safetensors").read_bytes()
