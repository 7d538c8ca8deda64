"""SwiGLU blocks that keep two of their four wide activations for the backward pass."""

import copy
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from grpo_frontier.worker.model.linear import recomputable


@dataclass(frozen=True)
class SwiGlu:
    """The names of a block's three linear layers."""

    gate: str
    up: str
    down: str

    def forward(self, block: nn.Module, states: Tensor) -> Tensor:
        gate, up = getattr(block, self.gate)(states), getattr(block, self.up)(states)
        hidden = _Gated.apply(gate, up) if torch.is_grad_enabled() else _gated(gate, up)
        return getattr(block, self.down)(recomputable(hidden, _gated, gate, up))


def _gated(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate).mul_(up)


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _gated(gate, up)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(upstream * up, gate), _gated(gate, upstream)


def find(model: nn.Module) -> dict[str, SwiGlu]:
    found = {name: _recognise(block) for name, block in model.named_modules()}
    return {name: swiglu for name, swiglu in found.items() if swiglu}


def _recognise(block: nn.Module) -> SwiGlu | None:
    """With small layers in place of its own, and on values so large that any clamp would show."""
    layers = [name for name, child in block.named_children() if hasattr(child, "in_features")]
    if len(layers) != 3 or not all(key.startswith(tuple(layers)) for key in block.state_dict()):
        return None
    small = copy.copy(block)
    small._modules = dict(block._modules)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for name in layers:
            small.add_module(name, nn.Linear(8, 8))
        states = torch.randn(1, 3, 8) * torch.tensor([[0.1], [3.0], [1e4]])
    try:
        expected = type(block).forward(small, states)
        candidates = (SwiGlu(*order) for order in permutations(layers))
        return next(
            (x for x in candidates if torch.allclose(x.forward(small, states), expected)), None
        )
    except (RuntimeError, TypeError, ValueError):  # it takes or returns more, or has other sizes
        return None
