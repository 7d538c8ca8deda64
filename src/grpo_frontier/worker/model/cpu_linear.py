"""Float32 linear layers that take a CPU's fastest kernels, forward and backward."""

from typing import Any

import torch
from torch import Tensor, nn

from grpo_frontier.ops import matmul


def use_cpu_linears(model: nn.Module) -> None:
    for module in model.modules():
        if (
            type(module) is nn.Linear
            and module.weight.is_cpu
            and module.weight.dtype == torch.float32
        ):
            module.__class__ = CpuLinear


class CpuLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, self.in_features)
        if not torch.is_grad_enabled():
            output = matmul.times_transposed(rows, self.weight).contiguous()
        elif matmul.prefers_onednn(self.weight):
            output = _Product.apply(rows, self.weight)
        else:
            return super().forward(input)
        if self.bias is not None:
            output += self.bias
        return output.view(*input.shape[:-1], self.out_features)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        return matmul.product(rows, weight.T)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, Tensor | None]:
        rows, weight = ctx.saved_tensors
        d_rows = matmul.product(upstream, weight) if ctx.needs_input_grad[0] else None
        return d_rows, matmul.product(upstream.T, rows) if ctx.needs_input_grad[1] else None
