"""16-bit linear layers for a CPU that has no instructions for their type."""

from torch import Tensor, nn

from grpo_frontier.ops.widening import WidenedProduct, needs_widening


def use_widened_linears(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and needs_widening(module.weight):
            module.__class__ = WidenedLinear


class WidenedLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        rows = WidenedProduct.apply(input.reshape(-1, self.in_features), self.weight, self.bias)
        return rows.view(*input.shape[:-1], self.out_features)
