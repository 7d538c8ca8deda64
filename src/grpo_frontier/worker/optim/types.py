"""What an update rule is, and what it needs from wherever its state is kept."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from grpo_frontier.errors import BadInput
from grpo_frontier.worker.optim.rounding import Rounding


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

    resident: list[Tensor]  # what it holds in any memory between steps

    def windows(self, only: str | None = None) -> Iterator[list[Span]]:
        """All of it, or one parameter's, a part at a time on the weights' device, to be updated."""

    def read(self, parameter: str, name: str) -> Tensor: ...

    def write(self, parameter: str, name: str, value: Tensor) -> None: ...


Divisor = float | Tensor  # a tensor saves the host from waiting for a GPU


@dataclass(frozen=True)
class Gradients:
    tensors: Mapping[str, Tensor]  # by parameter
    # Clipping and the loss scale, left to the rule so that they need not be a pass of their own.
    divisor: Divisor = 1.0


class ParameterChunk(NamedTuple):
    """A weight, its gradient and its state, or for an elementwise rule a flat run of each."""

    weight: Tensor
    gradient: Tensor
    state: dict[str, Tensor]
    first: int = 0  # the index of its first element among all weights


def runs_of(tensor: Tensor, multiple: int = 1) -> Iterator[slice]:
    """Runs of its elements that are cheap to hold in float32, and that stay in a CPU's cache."""
    count, most = tensor.numel(), 2**18 if tensor.is_cpu else 2**22
    size = max(1, most // multiple) * multiple
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def gradient_run(chunk: ParameterChunk, run: slice, divisor: Divisor) -> Tensor:
    """A float32 copy, which the caller may overwrite."""
    return chunk.gradient.view(-1)[run].to(torch.float32, copy=True).div_(divisor)


class Optimizer(ABC):
    """An update rule. The engine sums the gradients, and decides where everything is kept."""

    # True if an element's update reads only the state of its own block of `granule` elements.
    # Then a tensor may be split between blocks.
    elementwise = False
    granule = 1
    updates = 0  # steps taken
    rounding = Rounding()
    effective: Mapping[str, str] = {}  # its settings that took effect, once it is attached
    storage: Storage

    @abstractmethod
    def state_for(self, shape: tuple[int, ...]) -> dict[str, TensorType]:
        """The state that a parameter of this shape needs, by name."""

    @abstractmethod
    def update(self, chunks: list[ParameterChunk], lr: float, divisor: Divisor) -> None:
        """Change these weights and their state in place, by each gradient over `divisor`.

        A weight or a gradient may have 16 bits. `in_float32` takes care of that.
        """

    def for_deepspeed(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        """The same rule, with the same names for its state, for ZeRO to step on its shards."""
        raise BadInput(
            f"{type(self).__name__} does not run under DeepSpeed. "
            "Use offload=none, host or disk, and train.processes=1."
        )

    def attach(self, weights: Mapping[str, Tensor], place: Callable[[Layout], Storage]) -> None:
        """Take the contiguous weights to update, and have the engine `place` their state."""
        self._weights = weights
        starts = itertools.accumulate((weight.numel() for weight in weights.values()), initial=0)
        self._starts = dict(zip(weights, starts, strict=False))
        self.layout = {name: self.state_for(tuple(w.shape)) for name, w in weights.items()}
        self.storage = place(self.layout)

    def step(self, gradients: Gradients, lr: float) -> None:
        self.apply(gradients, lr)
        self.updates += 1

    @torch.no_grad()
    def apply(self, gradients: Gradients, lr: float, only: str | None = None) -> None:
        """A step, or one parameter's part of it, without counting it."""
        for window in self.storage.windows(only):
            self.update([self._chunk(span, gradients) for span in window], lr, gradients.divisor)

    def in_float32(
        self, chunk: ParameterChunk, divisor: Divisor, multiple: int = 1
    ) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Each run of a chunk: where it lies, its weights to be changed, and its gradient.

        16-bit weights are widened for the caller, and rounded back when it asks for the next run.
        """
        for run in runs_of(chunk.weight, multiple):
            stored = chunk.weight.view(-1)[run]
            weights = stored.float()
            yield run, weights, gradient_run(chunk, run, divisor)
            if weights is not stored:
                self.rounding.store(stored, weights, self.updates, chunk.first + run.start)

    def _chunk(self, span: Span, gradients: Gradients) -> ParameterChunk:
        weight, gradient = self._weights[span.parameter], gradients.tensors[span.parameter]
        first = self._starts[span.parameter] + (span.elements.start or 0)
        if self.elementwise:
            weight, gradient = weight.view(-1)[span.elements], gradient.view(-1)[span.elements]
            return ParameterChunk(weight, gradient, span.state, first)
        types = self.layout[span.parameter]
        state = {name: flat.view(types[name].shape) for name, flat in span.state.items()}
        return ParameterChunk(weight, gradient, state, first)
