"""A rule that the product has never seen gets its state placed, saved and restored."""

import pytest
import torch

from grpo_frontier.errors import BadInput
from grpo_frontier.worker import build
from grpo_frontier.worker.engines import checkpoint
from grpo_frontier.worker.optim import Optimizer, TensorType
from tests.models import accumulate, fixed_rollouts, make_trainer, save_tiny


class Stateless(Optimizer):
    elementwise = True

    def state_for(self, shape):
        return {}

    def update(self, chunks, lr, divisor):
        for weight, gradient, *_ in chunks:
            weight -= lr * gradient / divisor


class Narrow(Stateless):
    """Elementwise, with state of two widths."""

    def state_for(self, shape):
        return {"mean": TensorType(shape, torch.bfloat16), "votes": TensorType(shape, torch.int8)}

    def update(self, chunks, lr, divisor):
        for weight, gradient, state, *_ in chunks:
            state["mean"] += gradient / divisor
            state["votes"] += gradient.sign().char()
            weight -= lr * (state["mean"].float() + 0.1 * state["votes"].float())


class Factored(Optimizer):
    """Its state has other shapes than the weight, and other names for a matrix and a vector."""

    def state_for(self, shape):
        kept = {"rows": TensorType((shape[0], 1), torch.float64)} if len(shape) == 2 else {}
        return kept | {"steps": TensorType((), torch.int64), "last": TensorType(shape, torch.half)}

    def update(self, chunks, lr, divisor):
        for weight, gradient, state, *_ in chunks:
            state["steps"] += 1
            if "rows" in state:
                state["rows"] += gradient.square().sum(1, keepdim=True)
            weight -= (
                lr * (gradient / divisor + state["last"]) / (state["steps"] + state.get("rows", 0))
            )
            state["last"].copy_(gradient)


@pytest.mark.parametrize("disk", [False, True], ids=["memory", "disk"])
@pytest.mark.parametrize("rule", [Stateless, Narrow, Factored])
def test_a_rule_gives_what_it_gives_on_plain_tensors_across_a_checkpoint(
    rule, disk, tmp_path, monkeypatch
):
    monkeypatch.setattr(build, "make_optimizer", lambda spec: rule())
    changes = {
        "model.name": save_tiny(tmp_path / "model", vocab_size=20_000),  # more than one window
        "train.max_grad_norm": 0,
        "offload.moments_to_disk": disk,
        "offload.disk_buffer_mib": 1,
    }
    trainer = make_trainer(tmp_path, changes)
    weights = [weight.detach().clone() for weight in trainer.policy.parameters()]
    states = [
        {
            name: torch.zeros(shape, dtype=dtype)
            for name, (shape, dtype) in rule().state_for(w.shape).items()
        }
        for w in weights
    ]
    for step in (1, 2):
        accumulate(trainer, fixed_rollouts())
        gradients = [weight.grad.clone() for weight in trainer.policy.parameters()]
        rule().update(list(zip(weights, gradients, states, strict=True)), 0.01, 1.0)
        trainer.engine.step(0.01)
        checkpoint.save(tmp_path / "checkpoints", trainer.progress(step), trainer.engine, True)
        trainer = make_trainer(tmp_path, changes | {"resume": str(tmp_path)})

    assert trainer.engine.optimizer.updates == 2
    for parameter, weight, state in zip(trainer.engine.layout, weights, states, strict=True):
        for name, expected in (state | {"weight": weight}).items():
            torch.testing.assert_close(
                trainer.engine.get_state(parameter, name), expected, rtol=0, atol=0
            )


def test_another_rules_checkpoint_is_refused(tmp_path, monkeypatch):
    trainer = make_trainer(tmp_path)
    checkpoint.save(tmp_path / "checkpoints", trainer.progress(1), trainer.engine, True)
    monkeypatch.setattr(build, "make_optimizer", lambda spec: Narrow())
    with pytest.raises(BadInput, match="another optimizer: they differ in exp_avg/model"):
        make_trainer(tmp_path, {"resume": str(tmp_path)})
