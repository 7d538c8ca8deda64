"""What the trainer needs from an engine."""

from contextlib import AbstractContextManager
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn

from grpo_frontier.ops.objective import Objective
from grpo_frontier.spec import TrainSpec
from grpo_frontier.worker.types import MicroBatch

ADAM_EPSILON = 1e-8


def adam_betas(train: TrainSpec) -> tuple[float, float]:
    """Rounded to float32, as DeepSpeedCPUAdam takes them: that moves 1 − 0.999 by 1e-5."""
    first, second = torch.tensor([train.adam_beta1, train.adam_beta2], dtype=torch.float32).tolist()
    return first, second


# A trained parameter's float32 master weight and its two Adam moments.
StateKey = Literal["weight", "exp_avg", "exp_avg_sq"]


class Engine(Protocol):
    """AdamW on float32 master weights, with gradients summed in float32.

    Every process makes the same calls in the same order, and each sees whole tensors.
    """

    lockstep: bool  # each process must `accumulate` equally often, and at least once, per `step`
    effective: dict[str, Any]

    def accumulate(
        self, batch: MicroBatch, objective: Objective
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Add a micro-batch's gradient to the global sum. Returns the policy's output."""

    def step(self, lr: float) -> float:
        """Clip and update, unless the gradient is not finite. Returns its unclipped norm."""

    def whole_weights(self) -> AbstractContextManager[object]:
        """Inside, the policy runs without gradient, whatever the other processes do."""

    def get_state(self, parameter: nn.Parameter, key: StateKey) -> Tensor: ...

    def set_state(self, parameter: nn.Parameter, key: StateKey, value: Tensor) -> None: ...

    def set_updates(self, count: int) -> None:
        """Say how many steps lie behind the state that is about to be set."""
