"""The learning rate of each step, as a share of `train.lr`."""

import math

from grpo_frontier.spec import TrainSpec


def share_of_peak(train: TrainSpec, step: int) -> float:
    """For a step from 1. The warm-up ends at 1, and a decay stops one step short of 0."""
    if step <= train.warmup_steps:
        return step / train.warmup_steps
    done = (step - 1 - train.warmup_steps) / (train.steps - train.warmup_steps)
    shares = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return shares[train.schedule]
