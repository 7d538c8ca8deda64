"""Root-mean-square norms, as torch's one operator in place of a model's eight."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class Norm:
    eps: float
    adds_one: bool  # to its weight, in float32

    def __call__(self, states: Tensor, weight: Tensor) -> Tensor:
        if not self.adds_one:
            return F.rms_norm(states, weight.shape, weight, self.eps)
        wide = F.rms_norm(states.float(), weight.shape, weight.float() + 1, self.eps)
        return wide.type_as(states)

    def forward_of(self, module: Any) -> Callable[[Tensor], Tensor]:
        weight = module.weight
        return lambda states: self(states, weight)


def find(model: nn.Module) -> dict[str, Norm]:
    found: dict[str, Norm] = {}
    known: dict[tuple[type, float, torch.Size], Norm | None] = {}
    for name, module in model.named_modules():
        eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
        if not isinstance(eps, float) or list(module.state_dict()) != ["weight"]:
            continue
        weight = module.get_parameter("weight")
        if (kind := (type(module), eps, weight.shape)) not in known:
            known[kind] = _recognise(module, eps, weight)
        if norm := known[kind]:
            found[name] = norm
    return found


def _recognise(module: nn.Module, eps: float, like: Tensor) -> Norm | None:
    """In float32, with an uneven weight, and on states so small that `eps` counts."""
    generator = torch.Generator().manual_seed(0)
    weight, *rows = torch.randn(4, *like.shape, generator=generator).to(like.device)
    states = (torch.stack(rows)[None] + 1) * eps**0.5
    try:
        expected = torch.func.functional_call(module, {"weight": weight}, states)
    except (RuntimeError, TypeError, ValueError):
        return None
    candidates = (Norm(eps, adds_one) for adds_one in (False, True) if like.ndim == 1)
    return next((n for n in candidates if torch.allclose(n(states, weight), expected, 1e-4)), None)
