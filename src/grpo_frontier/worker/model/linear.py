"""Linear layers, with or without LoRA, as one node of the graph that takes the fastest kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from grpo_frontier.ops import matmul, widening
from grpo_frontier.worker.model.lora import TRAINED, lone_loras

_RECOMPUTE = "_recompute"


@dataclass(frozen=True)
class _Recompute:
    function: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]


def recomputable(states: Tensor, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """A layer that takes `states` saves those inputs, which are saved anyway, in their place."""
    setattr(states, _RECOMPUTE, _Recompute(function, inputs))
    return states


def use_our_linears(model: nn.Module, with_adapters: bool) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = WidenedLinear if widening.needs_widening(module.weight) else Linear
    for layer in lone_loras(model).values() if with_adapters else ():
        if type(layer.base_layer) is Linear:
            layer.forward = partial(_adapted, layer)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return _apply(input, self.weight, self.bias)


class WidenedLinear(nn.Linear):
    """16 bits on a CPU without instructions for them. Layers of other classes stay slow there."""

    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, self.in_features)
        rows = widening.WidenedProduct.apply(rows, self.weight, self.bias)
        return rows.view(*input.shape[:-1], self.out_features)


def _adapted(layer: Any, states: Tensor) -> Tensor:
    """Without PEFT's casts, and its passes over the output to scale and to add."""
    if layer.active_adapters != [TRAINED]:
        return type(layer).forward(layer, states)
    base, down, up = layer.base_layer, layer.lora_A[TRAINED], layer.lora_B[TRAINED]
    return _apply(states, base.weight, base.bias, down.weight, up.weight, layer.scaling[TRAINED])


def _apply(states: Tensor, *weights: Any) -> Tensor:
    rows = states.reshape(-1, states.shape[-1])
    if torch.is_grad_enabled():
        output = _Product.apply(getattr(states, _RECOMPUTE, None), rows, *weights)
    else:
        output, _ = _product(rows, *weights)
    return output.view(*states.shape[:-1], output.shape[1])


def _product(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    down: Any = None,
    up: Any = None,
    scaling: float = 1.0,
) -> tuple[Tensor, Tensor | None]:
    """rows · (weight + scaling · up · down)ᵀ + bias, and rows · downᵀ."""
    output = times_weight(rows, weight, bias)
    if down is None:
        return output, None
    inner = matmul.product(rows, down.T)
    return output.addmm_(inner, up.T, alpha=scaling), inner


def times_weight(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` outside autograd, for a plain or a packed weight."""
    if rows.is_cuda or not (weight.is_mkldnn or weight.dtype == torch.float32):
        return F.linear(rows, weight, bias)
    output = matmul.times_transposed(rows, weight).contiguous()
    return output if bias is None else output.add_(bias)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, again: _Recompute | None, rows: Tensor, *weights: Any) -> Tensor:
        output, inner = _product(rows, *weights)
        weight, _, down, up, ctx.scaling = (*weights, None, None, None)[:5]
        ctx.function = again.function if again else None
        inputs = again.inputs if again else (rows,)
        needs_rows = any(ctx.needs_input_grad[2:])
        ctx.save_for_backward(weight, down, up, inner, *(inputs if needs_rows else ()))
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        weight, down, up, inner, *inputs = ctx.saved_tensors
        _, to_rows, to_weight, to_bias, *to_adapter = ctx.needs_input_grad
        rows: Any = inputs[0] if inputs else None
        if inputs and ctx.function:
            rows = ctx.function(*inputs).flatten(0, -2)
        d_rows = matmul.product(upstream, weight) if to_rows else None
        d_weight = matmul.product(upstream.T, rows) if to_weight else None
        found = [None, d_rows, d_weight, upstream.sum(0) if to_bias else None]
        if down is None:
            return tuple(found)
        d_inner = matmul.product(upstream, up).mul_(ctx.scaling)
        if d_rows is not None:
            d_rows.addmm_(d_inner, down)
        if not any(to_adapter):
            return *found, None, None, None
        # A kernel is faster with the rank as its rows.
        d_up = matmul.product(inner.T, upstream).T.contiguous().mul_(ctx.scaling)
        return *found, matmul.product(d_inner.T, rows), d_up, None
