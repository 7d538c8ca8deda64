"""Holding fewer activations on the device, by recomputing them or keeping them on the host."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from grpo_frontier.errors import BadInput


def saved_on_host(pin_memory: bool) -> AbstractContextManager[object]:
    """Like torch's `save_on_cpu`, but weights stay put: copying them would free nothing."""

    def pack(tensor: Tensor) -> tuple[torch.device, Tensor]:
        is_weight = isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter)
        # A broadcast, such as attention's mask, would grow, and lose the alignment that it needs.
        if is_weight or 0 in tensor.stride():
            return tensor.device, tensor
        host = torch.empty_like(tensor, device="cpu", pin_memory=pin_memory)
        return tensor.device, host.copy_(tensor.detach(), non_blocking=pin_memory)

    def unpack(packed: tuple[torch.device, Tensor]) -> Tensor:
        return packed[1].to(packed[0], non_blocking=pin_memory)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def checkpoint_activations(model: nn.Module) -> None:
    """Recompute each layer in the backward pass. transformers' own switch needs training mode."""

    def recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(
            partial(forward, **kwargs),
            *args,
            use_reentrant=False,
            preserve_rng_state=False,
            determinism_check="none",  # ZeRO-3 empties a saved weight until it is needed
        )

    layers = list(layers_of(model))
    if not layers:
        raise BadInput(
            "This model has no list of layers. Set train.activation_checkpointing=false."
        )
    for layer in layers:
        layer.forward = partial(recomputed, layer.forward)


def layers_of(module: nn.Module) -> Iterator[Any]:
    """The members of the outermost module lists."""
    for child in module.children():
        yield from child if isinstance(child, nn.ModuleList) else layers_of(child)
