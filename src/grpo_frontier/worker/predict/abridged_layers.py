"""A pass that leaves out the model's middle layers.

Without a gradient, and in a split pass, a layer keeps at most its input and leaves at most its
gradients. So among layers that are alike, the first and last few reach the peak of all.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from grpo_frontier.worker.model.fused_layers import Prepared
from grpo_frontier.worker.model.split import layers_of
from grpo_frontier.worker.predict.work import Work

_AT_EACH_END = 2


class FewLayers:
    def __init__(self, model: Any, work: Work, may_skip: bool) -> None:
        self._layers, self._work = list(layers_of(model)), work
        shapes = {tuple(weight.shape for weight in x.parameters()) for x in self._layers}
        kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
        are_alike = may_skip and len(shapes) == 1 and len(kinds) <= 1
        self._skipped = self._layers[_AT_EACH_END:-_AT_EACH_END] if are_alike else []
        # How many layers' work each of the others stands for.
        self.times = len(self._layers) / (len(self._layers) - len(self._skipped) or 1) or 1

    def in_use(self, times: float) -> AbstractContextManager[None]:
        """The layers' hooks still run. A traced layer's forward pass counts so many times."""

        def counted(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with self._work.times(times):
                return forward(*args, **kwargs)

        def forward_of(layer: nn.Module) -> Callable[..., Any]:
            if layer in self._skipped:
                return partial(_skip, layer)
            return partial(counted, layer.forward)

        layers = self._layers if self._skipped else []
        return Prepared([(x, "forward", forward_of(x)) for x in layers]).in_use()


def _skip(layer: nn.Module, hidden: Tensor, *_: Any, **more: Any) -> Tensor:
    if not torch.is_grad_enabled():
        return hidden
    return _Skipped.apply(hidden, *(x for x in layer.parameters() if x.requires_grad))


class _Skipped(torch.autograd.Function):
    """It keeps and gives what a split layer does."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, *weights: Tensor) -> Tensor:
        ctx.shapes = [weight.shape for weight in weights]
        ctx.save_for_backward(hidden)
        return torch.empty_like(hidden)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, ...]:
        (hidden,) = ctx.saved_tensors
        gradients = (hidden.new_empty(shape, dtype=torch.float32) for shape in ctx.shapes)
        return torch.empty_like(hidden), *gradients
