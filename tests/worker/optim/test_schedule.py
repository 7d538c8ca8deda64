import pytest

from grpo_frontier.spec import TrainSpec
from grpo_frontier.worker.optim.schedule import share_of_peak


def test_schedules_warm_up_and_decay():
    def rates(**settings):
        return [share_of_peak(TrainSpec(steps=6, lr=1.0, **settings), step) for step in range(1, 7)]

    assert rates() == [1] * 6
    assert rates(schedule="linear", warmup_steps=2) == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert rates(schedule="cosine") == pytest.approx([1, 0.933, 0.75, 0.5, 0.25, 0.067], abs=1e-3)
