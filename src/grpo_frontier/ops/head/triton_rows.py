"""The two passes of `rows` as Triton kernels: one program per row, one read of the logits each.

The buffer may be float32, bfloat16 or float16. It keeps its raw outputs until the gradient
replaces them, and all arithmetic is float32.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpo_frontier.ops.entropy import LOG_FLOOR
from grpo_frontier.ops.head.rows import RowStats
from grpo_frontier.ops.logit_transform import LogitTransform

BLOCK = 8192
WARPS = 16


@triton.jit
def _logits(raw: tl.tensor, inner: tl.tensor, outer: tl.tensor, CAPPED: tl.constexpr) -> tl.tensor:
    z = raw.to(tl.float32) * inner
    if CAPPED:
        # tanh from exp, which the interpreter also has; near 0 that cancels, so take the series.
        decay = tl.exp(-2 * tl.abs(z))
        far = tl.where(z < 0, -1.0, 1.0) * (1 - decay) / (1 + decay)
        small = tl.minimum(tl.maximum(z, -1.0), 1.0)
        s = small * small
        near = small * (1 + s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835)))))
        z = outer * tl.where(tl.abs(z) < 0.25, near, far)
    return z


@triton.jit
def statistics_kernel(
    buffer: tl.tensor,
    shift_out: tl.tensor,
    log_sum_out: tl.tensor,
    entropy_out: tl.tensor,
    inner: tl.tensor,
    outer: tl.tensor,
    VOCAB: tl.constexpr,
    FLOOR: tl.constexpr,
    CAPPED: tl.constexpr,
    ENTROPY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    shift = tl.full((), -1e30, tl.float32)
    total = tl.zeros((), tl.float32)  # Σ exp(z − shift)
    weighted = tl.zeros((), tl.float32)  # Σ exp(z − shift) · (z − shift)
    for start in range(0, VOCAB, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < VOCAB
        raw = tl.load(buffer + row * VOCAB + columns, mask=inside, other=0.0)
        z = tl.where(inside, _logits(raw, inner, outer, CAPPED), -1e30)
        raised = tl.maximum(shift, tl.max(z, 0))
        drop = tl.maximum(shift - raised, FLOOR)
        shifted = tl.where(z - raised < FLOOR, FLOOR, z - raised)  # unlike maximum, keeps a NaN
        exps = tl.exp(shifted)
        if ENTROPY:
            weighted = tl.exp(drop) * (weighted + drop * total) + tl.sum(exps * shifted, 0)
        total = tl.exp(drop) * total + tl.sum(exps, 0)
        shift = raised
    tl.store(shift_out + row, shift)
    tl.store(log_sum_out + row, tl.log(total))
    if ENTROPY:
        tl.store(entropy_out + row, tl.log(total) - weighted / total)


@triton.jit
def gradient_kernel(
    buffer: tl.tensor,
    shift: tl.tensor,
    log_sum: tl.tensor,
    entropy: tl.tensor,
    d_log_sum: tl.tensor,
    d_entropy: tl.tensor,
    inner: tl.tensor,
    outer: tl.tensor,
    VOCAB: tl.constexpr,
    FLOOR: tl.constexpr,
    CAPPED: tl.constexpr,
    ENTROPY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < VOCAB
    places = buffer + row * VOCAB + columns
    z = _logits(tl.load(places, mask=inside, other=0.0), inner, outer, CAPPED)
    shifted = tl.where(inside, z - tl.load(shift + row), FLOOR)
    logp = tl.maximum(shifted, FLOOR) - tl.load(log_sum + row)
    gradient = tl.exp(logp) * inner
    if CAPPED:
        gradient *= outer * (1 - (z / outer) * (z / outer))
    if ENTROPY:
        surprise = logp + tl.load(entropy + row)
        gradient *= tl.load(d_log_sum + row) - tl.load(d_entropy + row) * surprise
    else:
        gradient *= tl.load(d_log_sum + row)
    tl.store(places, gradient.to(buffer.dtype.element_ty), mask=inside)


def statistics(buffer: Tensor, transform: LogitTransform, with_entropy: bool) -> RowStats:
    shift, log_sum, entropy = (buffer.new_zeros(len(buffer), dtype=torch.float32) for _ in range(3))
    with torch.cuda.device_of(buffer):
        statistics_kernel[(len(buffer),)](
            buffer, shift, log_sum, entropy, **_settings(buffer, transform, with_entropy)
        )
    return RowStats(shift, log_sum, entropy)


def gradient_(
    buffer: Tensor,
    transform: LogitTransform,
    stats: RowStats,
    d_log_sum: Tensor,
    d_entropy: Tensor | None,
) -> None:
    with torch.cuda.device_of(buffer):
        gradient_kernel[(len(buffer), triton.cdiv(buffer.shape[1], BLOCK))](
            buffer,
            stats.shift,
            stats.log_sum,
            stats.entropy,
            d_log_sum.contiguous(),
            (d_log_sum if d_entropy is None else d_entropy).contiguous(),
            **_settings(buffer, transform, d_entropy is not None),
        )


def _settings(buffer: Tensor, transform: LogitTransform, entropy: bool) -> dict[str, float]:
    return {
        "inner": float(transform.inner),
        "outer": float(transform.outer),
        "VOCAB": buffer.shape[1],
        "FLOOR": LOG_FLOOR,
        "CAPPED": bool(transform.softcap),
        "ENTROPY": entropy,
        "BLOCK": BLOCK,
        "num_warps": WARPS,
    }
