"""Choosing each row's next token, with no random generator, and on a GPU with no host sync."""

import torch
from torch import Tensor

from grpo_frontier.spec import RolloutSpec
from grpo_frontier.worker.rollout.samplers.requests import NOISE_BITS

_TRIED_FOR_TOP_P = (256, 4096)


def choose(
    logits: Tensor, noise: Tensor, spec: RolloutSpec, inverse_temperature: Tensor | float = 1.0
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
    if spec.top_k or spec.top_p < 1:
        weights = _truncated(weights, logits, total, spec)
        kept = weights.sum(1, keepdim=True) / total

    cumulative = weights.cumsum(1) if logits.is_cuda else weights.cumsum_(1)
    level = noise * 2.0**-NOISE_BITS * cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, level, right=True).clamp(max=logits.shape[1] - 1)
    if logits.is_cuda:  # a parallel sum can rise, by rounding, at a token of no weight
        tokens = tokens.where(weights.gather(1, tokens) > 0, weights.argmax(1, keepdim=True))
    logp = (logits.gather(1, tokens) - largest) * inverse_temperature - total.log()
    return torch.stack([tokens.double(), logp, kept.expand_as(logp)], 2)


def _truncated(weights: Tensor, logits: Tensor, total: Tensor, spec: RolloutSpec) -> Tensor:
    vocab = weights.shape[1]
    k = min(spec.top_k or vocab, vocab)
    if k == vocab and spec.top_p == 1:
        return weights
    if k == vocab:
        order = _enough_of_the_top(weights, logits, spec.top_p * total)
    else:
        order = logits.argmax(1, keepdim=True) if k == 1 else logits.topk(k).indices
    top = weights.gather(1, order)
    if spec.top_p < 1:
        before = top.cumsum(1) - top
        top = top * (before < spec.top_p * (total if k == vocab else top.sum(1, keepdim=True)))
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
