"""The learning rate of each step."""

import math

from grpo_frontier.spec import TrainSpec


def learning_rate(train: TrainSpec, step: int) -> float:
    """For a step from 1. The warm-up ends at `lr`, and a decay stops one step short of 0."""
    if step <= train.warmup_steps:
        return train.lr * step / train.warmup_steps
    done = (step - 1 - train.warmup_steps) / (train.steps - train.warmup_steps)
    shares = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return train.lr * shares[train.schedule]
