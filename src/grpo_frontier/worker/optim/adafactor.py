"""Adafactor (Shazeer and Stern, 2018) without momentum, at an absolute learning rate.

A matrix keeps the mean squared gradient of each row and of each column, and takes their product
for the second moment. A tensor of more dimensions, such as a stack of experts, is a stack of such
matrices. Each pass reads the gradient a few rows at a time, so no whole copy of it is made.
torch's version makes one, waits for the GPU at each tensor, and takes a relative rate.
"""

import torch
from torch import Tensor

from grpo_frontier.spec import TrainSpec
from grpo_frontier.worker.optim.types import (
    Divisor,
    Optimizer,
    ParameterChunk,
    TensorType,
    gradient_run,
    runs_of,
)

_EPSILON = 1e-30  # added to each squared gradient
_DECAY_POWER = 0.8  # step t has a weight of t^−0.8 in the means


class Adafactor(Optimizer):
    def __init__(self, train: TrainSpec) -> None:
        self._weight_decay = train.weight_decay

    def state_for(self, shape: tuple[int, ...]) -> dict[str, TensorType]:
        if not _is_factored(shape):
            return {"exp_avg_sq": TensorType(shape, torch.float32)}
        return {
            "exp_avg_sq_row": TensorType(shape[:-1], torch.float32),
            "exp_avg_sq_col": TensorType((*shape[:-2], shape[-1]), torch.float32),
        }

    def update(self, chunks: list[ParameterChunk], lr: float, divisor: Divisor) -> None:
        share = (self.updates + 1) ** -_DECAY_POWER
        for chunk in chunks:
            parts = _matrices(chunk)
            factors = [_track(part, divisor, share) for part in parts]
            # The whole tensor's update is cut to a root mean square of at most 1.
            squares = [
                _scaled(gradient_run(part, run, divisor), run, *own).square_().sum()
                for part, own in zip(parts, factors, strict=True)
                for run in runs_of(part.weight, len(own[1]))
            ]
            rate = lr / (torch.stack(squares).sum() / chunk.weight.numel()).sqrt().clamp(min=1)
            for part, (rows, columns) in zip(parts, factors, strict=True):
                for run, weights, gradient in self.in_float32(part, divisor, len(columns)):
                    if self._weight_decay:
                        weights.mul_(1 - lr * self._weight_decay)
                    weights.addcmul_(_scaled(gradient, run, rows, columns), rate, value=-1)


def _is_factored(shape: tuple[int, ...]) -> bool:
    """A matrix of one row or column, as each channel of a convolution is, would gain nothing."""
    return len(shape) >= 2 and min(shape[-2:]) > 1


def _matrices(chunk: ParameterChunk) -> list[ParameterChunk]:
    if chunk.weight.dim() == 2 or not _is_factored(chunk.weight.shape):
        return [chunk]
    weight, gradient = (tensor.flatten(0, -3) for tensor in (chunk.weight, chunk.gradient))
    state = {name: means.flatten(0, -2) for name, means in chunk.state.items()}
    return [
        ParameterChunk(w, g, {name: s[i] for name, s in state.items()}, chunk.first + i * w.numel())
        for i, (w, g) in enumerate(zip(weight, gradient, strict=True))
    ]


def _track(chunk: ParameterChunk, divisor: Divisor, share: float) -> tuple[Tensor, Tensor]:
    """Update the means. Returns a factor for each row and each column: their product is 1 / √v."""
    if not _is_factored(chunk.weight.shape):  # it is taken as one row
        squares = gradient_run(chunk, slice(None), divisor).square_().add_(_EPSILON)
        means = chunk.state["exp_avg_sq"].view(-1).lerp_(squares, share)
        return means.new_ones(1), means.rsqrt()
    rows, columns = chunk.state["exp_avg_sq_row"], chunk.state["exp_avg_sq_col"]
    by_row, by_column = [], torch.zeros_like(columns)
    for run in runs_of(chunk.weight, len(columns)):
        squares = gradient_run(chunk, run, divisor).square_().view(-1, len(columns))
        by_row.append(squares.mean(1))
        by_column += squares.sum(0)
    rows.lerp_(torch.cat(by_row) + _EPSILON, share)
    columns.lerp_(by_column / len(rows) + _EPSILON, share)
    return rows.rsqrt() * rows.mean().sqrt(), columns.rsqrt()


def _scaled(gradient: Tensor, run: slice, rows: Tensor, columns: Tensor) -> Tensor:
    """A run of whole rows over the root of its second moment, in place."""
    own = rows[run.start // len(columns) : run.stop // len(columns), None]
    return gradient.view(-1, len(columns)).mul_(own).mul_(columns).view(-1)
