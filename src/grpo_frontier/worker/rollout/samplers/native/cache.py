"""The static KV cache: one pool of tokens, which holds each prompt once for its whole group."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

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
        wanted = sizing.prompt_slots(slots, group_size)
        prompts = min((tokens - rows * row_length) // prompt_length, wanted)
        return CachePartition(group_size, rows, row_length, prompts, prompt_length)

    @staticmethod
    def all_of(
        tokens: int, slots: int, group_size: int, row_length: int, prompt_length: int
    ) -> list["CachePartition"]:
        """From the most rows to the longest. There are few, since each needs graphs of its own."""
        found = [CachePartition.of(tokens, slots, group_size, row_length, prompt_length)]
        while found[0].rows < slots and (row_length := row_length * 3 // 4) >= sizing.SHORTEST_SLOT:
            shorter = CachePartition.of(tokens, slots, group_size, row_length, prompt_length)
            if shorter.rows > found[0].rows:
                found.insert(0, shorter)
        return found

    def of_row(self, slot: int, length: int) -> range:
        """Where the first tokens of a completion lie."""
        return range(slot * self.row_length, slot * self.row_length + length)

    def of_newest(self, slot: int, length: int) -> int:
        """Under a window, a completion that has filled its slot overwrites its oldest token."""
        return slot * self.row_length + (length - 1) % self.row_length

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
            _indexable(pool).index_copy_(0, slot_mapping, _indexable(self._narrowed(new)))
        return self.layers[layer]

    def as_stored(self, states: Tensor) -> Tensor:
        """Rounded as the cache holds them, so that no result depends on when a token entered it."""
        return in_dtype(self._narrowed(states), states.dtype)

    def copy(self, copies: Sequence[tuple[range, range]]) -> None:
        """From the first places of each pair to the second. All are read before any is written."""
        if not copies:
            return
        places = [list(chain.from_iterable(ranges)) for ranges in zip(*copies, strict=True)]
        sources, targets = send(torch.tensor(places), self.layers[0][0].device)
        for pool in (_indexable(pool) for layer in self.layers for pool in layer):
            pool.index_copy_(0, targets, pool.index_select(0, sources))

    def _narrowed(self, states: Tensor) -> Tensor:
        dtype = self._dtype or states.dtype
        if dtype.itemsize == 1:  # float8 has no infinity, and would round an outlier to NaN
            states = states.clamp(-(top := torch.finfo(dtype).max), top)
        return in_dtype(states, dtype)


def read(pool: Tensor, places: Tensor, dtype: torch.dtype) -> Tensor:
    """[1, kv heads, tokens, d]"""
    states = _indexable(pool).index_select(0, places).view(pool.dtype)
    return in_dtype(states, dtype).transpose(0, 1)[None]


def in_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`to` would dispatch an operator even where it has nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _indexable(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
