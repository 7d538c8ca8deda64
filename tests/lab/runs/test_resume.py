import pytest

from tests.lab.harness import contents, faults, wait_for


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


def test_an_edited_reward_is_named_and_the_run_goes_on(bare_lab):
    (bare_lab.path / "mine.py").write_text("before")
    bare_lab.run("train.steps=1", "train.checkpoint_every=1", "task.rewards=[mine.py:score]")
    (bare_lab.path / "mine.py").write_text("after")
    done = bare_lab.run(f"resume={bare_lab.folders()[0].path}", "train.steps=2")
    assert done.code == 0
    assert "mine.py has changed" in done.out
