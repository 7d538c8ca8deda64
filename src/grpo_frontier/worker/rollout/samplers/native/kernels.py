"""Attention over one part of the cache, with the log-sum-exp by which two parts are joined.

A kernel takes queries [B, M, kv heads, heads to each, d], and keys and values [B, S, kv heads, d].
It returns an output in the shape of the queries, and a log-sum-exp without their last dimension.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from grpo_frontier.worker.model import varlen

_HIDDEN = -30_000.0  # finite, so that a part of which nothing is visible gets no weight, not NaN
_MASK_ALIGNMENT = 16  # of a row, for CUDA's memory-efficient kernel


class Window(NamedTuple):
    """A model's sliding window."""

    size: int
    newest: Tensor  # [B, M]: where each query's own token lies, counted from the first key
    slot_length: int = 2**31  # after so many tokens, a slot is filled again from its start


@dataclass
class Reach:
    """Which of its S keys each of the B entries sees. What follows from it serves every layer."""

    span: int
    stop: Tensor
    window: Window | None = None
    _masks: dict[tuple[torch.dtype, int], Tensor] = field(default_factory=dict)
    _offsets: dict[int, Tensor] = field(default_factory=dict)

    def mask(self, dtype: torch.dtype, heads: int = 1) -> Tensor:
        """[B, 1, 1, S], or with a window [B, 1, M × heads, S]."""
        if (dtype, heads) not in self._masks:
            keys = torch.arange(self.span + -self.span % _MASK_ALIGNMENT, device=self.stop.device)
            hidden = keys >= self.stop[:, None, None]
            if self.window:
                size, newest, slot_length = self.window
                age = (newest.repeat_interleave(heads, 1)[..., None] - keys) % slot_length
                hidden = hidden | (age >= size)
            mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, _HIDDEN)
            self._masks[dtype, heads] = mask[:, None, :, : self.span]
        return self._masks[dtype, heads]

    @cached_property
    def lengths(self) -> Tensor:
        return self.stop.int()

    def offsets(self, stride: int) -> Tensor:
        if stride not in self._offsets:
            ends = (len(self.stop) + 1) * stride
            self._offsets[stride] = torch.arange(
                0, ends, stride, dtype=torch.int32, device=self.stop.device
            )
        return self._offsets[stride]


Kernel = Callable[[Tensor, Tensor, Tensor, Reach, float], tuple[Tensor, Tensor]]


def flash(
    query: Tensor, key: Tensor, value: Tensor, reach: Reach, scale: float
) -> tuple[Tensor, Tensor]:
    from torch.nn.attention.varlen import AuxRequest

    if reach.window:
        raise ValueError("it takes no sliding window here")
    count, queries, span = *query.shape[:2], key.shape[1]
    slot = key.stride(0) // key.stride(1) if count > 1 else span
    tokens = (count - 1) * slot + span
    key, value = (x.as_strided((tokens, *x.shape[2:]), x.stride()[1:]) for x in (key, value))
    output, lse = varlen.kernel()(
        query.flatten(2, 3).flatten(0, 1),
        key,
        value,
        reach.offsets(queries),
        reach.offsets(slot),
        queries,
        span,
        return_aux=AuxRequest(lse=True),
        scale=scale,
        enable_gqa=True,
        seqused_k=reach.lengths,
    )
    return output.view(query.shape), lse.T.reshape(query.shape[:-1])


def memory_efficient(
    query: Tensor, key: Tensor, value: Tensor, reach: Reach, scale: float
) -> tuple[Tensor, Tensor]:
    rows = _by_kv_head(query)
    mask = reach.mask(query.dtype, query.shape[3]).expand(*rows.shape[:3], -1)
    output, lse, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(
        rows, key.transpose(1, 2), value.transpose(1, 2), mask, True, scale=scale
    )
    return _by_query(output, query), _by_query(lse[:, :, : rows.shape[2]], query)


def flash_on_cpu(
    query: Tensor, key: Tensor, value: Tensor, reach: Reach, scale: float
) -> tuple[Tensor, Tensor]:
    is_single = query.shape[1] == 1  # or moving heads among the queries would take a copy
    results = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        _by_kv_head(query) if is_single else query.flatten(2, 3).transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        attn_mask=reach.mask(query.dtype),
        scale=scale,
    )
    output, lse = (
        _by_query(x, query) if is_single else x.transpose(1, 2).unflatten(2, query.shape[2:4])
        for x in results
    )
    return output, lse


def plain(
    query: Tensor, key: Tensor, value: Tensor, reach: Reach, scale: float
) -> tuple[Tensor, Tensor]:
    scores = _by_kv_head(query).float() @ key.float().permute(0, 2, 3, 1)
    scores = torch.add(reach.mask(torch.float32, query.shape[3]), scores, alpha=scale)
    output = (scores.softmax(-1) @ value.float().transpose(1, 2)).to(query.dtype)
    return _by_query(output, query), _by_query(scores.logsumexp(-1), query)


def _by_kv_head(query: Tensor) -> Tensor:
    """The heads that share a KV head become its queries, so the cache is read once."""
    return query.transpose(1, 2).flatten(2, 3)


def _by_query(result: Tensor, query: Tensor) -> Tensor:
    return result.unflatten(2, (query.shape[1], -1)).transpose(1, 2)


# The kernel for a device, a type, [kv heads, heads to each, d], a value's size, and any window.
ChooseKernel = Callable[[torch.device, torch.dtype, tuple[int, ...], int, bool], Kernel]
CANDIDATES: dict[str, tuple[Kernel, ...]] = {
    "cuda": (flash, memory_efficient),
    "cpu": (flash_on_cpu,),
}


@cache
def kernel_for(
    device: torch.device,
    dtype: torch.dtype,
    heads: tuple[int, ...],
    value_size: int,
    windowed: bool,
) -> Kernel:
    """The first that agrees with `plain` here. `heads` is [kv heads, heads to each, d]."""
    some = partial(varlen.some_states, dtype=dtype, device=device)
    key, value = (some(3, 1030, heads[0], size) for size in (heads[2], value_size))

    def results(kernel: Kernel) -> list[Tensor]:
        found: list[Tensor] = []
        for span, queries in product((21, 1021), (1, 3)):  # a kernel may split a long span
            stop = torch.tensor([span, 1, 8], device=device)
            inputs = some(3, queries, *heads), key[:, :span], value[:, :span]
            newest = stop[:, None] - 1 + torch.arange(queries, device=device)
            reach = Reach(span, stop, Window(5, newest) if windowed else None)
            found += kernel(*inputs, reach, 0.8 * heads[2] ** -0.5)
        return found

    expected = results(plain)
    right = (k for k in CANDIDATES[device.type] if varlen.agrees(partial(results, k), expected))
    return next(right, plain)


def recording(choose: ChooseKernel, names: set[str]) -> ChooseKernel:
    """The same choice, which also adds each kernel's name to `names`."""

    def chosen(*given: Any) -> Kernel:
        kernel = choose(*given)
        names.add(kernel.__name__)
        return kernel

    return chosen
