"""Update rules and their state."""

from collections.abc import Callable

import torch

from grpo_frontier.spec import RunSpec
from grpo_frontier.worker.optim.adafactor import Adafactor
from grpo_frontier.worker.optim.adamw import AdamW
from grpo_frontier.worker.optim.adamw_8bit import AdamW8bit
from grpo_frontier.worker.optim.rounding import Nearest, Stochastic
from grpo_frontier.worker.optim.sgd import SGD
from grpo_frontier.worker.optim.types import Optimizer, TensorType

__all__ = ["Optimizer", "TensorType", "make_optimizer"]

_RULES: dict[str, Callable[[RunSpec], Optimizer]] = {
    "adamw": lambda spec: AdamW(spec.train),
    "adamw_8bit": lambda spec: AdamW8bit(spec.train, spec.seed),
    "adafactor": lambda spec: Adafactor(spec.train),
    "sgd": lambda spec: SGD(spec.train),
}


def make_optimizer(spec: RunSpec) -> Optimizer:
    optimizer = _RULES[spec.optimizer.name](spec)
    if spec.model.rounds_updates:
        stochastic, dtype = spec.optimizer.rounding == "stochastic", spec.model.dtype
        optimizer.rounding = (
            Stochastic(spec.seed, getattr(torch, dtype)) if stochastic else Nearest()
        )
    return optimizer
