"""16-bit products for a CPU that has no instructions for their type.

There torch's 16-bit products are several times slower than float32's. These keep their
weights, activations and gradients in 16 bits, and widen a few rows at a time to multiply them.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from grpo_frontier.ops import matmul

_TILE_ELEMENTS = 2**19  # of a weight in float32 at once
_INSTRUCTIONS = {  # on x86, then on ARM
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
}


def needs_widening(tensor: Tensor) -> bool:
    if not tensor.is_cpu or tensor.dtype not in _INSTRUCTIONS:
        return False
    if torch.backends.cpu.get_cpu_capability() == "AVX2":  # as ATEN_CPU_CAPABILITY may ask
        return True
    return not any(map(torch.cpu.get_capabilities().get, _INSTRUCTIONS[tensor.dtype]))


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` of rows [N, H], widened where that is needed."""
    product = WidenedProduct.apply if needs_widening(weight) else F.linear
    return product(inputs, weight, bias)


class WidenedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        wide, outputs = inputs.float(), inputs.new_empty(len(inputs), len(weight))
        for tile in _tiles(weight):
            product = matmul.times_transposed(wide, weight[tile].float())
            outputs[:, tile] = product if bias is None else product + bias[tile]
        return outputs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), wide = ctx.saved_tensors, upstream.float()
        d_inputs = d_weight = None
        if ctx.needs_input_grad[0]:
            d_inputs = wide.new_zeros(len(wide), weight.shape[1])
            for tile in _tiles(weight):
                matmul.add_product_(d_inputs, wide[:, tile], weight[tile].float())
        if ctx.needs_input_grad[1]:
            d_weight, inputs = torch.empty_like(weight), inputs.float()
            for tile in _tiles(weight):
                d_weight[tile] = matmul.product(wide[:, tile].T, inputs)
        return d_inputs, d_weight, wide.sum(0) if ctx.needs_input_grad[2] else None


def _tiles(weight: Tensor) -> Iterator[slice]:
    rows = max(1, _TILE_ELEMENTS // weight.shape[1])
    return (slice(start, start + rows) for start in range(0, len(weight), rows))
