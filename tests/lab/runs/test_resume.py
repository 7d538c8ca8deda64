import os
import signal
import sys

import pytest

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.lab.report import sources
from grpo_frontier.lab.runs.resume import Resumption
from grpo_frontier.records import RunResult
from tests.lab.harness import contents, faults, wait_for
from tests.processes import is_gone


@pytest.fixture(scope="module")
def stopped(make_lab):
    lab = make_lab()
    lab.run("head=sparse", "train.steps=2", "train.checkpoint_every=1")
    return lab, lab.folders()[0]


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("train.lr=0.1", "train.lr (it was 1e-05)"),
        ("head=fused", "head.name (it was sparse)"),
        ("preset=lean", "offload.moments_to_disk"),
        ("seed=1", "seed (it was 0)"),
        ("train.steps=0", "train.steps=0"),
    ],
)
def test_a_change_of_settings_is_refused_by_name(stopped, override, named):
    lab, folder = stopped
    before = contents(folder.path)
    done = lab.run(f"resume={folder.path}", override)
    assert done.code == 2
    assert named in done.err
    assert contents(folder.path) == before


def test_a_refusal_by_the_worker_leaves_the_folder_and_mlflow_as_they_were(stopped):
    lab, folder = stopped
    before = contents(folder.path)
    done = lab.run(f"resume={folder.path}", "head=sparse", "train.steps=9", **faults("refuse"))
    assert (done.code, done.err) == (2, "Error: The checkpoint is damaged.\n")
    assert contents(folder.path) == before
    assert [run.info.status for run in lab.mlflow_runs()] == ["FINISHED"]


def test_a_resume_from_another_folder_continues_the_same_mlflow_run(lab, make_lab):
    lab.run("train.steps=1", "train.checkpoint_every=1")
    elsewhere = make_lab(store=False)
    assert elsewhere.run(f"resume={lab.folders()[0].path}", "train.steps=2").code == 0
    assert [run.data.metrics["steps"] for run in lab.mlflow_runs()] == [2]
    assert not elsewhere.outputs.exists()


def test_a_run_without_checkpoints_says_how_to_get_them(bare_lab):
    bare_lab.run("train.steps=1")
    assert "train.checkpoint_every" in bare_lab.run(f"resume={bare_lab.folders()[0].path}").err


def test_a_run_that_is_still_going_is_refused(lab):
    lab.spawn("train.checkpoint_every=1", SCRIPTED_HANG_AT="1")
    wait_for(lab.steps_recorded, "a step")
    assert "still going" in lab.run(f"resume={lab.folders()[0].path}").err


def test_a_resume_that_has_not_yet_started_its_worker_keeps_another_out(stopped):
    lab, folder = stopped
    before = contents(folder.path)
    with Resumption.check(folder.path, Composer.open(), []).claim:
        done = lab.run(f"resume={folder.path}")
    assert (done.code, "still going" in done.err, contents(folder.path)) == (2, True, before)


def test_a_finished_run_that_is_resumed_and_killed_is_interrupted_for_every_reader(lab):
    lab.run("train.steps=1", "train.checkpoint_every=1")
    (folder,) = lab.folders()
    baseline = lab.path / "baseline.json"
    baseline.write_bytes(folder.result_file.read_bytes())
    resume = (f"resume={folder.path}", "train.steps=3")
    command = lab.spawn(*resume, SCRIPTED_HANG_AT="2", SCRIPTED_HANG_STEP="2")
    wait_for(lambda: lab.steps_recorded() == 2, "the next step")
    assert "still going" in lab.call("gate", baseline, folder.path).err
    worker = lab.starts()[1]["pid"]
    for number in (signal.SIGSTOP, signal.SIGKILL):  # so that neither records the other's death
        for pid in (worker, command.pid):
            os.kill(pid, number)
    command.wait()
    wait_for(lambda: is_gone(worker), "the worker to end")

    assert RunResult.read(folder.path).status == "interrupted"
    assert [run.result.status for run in sources.read([folder.path]).runs] == ["interrupted"]
    done = lab.call("gate", baseline, folder.result_file)
    assert (done.code, "ended as interrupted" in done.out) == (1, True)
    assert lab.call("gate", folder.path, baseline).code == 2
    assert lab.call("sync").code == 0
    assert [run.info.status for run in lab.mlflow_runs()] == ["KILLED"]


def test_an_edited_reward_is_named_and_the_run_goes_on(bare_lab):
    (bare_lab.path / "mine.py").write_text("before")
    bare_lab.run("train.steps=1", "train.checkpoint_every=1", "task.rewards=[mine.py:score]")
    (bare_lab.path / "mine.py").write_text("after")
    done = bare_lab.run(f"resume={bare_lab.folders()[0].path}", "train.steps=2")
    assert done.code == 0
    assert "mine.py has changed" in done.out


def test_a_stored_run_over_a_limit_is_read_and_resumed_but_not_started_afresh(bare_lab):
    bare_lab.run("train.steps=1", "train.checkpoint_every=1")
    (folder,) = bare_lab.folders()
    for file in (folder.spec_file, folder.result_file):
        old, new = '"max_prompt_tokens": 256', f'"max_prompt_tokens": {sys.maxsize}'
        file.write_text(file.read_text().replace(old, new))
    assert bare_lab.run(f"resume={folder.path}", "train.steps=2").code == 0
    assert folder.outcome().spec["task"]["max_prompt_tokens"] == sys.maxsize
    with pytest.raises(BadInput, match="the limit is"):
        folder.read_spec().with_values({"resume": None})
