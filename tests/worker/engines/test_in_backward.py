import math

import pytest
import torch

from tests.models import accumulate, fixed_rollouts, make_trainer, save_tiny, weights_of
from tests.tensors import relative

EARLY = {"optimizer.in_backward": True}
SGD = {"optimizer.name": "sgd"}
BF16 = {"model.dtype": "bfloat16"}


def change(folder, changes, batches=None, lr=0.01):
    """What the updates did to the weights, and their norms."""
    trainer, norms = make_trainer(folder, changes), []
    before = weights_of(trainer)
    for rollouts in batches or [fixed_rollouts()]:
        accumulate(trainer, rollouts, lr=lr)
        norms.append(trainer.engine.step(lr))
    return weights_of(trainer) - before, norms


@pytest.mark.parametrize(
    ("tied", "changes"),
    [
        (True, {"train.activation_checkpointing": True, "train.weight_decay": 0.1}),
        (False, {"optimizer.name": "adafactor", "offload.moments_to_disk": True}),
        (True, {"optimizer.name": "adamw_8bit", "head.name": "full"} | BF16),
        (True, SGD | BF16 | {"model.master_weights": False, "algo.ratio": "sequence"}),
        (False, SGD | {"lora.rank": 2}),
    ],
)
def test_with_one_micro_batch_and_no_clipping_the_update_is_the_usual_one(tmp_path, tied, changes):
    name = save_tiny(tmp_path / "model", tie_word_embeddings=tied)
    changes = changes | {"model.name": name, "train.max_grad_norm": 0}
    batches = [fixed_rollouts(), fixed_rollouts([1] * 12), fixed_rollouts(range(12))]
    usual, usual_norms = change(tmp_path, changes, batches)
    early, norms = change(tmp_path, changes | EARLY, batches)
    assert usual.any()
    assert torch.equal(early, usual)
    assert norms == pytest.approx(usual_norms)


def test_several_micro_batches_add_up_to_sgds_step_and_decay_the_weights_once(tmp_path):
    changes = SGD | {"train.max_grad_norm": 0, "train.micro_batch_tokens": 16}
    changes |= {"train.weight_decay": 0.5}
    usual, early = (change(tmp_path, changes | more, lr=1e-3)[0] for more in ({}, EARLY))
    assert 0 < relative(early, usual) < 0.02


def test_adams_steps_on_several_micro_batches_together_move_no_further_than_one(tmp_path):
    early, _ = change(tmp_path, EARLY | {"train.micro_batch_tokens": 16}, lr=1e-3)
    assert 0.5e-3 < float(early.abs().max()) < 1.02e-3


def test_clipping_goes_by_the_last_norm_and_bounds_a_larger_gradient(tmp_path):
    changes = SGD | EARLY | {"train.max_grad_norm": 0.01, "algo.scale_rewards": "none"}
    trainer, lengths, norms = make_trainer(tmp_path, changes), [], []
    for size in (1, 1, 100, 0, 100):
        before = weights_of(trainer)
        accumulate(trainer, fixed_rollouts([size * (n % 3) for n in range(12)]), lr=0.1)
        norms.append(trainer.engine.step(0.1))
        lengths.append(float((weights_of(trainer) - before).norm()) / (0.1 * 0.01))
    assert min(norms[:3]) > 0.1
    assert 0.3 < lengths[0] < 2
    assert lengths[1] == pytest.approx(1, rel=0.02)
    assert 1 < lengths[2] < math.sqrt(1 + 2 * math.log(norms[2] / norms[1]))
    assert lengths[3:] == [0, pytest.approx(1, rel=0.02)]


def test_a_gradient_is_freed_before_the_next_is_made(tmp_path):
    trainer, alive = make_trainer(tmp_path, EARLY | {"head.name": "full"}), []
    parameters = list(trainer.policy.parameters())
    for parameter in parameters:
        parameter.register_hook(lambda _: alive.append(sum(p.grad is not None for p in parameters)))
    accumulate(trainer, fixed_rollouts(), lr=0.01)
    assert alive == [0] * len(parameters)


@pytest.mark.parametrize("rule", ["adamw", "adamw_8bit", "adafactor", "sgd"])
def test_from_a_gradient_that_is_not_finite_nothing_more_is_applied(tmp_path, rule):
    trainer = make_trainer(tmp_path, EARLY | {"optimizer.name": rule})
    first, last = trainer.policy.model.model.layers
    kept = [first.mlp.up_proj.weight, last.self_attn.o_proj.weight, last.mlp.up_proj.weight]
    before = [weight.detach().clone() for weight in kept]
    last.self_attn.o_proj.weight.register_hook(lambda gradient: gradient * math.inf)
    accumulate(trainer, fixed_rollouts(), lr=0.01)
    assert not math.isfinite(trainer.engine.step(0.01))
    assert weights_of(trainer).isfinite().all()
    assert list(map(torch.equal, kept, before)) == [True, True, False]
