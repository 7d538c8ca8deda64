"""Holding fewer activations on the device, by recomputing them or by keeping them elsewhere."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from grpo_frontier.errors import BadInput
from grpo_frontier.spec import OffloadSpec
from grpo_frontier.worker.model.split import layers_of, recomputed
from grpo_frontier.worker.runtime.scratch import read_tensor, scratch_file, write_tensor

# Around one micro-batch's forward and backward pass.
Offload = Callable[[], AbstractContextManager[object]]
Fetch = Callable[[], Tensor]


def activation_offload(spec: OffloadSpec, on_cuda: bool, scratch: Path) -> Offload:
    if not spec.activations:
        return nullcontext
    if on_cuda:
        return partial(saved_on_host, spec.pin_memory)
    scratch_file(scratch, 0).close()  # a folder that will not do is refused before any step
    return partial(_saved_in_file, scratch)


def saved_on_host(pin_memory: bool) -> AbstractContextManager[object]:
    def put_away(tensor: Tensor) -> Fetch:
        host = torch.empty_like(tensor, device="cpu", pin_memory=pin_memory)
        host.copy_(tensor, non_blocking=pin_memory)
        return partial(host.to, tensor.device, non_blocking=pin_memory)

    return saved_by(put_away)


@contextmanager
def _saved_in_file(folder: Path) -> Iterator[None]:
    end = 0

    def put_away(tensor: Tensor) -> Fetch:
        nonlocal end
        dense = tensor if tensor.is_contiguous() else tensor.clone()  # it keeps the strides' order
        write_tensor(file, _flat(dense), end)
        end += dense.nbytes
        return partial(fetch, torch.empty_like(dense, device="meta"), end - dense.nbytes)

    def fetch(form: Tensor, offset: int) -> Tensor:
        tensor = torch.empty_like(form, device="cpu")
        read_tensor(file, _flat(tensor), offset)
        return tensor

    with scratch_file(folder, 0) as file, saved_by(put_away):
        yield


def _flat(dense: Tensor) -> Tensor:
    return dense.as_strided((dense.numel(),), (1,))


def saved_by(put_away: Callable[[Tensor], Fetch]) -> AbstractContextManager[object]:
    """Like torch's `save_on_cpu`, but weights stay put: copying them would free nothing."""

    def pack(tensor: Tensor) -> Any:
        is_weight = isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter)
        # A broadcast, such as attention's mask, would grow, and lose the alignment that it needs.
        return tensor if is_weight or 0 in tensor.stride() else put_away(tensor.detach())

    def unpack(packed: Tensor | Fetch) -> Tensor:
        return packed if isinstance(packed, Tensor) else packed()

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def checkpoint_activations(model: nn.Module) -> None:
    """Recompute each layer in the backward pass. transformers' own switch needs training mode."""
    layers = list(layers_of(model))
    if not layers:
        raise BadInput(
            "This model has no list of layers. Set train.activation_checkpointing=false."
        )
    for layer in layers:
        layer.forward = partial(recomputed, layer.forward)
