"""From rewards to group-relative advantages."""

import torch
from torch import Tensor

_EPSILON = 1e-4


def group_advantages(rewards: Tensor, scale: str = "group") -> Tensor:
    """(r − group mean) / (sample deviation + 1e-4), for rewards [prompts, group size].

    `scale` takes the deviation over the `group`, over the `batch`, or divides by nothing (`none`).
    A reward that is not finite is missing: it is left out of both metrics and gets advantage 0.
    """
    if rewards.shape[1] < 2:
        raise ValueError("A group needs at least two completions to compare.")
    rewards = rewards.double().where(rewards.isfinite(), torch.nan)
    centred = rewards - rewards.nanmean(1, keepdim=True)
    if scale != "none":
        pool = {"group": rewards, "batch": rewards.reshape(1, -1)}[scale]
        squares = (pool - pool.nanmean(1, keepdim=True)).square().nansum(1, keepdim=True)
        degrees = (pool.isfinite().sum(1, keepdim=True) - 1).clamp(min=1)
        centred = centred / ((squares / degrees).sqrt() + _EPSILON)
    # The mean of equal numbers can differ from them in the last bit.
    return centred.nan_to_num(0.0).masked_fill(flat_groups(rewards)[:, None], 0).float()


def flat_groups(rewards: Tensor) -> Tensor:
    """Which groups have no two different rewards."""
    known = rewards.isfinite()
    return rewards.where(known, -torch.inf).amax(1) <= rewards.where(known, torch.inf).amin(1)
