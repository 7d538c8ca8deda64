import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.lab.report import sources
from grpo_frontier.lab.results.labels import name_from
from grpo_frontier.lab.results.work import work_of
from grpo_frontier.lab.runs.resume import Resumption, changes_of
from grpo_frontier.records import RunFolder, RunResult
from tests.lab.harness import contents, faults, printed_commands, wait_for
from tests.processes import is_gone
from tests.runs import curve, stored
from tests.worker.test_failures import REWARD, WORDS


@pytest.fixture(scope="module")
def stopped(make_lab):
    lab = make_lab()
    lab.run("head=sparse", "train.steps=2", "train.checkpoint_every=1")
    return lab, lab.folders()[0]


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("train.group_size=4", "train.group_size (it was 8)"),
        ("head=fused", "keeps its head"),
        ("head.k=8", "head.k (it was 256)"),
        ("preset=minimal", "optimizer.name (it was adamw)"),
        ("lora=r16", "lora.rank (it was 0)"),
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


@pytest.mark.parametrize("change", ["train.micro_batch_tokens=64", "train.share_prefixes=false"])
def test_a_resume_keeps_its_micro_batches_only_where_each_is_a_step(change):
    composer, first = Composer.open(), ["optimizer.in_backward=true"]
    key = change.partition("=")[0]
    assert list(changes_of(composer.spec([]), [], composer, [change])) == [key]
    with pytest.raises(BadInput, match=f"would change {key}"):
        changes_of(composer.spec(first), first, composer, [change])


def test_a_resume_can_go_back_to_the_option_that_the_run_began_with():
    composer = Composer.open()
    changes = changes_of(
        composer.spec(["offload=none"]), ["offload=disk"], composer, ["offload=disk"]
    )
    assert changes == {"offload.name": "disk", "offload.moments_to_disk": True}


def test_a_resume_can_change_its_trackers_which_are_in_no_name():
    composer, first = Composer.open(), ["model=tiny", "report_to=[wandb]"]
    assert changes_of(composer.spec(first), first, composer, ["report_to=[]"]) == {"report_to": []}
    assert name_from(first) == "model=tiny"


def test_the_steps_of_a_resume_take_the_place_of_the_runs_epochs():
    composer, first = Composer.open(), ["train.epochs=2"]
    changes = changes_of(composer.spec(first), first, composer, ["train.steps=20"])
    assert changes == {"train.epochs": None}


def test_steps_beside_epochs_are_refused_and_no_command_has_both(bare_lab):
    mine = bare_lab.path / "mine.yaml"
    mine.write_text("defaults: [config, _self_]\ntrain: {steps: 7, epochs: 2}")
    for words in (["train.epochs=1"], ["-m", "train.epochs=1,2"], ["-cn", mine]):
        assert "both say how long" in bare_lab.run(*words, "train.steps=3").err
    assert "both say how long" in bare_lab.run("-cn", mine).err
    assert Composer.open(str(mine)).on_base(["train.epochs=1"]) == ["train.epochs=1"]
    assert work_of({"train.epochs": 1}) != work_of({"train.epochs": 2})


def test_a_reference_in_a_resume_reads_the_runs_own_settings():
    composer, first = Composer.open(), ["train.steps=7", "task.system_prompt='\\${x}'"]
    changes = changes_of(composer.spec(first), first, composer, ["eval.every=${train.steps}"])
    assert changes == {"eval.every": 7}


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


def test_a_finished_run_that_kept_no_checkpoint_is_not_begun_again(bare_lab):
    bare_lab.run("train.steps=1", "train.keep_checkpoint=false")
    done = bare_lab.run(f"resume={bare_lab.folders()[0].path}", "train.steps=2")
    assert (done.code, "start a new run with model.name=" in done.err) == (2, True)


@pytest.mark.parametrize("start", ["./base", "./adapter"])
def test_a_changed_base_is_refused_since_the_adapter_would_not_fit_it(start, bare_lab):
    for name in ("base", "adapter"):
        (bare_lab.path / name).mkdir()
    config = json.dumps({"base_model_name_or_path": "./base"})
    (bare_lab.path / "adapter" / "adapter_config.json").write_text(config)
    (weights := bare_lab.path / "base" / "model.safetensors").write_text("before")
    bare_lab.run(f"model.name={start}", "lora=r16", "train.steps=1", "train.checkpoint_every=1")
    weights.write_text("after")
    path = bare_lab.folders()[0].path
    (RunFolder(path).checkpoint_dir(1) / "state.json").write_text('{"step": 1}')
    for done in (bare_lab.run(f"resume={path}", "train.steps=2"), bare_lab.call("export", path)):
        assert (done.code, "./base has changed" in done.err) == (2, True)


def test_a_failed_run_says_what_it_saved_and_goes_on_from_anywhere_in_less_memory(make_lab):
    lab, elsewhere = (make_lab(scripted=False, forked=True, mirrors=False) for _ in range(2))
    (lab.path / "judge.py").write_text(REWARD)
    (lab.path / "fault").write_text("reward 2 0")
    words = [*WORDS, "task.rewards=[judge.py:reward]", "train.steps=3", "offload=disk"]
    done, (folder,) = lab.run(*words), lab.folders()
    assert (done.code, "the judge is down" in done.err) == (2, True)
    assert "The checkpoint of step 2 is saved." in done.out
    assert printed_commands(done.out)[0][-1] == f"resume={folder.path.relative_to(lab.path)}"

    (lab.path / "fault").unlink()
    leaner = ["train.micro_batch_tokens=16", "train.activation_checkpointing=true", "offload=none"]
    leaner += ["rollout.max_sequences=4", "eval.every=2", "head=chunked"]
    done = elsewhere.run(f"resume={folder.path}", *leaner)
    assert (done.code, folder.read_spec().offload.moments_to_disk) == (0, False)
    size = sum(file.stat().st_size for file in folder.checkpoint_dir(3).iterdir())
    assert f"step-3 ({size / 1000:,.1f} kB" in done.out
    assert lab.run(*words, "output_dir=whole").code == 0
    (whole,) = map(RunFolder, lab.path.glob("whole/runs/*"))
    assert stored(folder, "exp_avg") == pytest.approx(stored(whole, "exp_avg"), abs=1e-5)

    assert elsewhere.run(f"resume={folder.path}", "train.steps=4", "train.lr=2e-4").code == 0
    assert curve(folder, "lr") == [1e-3, 1e-3, 1e-3, 2e-4]
    scored = json.loads(elsewhere.call("eval", folder.path, "--json").out)
    assert scored["summary"]["eval/reward"] == folder.outcome().summary["reward/eval_after"]


@pytest.mark.parametrize("output_dir", ["outputs", "{other}"])
def test_a_resume_finds_the_runs_files_where_it_began_or_in_a_copy_of_the_project(
    bare_lab, tmp_path, output_dir
):
    (bare_lab.path / "mine.py").touch()
    words = ["train.steps=1", "train.checkpoint_every=1", "task.rewards=[mine.py:score]"]
    done = bare_lab.run(*words, f"output_dir={output_dir.format(other=tmp_path / 'out')}", "--json")
    folder, home = Path(json.loads(done.out)["folder"]), bare_lab.path
    if output_dir == "outputs":
        home = shutil.copytree(bare_lab.path, tmp_path / "copy")
        folder = home / folder.relative_to(bare_lab.path)
    with Resumption.check(folder, Composer.open(), []).claim:
        assert Path.cwd() == home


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
