"""Choosing each row's next token, with no random generator, and on a GPU with no host sync."""

import torch
import torch.nn.functional as F
from torch import Tensor

from grpo_frontier.worker.rollout.samplers.requests import NOISE_BITS

_TRIED_FOR_TOP_P = (256, 4096)
_BLOCK = 128  # tokens; it divides most vocabularies


def choose(
    logits: Tensor,
    noise: Tensor,
    top_k: int,
    top_p: float,
    inverse_temperature: Tensor | float = 1.0,
) -> Tensor:
    """Sample a token from `logits` [rows, V] for each entry of `noise` [rows, draws].

    `inverse_temperature` [rows, 1] multiplies the logits.
    Returns [rows, draws, 3]: the token, its log-prob, and the mass that top-k and top-p kept.
    The log-prob is that of the whole distribution, which is the one the trainer scores, so
    truncation shows in the kept mass and not as a false mismatch.
    """
    largest = logits.amax(1, keepdim=True)
    weights = (logits - largest).mul_(inverse_temperature).exp_()
    total = weights.sum(1, keepdim=True)
    kept = torch.ones_like(total)
    if top_k or top_p < 1:
        weights = _truncated(weights, logits, total, top_k, top_p)
        kept = weights.sum(1, keepdim=True) / total

    tokens = _draw(weights, noise.double() * 2.0**-NOISE_BITS)
    logp = (logits.gather(1, tokens) - largest) * inverse_temperature - total.log()
    return torch.stack([tokens.double(), logp, kept.expand_as(logp)], 2)


def _draw(weights: Tensor, shares: Tensor) -> Tensor:
    """The tokens at those shares of each row's sum: first a block, and then a token in it."""
    if missing := -weights.shape[1] % _BLOCK:
        weights = F.pad(weights, (0, missing))
    blocks = weights.unflatten(1, (-1, _BLOCK))
    block, shares = _at_share(blocks.sum(2), shares)
    chosen = blocks.gather(1, block[..., None].expand(-1, -1, _BLOCK))
    return block * _BLOCK + _at_share(chosen, shares[..., None])[0][..., 0]


def _at_share(weights: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """The places in which those shares of the sum fall, and how far into each."""
    cumulative = weights.cumsum(-1, dtype=torch.float64)
    level = shares * cumulative[..., -1:]
    at = torch.searchsorted(cumulative, level, right=True).clamp_(max=weights.shape[-1] - 1)
    # Rounding can land on a place of no weight: at the end, or anywhere in a parallel sum.
    at = at.where(weights.gather(-1, at) > 0, weights.argmax(-1, keepdim=True))
    return at, 1 - (cumulative.gather(-1, at) - level) / weights.gather(-1, at)


def _truncated(weights: Tensor, logits: Tensor, total: Tensor, top_k: int, top_p: float) -> Tensor:
    vocab = weights.shape[1]
    k = min(top_k or vocab, vocab)
    if k == vocab and top_p == 1:
        return weights
    if k == vocab:
        order = _enough_of_the_top(weights, logits, top_p * total)
    else:
        order = logits.argmax(1, keepdim=True) if k == 1 else logits.topk(k).indices
    top = weights.gather(1, order)
    if top_p < 1:
        before = top.cumsum(1) - top
        top = top * (before < top_p * (total if k == vocab else top.sum(1, keepdim=True)))
    return torch.zeros_like(weights).scatter_(1, order, top)


def _enough_of_the_top(weights: Tensor, logits: Tensor, mass: Tensor) -> Tensor:
    """The likeliest tokens in order, as far as it takes for every row to reach its `mass`.

    A GPU sorts them all, since it cannot look at the sums inside a graph. A CPU's sort would take
    longer than the model does.
    """
    vocab = weights.shape[1]
    for k in (k for k in _TRIED_FOR_TOP_P if k < vocab and weights.is_cpu):
        order = logits.topk(k).indices
        if (weights.gather(1, order).sum(1, keepdim=True) >= mass).all():
            return order
    return logits.topk(vocab).indices
