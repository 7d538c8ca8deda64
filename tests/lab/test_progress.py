from grpo_frontier.lab.console.progress import Board, RunProgress
from grpo_frontier.records import RunFolder


def test_a_step_without_a_reward_shows_none(tmp_path, capsys):
    folder = RunFolder(tmp_path)
    progress = RunProgress(Board(), folder, "run", steps=2, alone=True)
    folder.emit("step", 1, metrics={"reward/mean": 0.5})
    folder.emit("step", 2, metrics={"reward/missing_share": 1})
    progress.advance()
    first, second = capsys.readouterr().out.splitlines()
    assert first.startswith("step 1/2  reward 0.50")
    assert second.startswith("step 2/2")
    assert "reward" not in second


def test_under_epochs_the_steps_are_those_that_the_worker_counted(tmp_path):
    """A sweep prunes by them."""
    progress = RunProgress(Board(), folder := RunFolder(tmp_path), "run", steps=20)
    folder.emit("setup", effective={"train.steps": 300})
    assert progress.steps == 20
    progress.advance()
    assert progress.steps == 300
