"""The rules of torch's caching allocator for CUDA, with its default settings."""

import bisect
import itertools
from collections import defaultdict
from dataclasses import dataclass

from grpo_frontier.worker.predict.trace import GRAPH_POOL, Block

_MIB = 2**20
_GRAIN = 512
_SMALL, _MEDIUM = 1 * _MIB, 10 * _MIB  # requests up to the first have a pool of their own


class OutOfMemory(Exception):
    pass


@dataclass(slots=True, eq=False)
class _Extent:
    """Of a segment. Its neighbours are in the same segment."""

    pool: tuple[str, bool]
    address: int
    size: int
    is_free: bool = True
    before: "_Extent | None" = None
    after: "_Extent | None" = None


class CudaAllocator:
    def __init__(self, capacity: float = float("inf")) -> None:
        self.used = self.held = 0  # bytes: allocated, and reserved
        self.in_graphs = 0  # reserved for their pool
        self._capacity, self._addresses = capacity, itertools.count(step=2**48)
        self._extents: dict[Block, _Extent] = {}
        self._free: dict[tuple[str, bool], list[_Extent]] = defaultdict(list)  # smallest first

    def allocate(self, block: Block) -> None:
        size = _rounded(max(block.nbytes, 1), _GRAIN)
        pool = block.stream, size <= _SMALL
        free = self._free[pool]
        index = bisect.bisect_left(free, (size, 0), key=_order)
        extent = free.pop(index) if index < len(free) else self._segment(pool, size)
        rest = extent.size - size
        if rest >= _GRAIN if size <= _SMALL else rest > _SMALL:
            tail = _Extent(pool, extent.address + size, rest, True, extent, extent.after)
            if extent.after:
                extent.after.before = tail
            extent.size, extent.after = size, tail
            bisect.insort(free, tail, key=_order)
        extent.is_free, self._extents[block] = False, extent
        self.used += extent.size

    def free(self, block: Block) -> None:
        extent = self._extents.pop(block)
        self.used -= extent.size
        free = self._free[extent.pool]
        for left, right in ((extent, extent.after), (extent.before, extent)):
            other = right if left is extent else left
            if left and right and other and other.is_free:
                del free[bisect.bisect_left(free, _order(other), key=_order)]
                left.size, left.after = left.size + right.size, right.after
                if right.after:
                    right.after.before = left
                extent = left
        extent.is_free = True
        bisect.insort(free, extent, key=_order)

    def release(self, only: str | None = None) -> None:
        """Only whole segments go back, and those of graphs only when their pool is named."""
        for (stream, _), free in self._free.items():
            if stream == only if only else stream != GRAPH_POOL:
                whole = sum(extent.size for extent in free if not (extent.before or extent.after))
                free[:] = [extent for extent in free if extent.before or extent.after]
                self.held -= whole
                self.in_graphs -= whole if stream == GRAPH_POOL else 0

    def _segment(self, pool: tuple[str, bool], size: int) -> _Extent:
        if size <= _SMALL:
            size = 2 * _MIB
        else:
            size = 20 * _MIB if size < _MEDIUM else _rounded(size, 2 * _MIB)
        if self.held + size > self._capacity:
            self.release()
        if self.held + size > self._capacity:
            raise OutOfMemory
        self.held += size
        self.in_graphs += size if pool[0] == GRAPH_POOL else 0
        return _Extent(pool, next(self._addresses), size)


def _order(extent: _Extent) -> tuple[int, int]:
    return extent.size, extent.address


def _rounded(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
