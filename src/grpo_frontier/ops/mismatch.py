"""Importance weights for the gap between the sampler's log-probs and the trainer's."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from grpo_frontier.ops.objective import MAX_LOG_RATIO, k3
from grpo_frontier.ops.percentiles import quantiles

_PERCENTILES = (25, 50, 75, 95, 99)


@dataclass(frozen=True)
class Mismatch:
    weights: Tensor  # per token, after truncation or masking and the veto
    metrics: dict[str, float]


def mismatch(
    trainer_logp: Tensor,
    sampler_logp: Tensor,
    lengths: Tensor,
    *,
    level: str = "token",
    mode: str = "truncate",
    threshold: float = 2.0,
    veto: float = 1e-4,
) -> Mismatch:
    """Weights and metrics from the log-probs of all tokens, sequence after sequence, unpadded.

    With d = trainer − sampler, a weight is eᵈ (`token`), exp(Σd) (`sequence`) or exp(mean d)
    (`geometric`). The metrics describe those raw weights, one per token or one per sequence;
    `ess` alone describes them as applied.
    """
    gap = (trainer_logp - sampler_logp).detach().float()
    sizes = lengths.tolist()
    lowest = torch.stack([part.min() for part in gap.split(sizes)])
    vetoed = lowest < (math.log(veto) if veto else -math.inf)
    gap.clamp_(-MAX_LOG_RATIO, MAX_LOG_RATIO)

    if level == "token":
        raw, dropped = gap.exp(), vetoed.repeat_interleave(lengths)
    else:
        sums = torch.stack([part.sum() for part in gap.split(sizes)])
        log_weight = {"sequence": sums, "geometric": sums / lengths}[level]
        raw, dropped = log_weight.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp(), vetoed
    over = raw > threshold
    applied = raw.masked_fill(over, {"truncate": threshold, "mask": 0.0}[mode])
    applied.masked_fill_(dropped, 0)

    metrics = {
        "mean": raw.mean(),
        "std": raw.std(correction=0),
        "min": raw.min(),
        "max": raw.max(),
        "above_share": over.count_nonzero() / len(raw),
        "below_share": (raw < 1 / threshold).count_nonzero() / len(raw),
        "veto_share": vetoed.float().mean(),
        "ess": (applied.mean().square() / applied.square().mean()).nan_to_num(0.0),
        "kl": -gap.mean(),
        "k3": k3(gap).mean(),
        "chi2": (2 * gap).expm1_().mean(),
    }
    spread = quantiles(raw, [percent / 100 for percent in _PERCENTILES])
    metrics |= {f"p{percent}": value for percent, value in zip(_PERCENTILES, spread, strict=True)}
    weights = applied if level == "token" else applied.repeat_interleave(lengths)
    return Mismatch(weights, {name: float(value) for name, value in metrics.items()})
