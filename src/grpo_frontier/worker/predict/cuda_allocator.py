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
class _Piece:
    """Of a segment. Its neighbours are in the same segment."""

    pool: tuple[str, bool]
    address: int
    size: int
    is_free: bool = True
    before: "_Piece | None" = None
    after: "_Piece | None" = None


class CudaAllocator:
    def __init__(self, capacity: float = float("inf")) -> None:
        self.used = self.held = 0  # bytes: allocated, and reserved
        self.in_graphs = 0  # reserved for their pool
        self._capacity, self._addresses = capacity, itertools.count(step=2**48)
        self._pieces: dict[Block, _Piece] = {}
        self._free: dict[tuple[str, bool], list[_Piece]] = defaultdict(list)  # smallest first

    def allocate(self, block: Block) -> None:
        size = _rounded(max(block.nbytes, 1), _GRAIN)
        pool = block.stream, size <= _SMALL
        free = self._free[pool]
        index = bisect.bisect_left(free, (size, 0), key=_order)
        piece = free.pop(index) if index < len(free) else self._segment(pool, size)
        rest = piece.size - size
        if rest >= _GRAIN if size <= _SMALL else rest > _SMALL:
            tail = _Piece(pool, piece.address + size, rest, True, piece, piece.after)
            if piece.after:
                piece.after.before = tail
            piece.size, piece.after = size, tail
            bisect.insort(free, tail, key=_order)
        piece.is_free, self._pieces[block] = False, piece
        self.used += piece.size

    def free(self, block: Block) -> None:
        piece = self._pieces.pop(block)
        self.used -= piece.size
        free = self._free[piece.pool]
        for left, right in ((piece, piece.after), (piece.before, piece)):
            other = right if left is piece else left
            if left and right and other and other.is_free:
                del free[bisect.bisect_left(free, _order(other), key=_order)]
                left.size, left.after = left.size + right.size, right.after
                if right.after:
                    right.after.before = left
                piece = left
        piece.is_free = True
        bisect.insort(free, piece, key=_order)

    def release(self, only: str | None = None) -> None:
        """Only whole segments go back, and those of graphs only when their pool is named."""
        for (stream, _), free in self._free.items():
            if stream == only if only else stream != GRAPH_POOL:
                whole = sum(piece.size for piece in free if not (piece.before or piece.after))
                free[:] = [piece for piece in free if piece.before or piece.after]
                self.held -= whole
                self.in_graphs -= whole if stream == GRAPH_POOL else 0

    def _segment(self, pool: tuple[str, bool], size: int) -> _Piece:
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
        return _Piece(pool, next(self._addresses), size)


def _order(piece: _Piece) -> tuple[int, int]:
    return piece.size, piece.address


def _rounded(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
