"""The clipped GRPO objective, as a sum over tokens.

Everything that depends on the whole batch (normalisers, masks, importance weights) is folded into
per-token weights beforehand. Any split into micro-batches then sums to the same loss, and a token
whose weights are all zero is known to have no gradient.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from grpo_frontier.ops.percentiles import quantiles
from grpo_frontier.ops.transfer import send

MAX_LOG_RATIO = 20.0  # so that one wild token cannot make the gradient infinite

# Completions with a common prefix have equal entropies, up to rounding that depends on the
# micro-batch. The margin keeps such ties on one side of the threshold.
_TIE = 1e-5


@dataclass(frozen=True)
class Objective:
    """Tensors have one entry per completion token."""

    advantage: Tensor  # times the token's weight, which is never negative
    kl_weight: Tensor
    entropy_weight: Tensor | None = None
    old_logp: Tensor | None = None  # None while the policy is the one that was sampled from
    ref_logp: Tensor | None = None
    sequence: Tensor | None = None  # each token's sequence, for one ratio per sequence
    clip_low: float = 0.2
    clip_high: float = 0.2
    kl_times_ratio: bool = True

    def __getitem__(self, tokens: Tensor) -> "Objective":
        return self._map(lambda tensor: tensor[tokens])

    def to(self, device: torch.device) -> "Objective":
        return self._map(lambda tensor: send(tensor, device))

    def scaled(self, factor: float) -> "Objective":
        """The same loss times a positive factor."""
        entropy_weight = None if self.entropy_weight is None else self.entropy_weight * factor
        advantage, kl_weight = self.advantage * factor, self.kl_weight * factor
        return replace(
            self, advantage=advantage, kl_weight=kl_weight, entropy_weight=entropy_weight
        )

    @property
    def is_per_token(self) -> bool:
        """If not, `__call__` must be given whole sequences."""
        return self.sequence is None

    def live(self) -> Tensor:
        """The tokens that can have a gradient."""
        live = (self.advantage != 0) | (self.kl_weight != 0)
        return live if self.entropy_weight is None else live | (self.entropy_weight != 0)

    def __call__(self, logp: Tensor, entropy: Tensor | None, rows: Tensor) -> Tensor:
        """The loss of each token in `rows`."""
        part = self[rows]
        ratio = part.ratio(logp)
        clipped = ratio.clamp(1 - self.clip_low, 1 + self.clip_high)
        loss = -torch.minimum(ratio * part.advantage, clipped * part.advantage)
        if part.ref_logp is not None:
            kl = k3(part.ref_logp - logp)
            if self.kl_times_ratio:
                kl = kl * _exp(part._log_ratio(logp))
            loss = loss + part.kl_weight * kl
        if part.entropy_weight is not None and entropy is not None:
            loss = loss - part.entropy_weight * entropy
        return loss

    def ratio(self, logp: Tensor) -> Tensor:
        log_ratio = self._log_ratio(logp)
        if self.sequence is not None:
            # A number for each sequence. The size of `unique` would wait for the device.
            index = torch.searchsorted(self.sequence.sort().values, self.sequence.contiguous())
            zeros = torch.zeros_like(log_ratio)
            sums, lengths = (zeros.index_add(0, index, x) for x in (log_ratio, zeros + 1))
            log_ratio = sums[index] / lengths[index]
        return _exp(log_ratio)

    def is_clipped(self, logp: Tensor) -> Tensor:
        ratio = self.ratio(logp)
        too_low, too_high = ratio < 1 - self.clip_low, ratio > 1 + self.clip_high
        return (too_low & (self.advantage < 0)) | (too_high & (self.advantage > 0))

    def _map(self, change: Callable[[Tensor], Any]) -> "Objective":
        return replace(
            self, **{k: change(v) for k, v in vars(self).items() if isinstance(v, Tensor)}
        )

    def _log_ratio(self, logp: Tensor) -> Tensor:
        return logp - (logp.detach() if self.old_logp is None else self.old_logp)


def k3(log_ratio: Tensor) -> Tensor:
    """eᵈ − d − 1: an estimate of KL that is never negative."""
    d = log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return d.expm1() - d


def token_weights(lengths: Tensor, active: Tensor, normalize: str, max_length: int) -> Tensor:
    """Each token's share of the loss, from sequence `lengths` and which sequences are `active`."""
    divisors: dict[str, Tensor | int] = {
        "token": (lengths * active).sum().clamp(min=1),
        "sequence": lengths * len(lengths),
        "constant": max_length * len(lengths),
    }
    return (active / divisors[normalize]).repeat_interleave(lengths)


def high_entropy_mask(entropy: Tensor, active: Tensor, share: float) -> Tensor:
    """The active tokens at or above the (1 − share) quantile of their entropies."""
    if not active.any():
        return active
    return active & (entropy >= quantiles(entropy, 1 - share, active) - _TIE)


def _exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
