"""Plain gradient descent, which keeps no state."""

import torch
from torch import nn

from grpo_frontier.spec import TrainSpec
from grpo_frontier.worker.optim.types import Divisor, Optimizer, ParameterChunk, TensorType


class SGD(Optimizer):
    elementwise = True

    def __init__(self, train: TrainSpec) -> None:
        self._weight_decay = train.weight_decay

    def state_for(self, shape: tuple[int, ...]) -> dict[str, TensorType]:
        return {}

    def update(self, chunks: list[ParameterChunk], lr: float, divisor: Divisor) -> None:
        for chunk in chunks:
            for _, weights, gradient in self.in_float32(chunk, divisor):
                if self._weight_decay:
                    gradient.add_(weights, alpha=self._weight_decay)
                weights.sub_(gradient, alpha=lr)

    def for_deepspeed(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.SGD(parameters, weight_decay=self._weight_decay, foreach=False)
