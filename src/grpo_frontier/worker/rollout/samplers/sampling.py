"""Choosing each row's next token, with static shapes, no host sync and no random generator."""

import torch
from torch import Tensor

from grpo_frontier.spec import RolloutSpec
from grpo_frontier.worker.rollout.samplers.requests import NOISE_BITS


def choose(
    logits: Tensor, noise: Tensor, spec: RolloutSpec, sharpness: Tensor | float = 1.0
) -> Tensor:
    """Tokens from `logits` [rows, V] × `sharpness` [rows, 1], one for each `noise` [rows, draws].

    Returns [rows, draws, 3]: the token, its log-prob, and the mass that top-k and top-p kept.
    The log-prob is that of the whole distribution, which is the one the trainer scores, so
    truncation shows in the kept mass and not as a false mismatch.
    """
    shifted = (logits - logits.amax(1, keepdim=True)).mul_(sharpness)
    weights = shifted.exp()
    total = weights.sum(1, keepdim=True)
    weights = _truncated(weights, shifted, spec)

    cumulative = weights.cumsum(1)
    level = noise * 2.0**-NOISE_BITS * cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, level, right=True).clamp(max=logits.shape[1] - 1)
    if logits.is_cuda:  # a parallel sum can rise, by rounding, at a token of no weight
        tokens = tokens.where(weights.gather(1, tokens) > 0, weights.argmax(1, keepdim=True))
    logp = shifted.gather(1, tokens) - total.log()
    kept = (weights.sum(1, keepdim=True) / total).expand_as(logp)
    return torch.stack([column.double() for column in (tokens, logp, kept)], 2)


def _truncated(weights: Tensor, shifted: Tensor, spec: RolloutSpec) -> Tensor:
    vocab = weights.shape[1]
    k = min(spec.top_k or vocab, vocab)
    if k == vocab and spec.top_p == 1:
        return weights
    order = shifted.argmax(1, keepdim=True) if k == 1 else shifted.topk(k).indices
    top = weights.gather(1, order)
    if spec.top_p < 1:
        before = top.cumsum(1) - top
        top = top * (before < spec.top_p * top.sum(1, keepdim=True))
    return torch.zeros_like(weights).scatter_(1, order, top)
