"""Root-mean-square norms, as one operator in place of a model's eight."""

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
        if self.adds_one:
            return _rms_norm(states.float(), weight.float() + 1, self.eps).type_as(states)
        return _rms_norm(states, weight, self.eps)

    def forward(self, module: Any, states: Tensor) -> Tensor:
        return self(states, module.weight)


def _rms_norm(states: Tensor, weight: Tensor, eps: float) -> Tensor:
    if states.is_cpu and torch.is_grad_enabled():
        return _OnCpu.apply(states, weight, eps)
    return F.rms_norm(states, weight.shape, weight, eps)


class _OnCpu(torch.autograd.Function):
    """There torch has no fused kernel, and would keep the states in float32."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = states.to(torch.promote_types(states.dtype, torch.float32), copy=True)
        scale = wide.norm(dim=-1, keepdim=True).square_().div_(len(weight)).add_(eps).rsqrt_()
        ctx.save_for_backward(states, weight, scale)
        return wide.mul_(scale).mul_(weight).to(states.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, scale = ctx.saved_tensors
        normed, wide = states * scale, upstream.to(scale.dtype)
        along = wide * normed
        d_weight = along.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        weight = weight.to(scale.dtype)
        d_states = normed.mul_(-along.mul_(weight).mean(-1, keepdim=True)).addcmul_(wide, weight)
        return d_states.mul_(scale), d_weight, None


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
