"""What the trainer needs from an engine."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from grpo_frontier.ops.objective import Objective
from grpo_frontier.worker.optim import Optimizer, TensorType
from grpo_frontier.worker.optim.types import Layout
from grpo_frontier.worker.types import MicroBatch

WEIGHT = "weight"  # among the names of a parameter's state: its master weight


class Engine(Protocol):
    """Keeps float32 master weights and gradient sums, and places the optimizer's state.

    Every process makes the same calls in the same order, and each sees whole tensors.
    """

    lockstep: bool  # each process must `accumulate` equally often, and at least once, per `step`
    effective: dict[str, Any]
    optimizer: Optimizer
    layout: Layout  # all that `get_state` gives: each trained parameter's weight and state

    def accumulate(
        self, batch: MicroBatch, objective: Objective
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Add a micro-batch's gradient to the global sum. Returns the policy's output."""

    def step(self, lr: float) -> float:
        """Clip and update, unless the gradient is not finite. Returns its unclipped norm."""

    def whole_weights(self) -> AbstractContextManager[object]:
        """Inside, the policy runs without gradient, whatever the other processes do."""

    def get_state(self, parameter: str, name: str) -> Tensor: ...

    def set_state(self, parameter: str, name: str, value: Tensor) -> None: ...

    def set_updates(self, count: int) -> None:
        """Say how many steps lie behind the state that is about to be set."""


def trained_parameters(policy: nn.Module) -> dict[str, nn.Parameter]:
    return {name: p for name, p in policy.named_parameters() if p.requires_grad}


def layout_of(trained: dict[str, nn.Parameter], optimizer: Optimizer) -> Layout:
    """Call it before ZeRO-3 has emptied the parameters."""
    shapes = {name: tuple(parameter.shape) for name, parameter in trained.items()}
    return {
        name: {WEIGHT: TensorType(shape, torch.float32), **optimizer.state_for(shape)}
        for name, shape in shapes.items()
    }
