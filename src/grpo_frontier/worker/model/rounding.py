"""How much of training's change is lost when weights are saved in 16 bits."""

from dataclasses import dataclass

import torch
from torch import Tensor

_SAMPLE = 4096  # weights of each tensor
_NOTICEABLE = 0.05  # the saved change's error, relative to the change


def sample_of(tensor: Tensor) -> Tensor:
    """The same few elements of any tensor of that size, on the host."""
    return tensor.detach().take(spread_over(tensor, _SAMPLE)).cpu()


def spread_over(tensor: Tensor, most: int) -> Tensor:
    """The flat indices of that many different elements, or of all."""
    count = tensor.numel()
    places = torch.arange(min(count, most), device=tensor.device)
    # A prime, so that no row or column is favoured.
    return places * 2_654_435_761 % count if count > most else places


@dataclass
class Rounding:
    """Sums over all weights, estimated from a sample of each tensor."""

    moved: float = 0.0  # weights that training changed
    restored: float = 0.0  # of those, the ones that round back to where they began
    change: float = 0.0  # ‖Δ‖²
    error: float = 0.0  # ‖saved Δ − Δ‖²

    def add(self, start: Tensor, trained: Tensor, count: int) -> None:
        """Samples of a tensor of `count` weights: as it began, in its own dtype, and exactly."""
        share, saved, moved = count / len(start), trained.to(start.dtype), trained != start
        self.moved += share * float(moved.sum())
        self.restored += share * float((moved & (saved == start)).sum())
        self.change += share * float((trained.double() - start).square().sum())
        self.error += share * float((trained.double() - saved).square().sum())

    def add_change(self, weight: Tensor, change: Tensor) -> None:
        start = sample_of(weight)
        self.add(start, start.float() + sample_of(change), weight.numel())

    @property
    def relative_error(self) -> float:
        """0 if there is no loss to speak of."""
        noticeable = self.error > _NOTICEABLE**2 * self.change
        return (self.error / self.change) ** 0.5 if noticeable else 0.0

    def describe(self, dtype: str) -> str | None:
        if dtype == "float32" or not self.relative_error:
            return None
        return (
            f"Saving in {dtype} rounded away part of the training: "
            f"{self.restored / self.moved:.0%} of the weights that moved are saved unchanged, and "
            f"the saved change is off by {self.relative_error:.0%}."
        )
