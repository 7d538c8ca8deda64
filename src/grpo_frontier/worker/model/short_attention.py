"""16-bit attention among few tokens as plain products, where a CPU's flash kernel is slower.

That kernel multiplies with MKL. As there, scores are float32, and are not kept for the gradient.
"""

from typing import Any

import torch
from torch import Tensor

from grpo_frontier.ops import matmul

_MOST_SCORES = 2**21  # more would not stay in a CPU's cache


def suits(query: Tensor, key: Tensor) -> bool:
    scores = query.shape[1] * query.shape[2] * key.shape[2]
    return query.dtype == torch.bfloat16 and matmul.mkl_is_slow(query) and scores <= _MOST_SCORES


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Any, scale: float | None) -> Tensor:
    """Of [1, heads, T, d]. The heads that share a KV head become its queries."""
    if mask is None:
        mask = query.new_full((query.shape[2],) * 2, -torch.inf).triu_(1)
    rows, scale = query[0].reshape(key.shape[1], -1, key.shape[3]), scale or key.shape[3] ** -0.5
    output = _Attention.apply(rows, key[0].contiguous(), value[0].contiguous(), mask, scale)
    return output.view(*query.shape[:3], -1)


def _weights(rows: Tensor, key: Tensor, mask: Tensor, scale: float) -> Tensor:
    scores = rows.float() @ key.float().mul_(scale).mT
    scores.view(-1, *mask.shape).add_(mask.float())
    return scores.softmax(-1)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float
    ) -> Tensor:
        ctx.save_for_backward(rows, key, value, mask)
        ctx.scale = scale
        return _weights(rows, key, mask, scale).to(value.dtype) @ value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (rows, key, value, mask), upstream = ctx.saved_tensors, upstream.contiguous()
        weights = _weights(rows, key, mask, ctx.scale)
        d_value = weights.to(value.dtype).mT @ upstream
        d_scores = (upstream @ value.mT).float().mul_(weights)
        d_scores.addcmul_(weights, d_scores.sum(-1, keepdim=True), value=-1)
        d_scores = d_scores.to(key.dtype)
        d_rows, d_key = (d_scores @ key).mul_(ctx.scale), (d_scores.mT @ rows).mul_(ctx.scale)
        return d_rows, d_key, d_value, None, None
