"""Update rules and their state."""

from grpo_frontier.spec import RunSpec
from grpo_frontier.worker.optim.adamw import AdamW
from grpo_frontier.worker.optim.types import Gradients, Optimizer, TensorType

__all__ = ["Gradients", "Optimizer", "TensorType", "make_optimizer"]


def make_optimizer(spec: RunSpec) -> Optimizer:
    return AdamW(spec.train)
