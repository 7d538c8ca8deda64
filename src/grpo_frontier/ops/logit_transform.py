"""From a head's raw outputs to the logits that are sampled and scored."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class LogitTransform:
    """z = softcap · tanh(scale · raw / softcap) / temperature; without a cap, scale · raw / T."""

    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not 0 < value < float("inf"):
                raise ValueError(f"{name} must be a positive number, not {value}.")

    @property
    def inner(self) -> float:
        """The factor on raw outputs, before any tanh."""
        return self.scale / (self.softcap or self.temperature)

    @property
    def outer(self) -> float:
        """The factor after the tanh."""
        return self.softcap / self.temperature if self.softcap else 1.0

    def __call__(self, raw: Tensor) -> Tensor:
        """Logits in at least float32."""
        z = raw.to(wide(raw.dtype))
        z = z if self.inner == 1 else z * self.inner
        return z.tanh() * self.outer if self.softcap else z

    def apply_(self, raw: Tensor) -> Tensor:
        z = raw if self.inner == 1 else raw.mul_(self.inner)
        return z.tanh_().mul_(self.outer) if self.softcap else z

    def slope(self, z: Tensor) -> Tensor | float:
        """dz / d raw, at the logits z."""
        if self.softcap:
            return self.inner * self.outer * (1 - (z / self.outer).square())
        return self.inner


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type in which statistics and sums are kept."""
    return torch.promote_types(dtype, torch.float32)
