"""A fixed sample of the trained weights, whose gradient an engine hands to the update probe."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor


class WeightSample:
    """About `size` weights: a share of each tensor, and at least one. With a size of 0, none."""

    def __init__(self, trained: Mapping[str, Tensor], size: int, device: torch.device) -> None:
        total = sum(weight.numel() for weight in trained.values())
        self._places = {
            name: _spread_over(weight, -(-size * weight.numel() // total), device)
            for name, weight in trained.items()
            if size and weight.numel()
        }
        self._sums = {name: at.new_zeros(len(at)).float() for name, at in self._places.items()}
        # How many weights each sampled one stands for.
        self.counts = self._joined(
            lambda name, at: torch.full((len(at),), trained[name].numel() / len(at))
        )

    def of(self, tensor_of: Callable[[str], Tensor]) -> Tensor:
        """The sampled elements of each parameter's tensor, end to end on the host."""
        return self._joined(lambda name, at: (t := tensor_of(name)).take(at.to(t.device)))

    def add_gradient(self, name: str, gradient: Tensor, factor: float | Tensor = 1.0) -> None:
        if name in self._places:
            self._sums[name] += gradient.detach().take(self._places[name]).float() * factor

    def take_gradient(self) -> Tensor:
        """The sum of what was added since the last call."""
        total = self._joined(lambda name, _: self._sums[name])
        for part in self._sums.values():
            part.zero_()
        return total

    @torch.no_grad()
    def _joined(self, part: Callable[[str, Tensor], Tensor]) -> Tensor:
        parts = [part(name, at).float() for name, at in self._places.items()]
        return torch.cat(parts).cpu() if parts else torch.empty(0)


def _spread_over(tensor: Tensor, most: int, device: torch.device) -> Tensor:
    """The flat indices of that many different elements, or of all."""
    count = tensor.numel()
    places = torch.arange(min(count, most), device=device)
    # The stride is a prime, so the sampled weights favour no row or column.
    return places * 2_654_435_761 % count if count > most else places
