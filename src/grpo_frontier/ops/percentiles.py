"""Exact quantiles at any size. `torch.quantile` refuses large inputs, and sorting triples them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from grpo_frontier.ops.logit_transform import wide

_DIGIT_BITS = 11
_SMALL = 2**12  # values few enough to sort


def quantiles(
    values: Tensor, qs: float | Sequence[float] | Tensor, mask: Tensor | None = None
) -> Tensor:
    """`numpy.quantile(values[mask], qs)`: over all elements, linearly interpolated.

    `mask` broadcasts to `values`, and is true or non-zero for what counts. The result has the shape
    of `qs`, is at least float32, and holds no graph. A NaN that counts makes every quantile NaN.
    The input is read a block at a time, and never copied whole.
    """
    levels = torch.as_tensor(qs, dtype=torch.float64)
    if not ((levels >= 0) & (levels <= 1)).all():
        raise ValueError(f"Quantiles must lie between 0 and 1, not {levels.tolist()}.")
    dtype = wide(values.dtype) if values.is_floating_point() else torch.float64
    values = torch.atleast_1d(values.detach())
    mask = None if mask is None else mask.expand_as(values)
    size = min(max(_SMALL, values.numel() // 32), 2**24 if values.is_cuda else 2**18)

    def blocks() -> Iterator[Tensor]:
        return (block.to(dtype) for block in _blocks(values, mask, size))

    count = nans = 0
    for block in blocks():
        count, nans = count + len(block), nans + int(block.isnan().sum())
    if not count:
        raise ValueError("There are no values to take a quantile of.")
    if nans:
        return torch.full(levels.shape, math.nan, dtype=dtype, device=values.device)

    places = [level * (count - 1) for level in levels.flatten().tolist()]
    ranks = sorted({rounded(place) for place in places for rounded in (math.floor, math.ceil)})
    if count <= _SMALL:
        found = torch.cat(list(blocks())).sort().values[ranks].tolist()
    else:
        found = _select(values, mask, size, dtype, ranks)
    ranked = dict(zip(ranks, found, strict=True))
    results = [_between(ranked[math.floor(p)], ranked[math.ceil(p)], p % 1) for p in places]
    return torch.tensor(results, dtype=dtype, device=values.device).reshape(levels.shape)


def _between(low: float, high: float, share: float) -> float:
    if low == high:
        return low
    return low + (high - low) * share if share < 0.5 else high - (high - low) * (1 - share)


def _blocks(values: Tensor, mask: Tensor | None, size: int) -> Iterator[Tensor]:
    """The values that count, flat, at most `size` at a time, whatever their strides."""
    if values.numel() <= size:
        yield values.flatten() if mask is None else values[mask.bool()]
        return
    dim = next(dim for dim, length in enumerate(values.shape) if length > 1)
    step = max(1, size * values.shape[dim] // values.numel())
    pieces = values.split(step, dim)
    masks = [None] * len(pieces) if mask is None else mask.split(step, dim)
    for piece, piece_mask in zip(pieces, masks, strict=True):
        yield from _blocks(piece, piece_mask, size)


def _select(
    values: Tensor, mask: Tensor | None, size: int, dtype: torch.dtype, ranks: list[int]
) -> list[float]:
    """Radix selection: each pass counts the next digit of the values that match a rank so far."""
    integer = torch.int32 if dtype == torch.float32 else torch.int64
    sign = dtype.itemsize * 8 - 1

    def flip(bits: Tensor) -> Tensor:
        """Floats' bits as integers in the same order, and back."""
        return bits ^ ((bits >> sign) & (2**sign - 1))

    # For each rank: its leading bits, and its rank among the values that share them.
    known = [(0, rank) for rank in ranks]
    unknown = sign + 1
    while unknown:
        first, width = unknown > sign, min(_DIGIT_BITS, unknown)
        unknown -= width
        offset = 2 ** (width - 1) if first else 0  # the first digit is signed
        counts: dict[int, Tensor] = defaultdict(
            lambda bins=2**width: values.new_zeros(bins, dtype=torch.int64)  # type: ignore[misc]
        )
        for block in _blocks(values, mask, size):
            leading = flip(block.to(dtype).contiguous().view(integer)) >> unknown
            above = leading >> width
            for prefix in {prefix for prefix, _ in known}:
                digits = leading + offset if first else leading[above == prefix] & (2**width - 1)
                counts[prefix] += torch.bincount(digits, minlength=2**width)
        for i, (prefix, rank) in enumerate(known):
            through = counts[prefix].cumsum(0)
            digit = int((through <= rank).sum())
            below = int(through[digit - 1]) if digit else 0
            known[i] = ((prefix << width) + digit - offset, rank - below)
    return flip(torch.tensor([key for key, _ in known], dtype=integer)).view(dtype).tolist()
