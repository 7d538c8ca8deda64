"""What an update rule is, and what it needs from wherever its state is kept."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from grpo_frontier.errors import BadInput


class TensorType(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize


# By parameter, and then by the name of the state, such as exp_avg.
Layout = Mapping[str, Mapping[str, TensorType]]


class Span(NamedTuple):
    """The state of a parameter, or of a run of its elements, as flat tensors."""

    parameter: str
    elements: slice
    state: dict[str, Tensor]


class Storage(Protocol):
    """Optimizer state, which starts as zeros."""

    def windows(self) -> Iterator[list[Span]]:
        """All of it, a part at a time, on the weights' device, to be updated in place."""

    def read(self, parameter: str, name: str) -> Tensor: ...

    def write(self, parameter: str, name: str, value: Tensor) -> None: ...


@dataclass(frozen=True)
class Gradients:
    tensors: Mapping[str, Tensor]  # by parameter
    divisor: float = 1.0  # clipping, left to the rule so that it need not be a pass of its own


class Piece(NamedTuple):
    """A weight, its gradient and its state, or for an elementwise rule a flat run of each."""

    weight: Tensor
    gradient: Tensor
    state: dict[str, Tensor]


class Optimizer(ABC):
    """An update rule. The engine sums the gradients, and decides where everything is kept."""

    # True if an element's update reads only that element's state. Then a tensor may be split.
    elementwise = False
    updates = 0  # steps taken
    storage: Storage

    @abstractmethod
    def state_for(self, shape: tuple[int, ...]) -> dict[str, TensorType]:
        """The state that a parameter of this shape needs, by name."""

    @abstractmethod
    def update(self, pieces: list[Piece], lr: float, divisor: float) -> None:
        """Change these weights and their state in place, by each gradient over `divisor`."""

    def for_deepspeed(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        """The same rule, with the same names for its state, for ZeRO to step on its shards."""
        raise BadInput(
            f"{type(self).__name__} does not run under DeepSpeed. "
            "Use offload=none or offload=disk, and train.processes=1."
        )

    def attach(self, weights: Mapping[str, Tensor], place: Callable[[Layout], Storage]) -> None:
        """Take the contiguous weights to update, and have the engine `place` their state."""
        self._weights = weights
        self.layout = {name: self.state_for(tuple(w.shape)) for name, w in weights.items()}
        self.storage = place(self.layout)

    @torch.no_grad()
    def step(self, gradients: Gradients, lr: float) -> None:
        for window in self.storage.windows():
            self.update([self._piece(span, gradients) for span in window], lr, gradients.divisor)
        self.updates += 1

    def _piece(self, span: Span, gradients: Gradients) -> Piece:
        weight, gradient = self._weights[span.parameter], gradients.tensors[span.parameter]
        if self.elementwise:
            return Piece(
                weight.view(-1)[span.elements], gradient.view(-1)[span.elements], span.state
            )
        types = self.layout[span.parameter]
        state = {name: flat.view(types[name].shape) for name, flat in span.state.items()}
        return Piece(weight, gradient, state)
