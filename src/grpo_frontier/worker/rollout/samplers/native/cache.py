"""The static KV cache: one pool of tokens, which holds each prompt once for its whole group."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from grpo_frontier.ops.transfer import send
from grpo_frontier.spec import sizing
from grpo_frontier.worker.model.attention import Call

_DTYPES = {"same": None, "bfloat16": torch.bfloat16, "float8": torch.float8_e4m3fn}


@dataclass(frozen=True)
class CachePartition:
    """How the pool is divided for groups of one size: first the rows' slots, then the prompts'."""

    group_size: int
    rows: int
    row_length: int
    prompts: int
    prompt_length: int

    @staticmethod
    def of(
        tokens: int, slots: int, group_size: int, row_length: int, prompt_length: int
    ) -> "CachePartition":
        """Smaller groups, as an evaluation has, get fewer rows and never more memory."""

        def groups(rows: int) -> int:
            return -(-rows // group_size)

        def fits(rows: int) -> bool:
            return rows * row_length + groups(rows) * prompt_length <= tokens

        rows = next(filter(fits, range(slots, 0, -1)))
        prompts = min(
            (tokens - rows * row_length) // prompt_length, sizing.prompt_slots(rows, group_size)
        )
        return CachePartition(group_size, rows, row_length, prompts, prompt_length)

    def of_row(self, slot: int, length: int) -> range:
        """Where the first tokens of a completion lie."""
        return range(slot * self.row_length, slot * self.row_length + length)

    def of_prompt(self, slot: int, length: int) -> range:
        start = self.rows * self.row_length + slot * self.prompt_length
        return range(start, start + length)


class KVCache:
    """Layers are allocated when they first call, since only then are their shapes known."""

    def __init__(self, tokens: int, dtype: str) -> None:
        self.discard = tokens  # the place that padding writes to, and that nothing reads
        self._dtype = _DTYPES[dtype]
        self.layers: list[list[Tensor]] = []  # keys and values, each [tokens + 1, kv heads, d]

    def write(self, layer: int, slot_mapping: Tensor, call: Call) -> list[Tensor]:
        """Store the call's keys and values. Returns the layer's whole pools."""
        states = [x[0].transpose(0, 1) for x in (call.key, call.value)]
        if layer == len(self.layers):
            # The cache starts as zeros, because a mask hides a stale number but not a NaN.
            self.layers.append(
                [x.new_zeros(self.discard + 1, *x.shape[1:], dtype=self._dtype) for x in states]
            )
        for pool, new in zip(self.layers[layer], states, strict=True):
            if pool.itemsize == 1:  # float8 has no infinity, and would round an outlier to NaN
                new = new.clamp(-(top := torch.finfo(pool.dtype).max), top)
            _indexable(pool).index_copy_(0, slot_mapping, _indexable(in_dtype(new, pool.dtype)))
        return self.layers[layer]

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        if not sources:
            return
        read, written = send(torch.tensor([sources, targets]), self.layers[0][0].device)
        for pool in (_indexable(pool) for layer in self.layers for pool in layer):
            pool.index_copy_(0, written, pool.index_select(0, read))


def in_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`to` would dispatch an operator even where it has nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _indexable(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
