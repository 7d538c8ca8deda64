"""Rounding float32 values into fewer bits, to the nearest value or stochastically."""

import math
import random

import torch
from torch import Tensor

PERIOD = 262_139  # draws for each update: a prime, so that no row or column repeats them
_EXPONENT = 0x7F80_0000  # a float32's bits for it


class Draws:
    """Uniform numbers in [0, 1) that follow from the seed, the update and an element's index.

    So they are the same after a resume, on any device, and however the state is cut into parts.
    Drawing one for every weight would take longer than the update, so weights that lie far apart
    share one. Each weight's draws are still uniform, and independent from update to update.
    """

    def __init__(self, seed: str, bits: int) -> None:
        self._seed, self._bits = seed, bits
        self._update, self._table = -1, torch.empty(0)

    def table(self, update: int, device: torch.device) -> Tensor:
        """The draw of element i is at i modulo `PERIOD`."""
        if update != self._update:
            seed = random.Random(f"{self._seed}/{update}").getrandbits(32)
            generator = torch.Generator().manual_seed(seed)
            whole = torch.randint(2**self._bits, (PERIOD,), generator=generator)
            self._update, self._table = update, whole.float().div_(2**self._bits).to(device)
        return self._table

    def like(self, values: Tensor, update: int, first: int) -> Tensor:
        """For flat values whose first has that index."""
        start = first % PERIOD
        stop = start + len(values)
        if stop > len(self.table(update, values.device)):
            self._table = self._table[:PERIOD].repeat(-(-stop // PERIOD))
        return self._table[start:stop]


class Rounding:
    """How 16-bit weights take the float32 values that a rule has computed for them."""

    def store(self, weights: Tensor, values: Tensor, update: int, first: int) -> None:
        """Both are flat, and `values` may be overwritten. `first` is the first weight's index."""
        weights.copy_(values)

    def take_metrics(self) -> dict[str, float]:
        return {}


class Nearest(Rounding):
    """Loses any change under half the gap between two neighbours, and counts what it loses."""

    _STRIDE = 61  # one weight in this many is counted

    def __init__(self) -> None:
        self._sums: list[Tensor] = []

    def store(self, weights: Tensor, values: Tensor, update: int, first: int) -> None:
        counted = slice(-first % self._STRIDE, None, self._STRIDE)
        before = weights[counted].float()
        weights.copy_(values)
        meant, made = values[counted] - before, weights[counted] - before
        self._sums.append(torch.stack([made.dot(meant), meant.dot(meant)]))

    def take_metrics(self) -> dict[str, float]:
        sums, self._sums = self._sums, []
        made, meant = torch.stack(sums).double().sum(0).tolist() if sums else (0.0, 0.0)
        return {"update/rounded_away_share": max(0.0, 1 - made / meant)} if meant else {}


class Stochastic(Rounding):
    """Picks each of the two neighbours the more often the nearer it is, so the mean is exact."""

    def __init__(self, seed: int, dtype: torch.dtype) -> None:
        kind = torch.finfo(dtype)
        self._eps = kind.eps
        # Subnormal numbers are evenly spaced. A gap that is subnormal in float32 may be flushed.
        self._least_gap = max(kind.tiny * kind.eps, torch.finfo(torch.float32).tiny)
        # No finer than float32 can add: a sum that rounded up would move an unchanged weight.
        self._draws = Draws(f"{seed}/weights", bits=23 + round(math.log2(kind.eps)))

    def store(self, weights: Tensor, values: Tensor, update: int, first: int) -> None:
        power = (values.view(torch.int32) & _EXPONENT).view(torch.float32)
        gap = power.mul_(self._eps).clamp_(min=self._least_gap)
        draws = self._draws.like(values, update, first)
        weights.copy_(torch.addcdiv(draws, values, gap, out=values).floor_().mul_(gap))
