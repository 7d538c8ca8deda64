import copy
import math

import pytest
import torch

from tests.models import accumulate, fixed_rollouts, make_trainer, save_tiny
from tests.tensors import relative


@pytest.mark.parametrize("disk", [False, True])
def test_the_engine_is_adamw_with_clipping_even_when_nothing_is_trained(disk, tmp_path):
    name = save_tiny(tmp_path / "model", vocab_size=5000)  # several windows, split mid-tensor
    changes = {"model.name": name, "train.weight_decay": 0.1, "train.max_grad_norm": 0.05}
    trainer = make_trainer(
        tmp_path, changes | {"offload.moments_to_disk": disk, "offload.disk_buffer_mib": 1}
    )
    ours = list(trainer.policy.parameters())
    theirs = copy.deepcopy(ours)
    optimizer = torch.optim.AdamW(theirs, lr=1e-2, weight_decay=0.1)
    for rollouts in (fixed_rollouts(), fixed_rollouts([1] * 12), fixed_rollouts(range(12))):
        accumulate(trainer, rollouts)
        for mine, other in zip(ours, theirs, strict=True):
            other.grad = torch.zeros_like(mine) if mine.grad is None else mine.grad.clone()
        norm = torch.nn.utils.clip_grad_norm_(theirs, 0.05)
        optimizer.step()
        assert trainer.engine.step(1e-2) == pytest.approx(float(norm), rel=1e-5)
        for name, mine, other in zip(trainer.engine.layout, ours, theirs, strict=True):
            assert relative(mine, other) < 1e-6
            assert (
                relative(
                    trainer.engine.get_state(name, "exp_avg"), optimizer.state[other]["exp_avg"]
                )
                < 1e-5
            )


def test_a_gradient_that_is_not_finite_is_never_applied(tmp_path):
    trainer = make_trainer(tmp_path)
    before = copy.deepcopy(trainer.policy.state_dict())
    accumulate(trainer, fixed_rollouts())
    next(trainer.policy.parameters()).grad[0, 0] = math.nan
    assert math.isnan(trainer.engine.step(1e-2))
    torch.testing.assert_close(trainer.policy.state_dict(), before, rtol=0, atol=0)


def test_small_bfloat16_updates_add_up_instead_of_being_rounded_away(tmp_path):
    trainer = make_trainer(tmp_path, {"model.dtype": "bfloat16"})
    weight = trainer.policy.model.model.norm.weight  # all 1, where bfloat16's steps are 2⁻⁸ or more
    for _ in range(3):
        accumulate(trainer, fixed_rollouts())
        trainer.engine.step(1e-6)
    assert weight.dtype == torch.bfloat16
    moved = (trainer.engine.get_state("model.model.norm.weight", "weight") - 1).abs()
    assert float(moved.median()) == pytest.approx(3e-6, rel=0.1)
    for _ in range(8):
        accumulate(trainer, fixed_rollouts())
        trainer.engine.step(1e-3)
    assert (weight != 1).any()
