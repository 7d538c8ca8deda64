"""Holding fewer activations on the device, by recomputing them or by keeping them elsewhere."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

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
    def put_away(flat: Tensor) -> Fetch:
        host = torch.empty_like(flat, device="cpu", pin_memory=pin_memory)
        host.copy_(flat, non_blocking=pin_memory)
        return partial(host.to, flat.device, non_blocking=pin_memory)

    return saved_by(put_away)


@contextmanager
def _saved_in_file(folder: Path) -> Iterator[None]:
    end = 0

    def put_away(flat: Tensor) -> Fetch:
        nonlocal end
        write_tensor(file, flat, end)
        start, end, count, dtype = end, end + flat.nbytes, len(flat), flat.dtype
        return lambda: read_tensor(file, torch.empty(count, dtype=dtype), start)

    with scratch_file(folder, 0) as file, saved_by(put_away):
        yield


@dataclass
class _Copy:
    """Of values that several operators may save. It is fetched once, and kept for the last."""

    fetch: Fetch
    users: int = 0
    fetched: Tensor | None = None

    def take(self, form: Tensor) -> Tensor:
        flat = self.fetch() if self.fetched is None else self.fetched
        self.users -= 1
        self.fetched = flat if self.users > 0 else None
        return flat.as_strided(form.shape, form.stride())


def saved_by(put_away: Callable[[Tensor], Fetch]) -> AbstractContextManager[object]:
    """Like torch's `save_on_cpu`, but weights stay put, and shared values are copied only once."""
    copies = WeakIdKeyDictionary()  # by the tensor that they are views of

    def pack(tensor: Tensor) -> Any:
        base = tensor if tensor._base is None else tensor._base
        # A broadcast, such as attention's mask, would grow, and lose the alignment that it needs.
        if isinstance(base, nn.Parameter) or 0 in tensor.stride():
            return tensor
        form = torch.empty_like(tensor, device="meta")
        has_gaps = form.stride() != tensor.stride()
        extent = (tensor.shape, tensor.stride()) if has_gaps else tensor.numel()
        key = tensor._version, tensor.dtype, tensor.storage_offset(), extent
        if key not in (known := copies.setdefault(base, {})):
            dense = tensor.detach().clone() if has_gaps else tensor.detach()
            known[key] = _Copy(put_away(dense.as_strided((dense.numel(),), (1,))))
        known[key].users += 1
        return partial(known[key].take, form)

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
