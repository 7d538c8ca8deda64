"""What the trainer needs from an engine."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from grpo_frontier.ops.objective import Objective
from grpo_frontier.worker.optim import Optimizer, TensorType
from grpo_frontier.worker.optim.types import Layout
from grpo_frontier.worker.types import MicroBatch

WEIGHT = "weight"  # among the names of a parameter's state: its master, or without one itself
HOST_IS_THE_DEVICE = (
    "On a CPU, offloading to the host frees nothing. offload=disk saves memory here."
)


class Engine(Protocol):
    """Keeps master weights and gradient sums, and places the optimizer's state.

    One that moves the weights themselves also gives the policy a `Placement`.
    Every process makes the same calls in the same order, and each sees whole tensors.
    """

    lockstep: bool  # each process must `accumulate` equally often, and at least once, per `step`
    has_changed: bool  # set just before it changes a weight or any state; the caller clears it
    effective: dict[str, Any]
    optimizer: Optimizer
    layout: Layout  # all that `get_state` gives: each trained parameter's weight and state
    gradient_bytes: int  # of the sums that an update needs on the device
    keeps_gradients: bool  # their memory stays taken between updates
    late_state_bytes: int  # of the optimizer's state, which it allocates only at the first step
    late_host_bytes: int  # the same, on the host beside a GPU

    def attempts(self, lr: float, micro_batches: int) -> Iterator[None]:
        """Yields when an update's micro-batches are to be accumulated: again after an overflow."""

    def accumulate(
        self, batch: MicroBatch, objective: Objective
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Add a micro-batch's gradient to the global sum. Returns the policy's output."""

    def step(self, lr: float) -> float:
        """Clip and update, unless the gradient is not finite. Returns its unclipped norm."""

    def get_state(self, parameter: str, name: str) -> Tensor: ...

    def set_state(self, parameter: str, name: str, value: Tensor) -> None: ...

    def set_updates(self, count: int) -> None:
        """Say how many steps lie behind the state that is about to be set."""

    def get_scalars(self) -> dict[str, float]:
        """What else carries over from step to step, such as the loss scale."""

    def set_scalars(self, scalars: Mapping[str, float]) -> None: ...

    def take_metrics(self) -> dict[str, float]:
        """Of the steps since the last call."""


def trained_parameters(policy: nn.Module) -> dict[str, nn.Parameter]:
    return {name: p for name, p in policy.named_parameters() if p.requires_grad}


def layout_of(trained: dict[str, nn.Parameter], optimizer: Optimizer, masters: bool) -> Layout:
    """Call it before ZeRO-3 has emptied the parameters."""
    weights = {
        name: TensorType(tuple(parameter.shape), torch.float32 if masters else parameter.dtype)
        for name, parameter in trained.items()
    }
    return {name: {WEIGHT: w, **optimizer.state_for(w.shape)} for name, w in weights.items()}


def gradient_bytes(layout: Layout) -> int:
    """A gradient is summed in the type of the weight that the optimizer updates."""
    weights = (state[WEIGHT] for state in layout.values())
    return sum(math.prod(weight.shape) * weight.dtype.itemsize for weight in weights)


def bytes_on(device: torch.device, tensors: Iterable[Tensor]) -> int:
    """The memory under these tensors on that device. What several share counts once."""
    is_cuda = torch.empty(0, device=device).is_cuda
    storages = (t.untyped_storage() for t in tensors if t.is_cuda == is_cuda)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
