"""Linear layers that take one input, as one product.

A GPU lays their weights end to end in place of the originals. A CPU copies them while it samples,
as far as there is room, since it packs them as well. A LoRA takes at most two products of its own.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from grpo_frontier.ops import matmul
from grpo_frontier.ops.widening import needs_widening
from grpo_frontier.worker.model.linear import Linear, times_weight
from grpo_frontier.worker.model.lora import TRAINED, lone_loras

Forwards = dict[str, Callable[[Tensor], Tensor]]  # by the module's name
Groups = Sequence[Sequence[str]]  # the names of layers that take one input

_PACKED_FOR_ROWS = 32
_PEFT_PARTS = {"base_layer", "lora_A", "lora_B"}


class Adapter(NamedTuple):
    down: Tensor  # [rank, in]
    up: Tensor  # [out, rank]
    scaling: float


def adapters(model: Any) -> dict[str, Adapter]:
    """The plain LoRAs that are alone on a linear layer, in a type that this device multiplies."""
    found = {
        name: Adapter(x.lora_A[TRAINED].weight, x.lora_B[TRAINED].weight, x.scaling[TRAINED])
        for name, x in lone_loras(model).items()
    }
    return {name: adapter for name, adapter in found.items() if not needs_widening(adapter.down)}


@contextmanager
def adapters_disturbed(model: nn.Module) -> Iterator[None]:
    """A new adapter is zero, and would pass any check."""
    ups = [adapter.up for adapter in adapters(model).values()]
    saved, generator = [up.clone() for up in ups], torch.Generator().manual_seed(0)
    try:
        for up in ups:
            up.add_(torch.randn(up.shape, generator=generator).to(up), alpha=0.02)
        yield
    finally:
        for up, before in zip(ups, saved, strict=True):
            up.copy_(before)


def low_rank(model: nn.Module, names: Sequence[str]) -> Forwards:
    found = adapters(model) if names else {}
    return {name: partial(_with_adapter, model.get_submodule(name), found[name]) for name in names}


def _with_adapter(layer: Any, adapter: Adapter, states: Tensor) -> Tensor:
    """Unlike `linear._adapted`, it calls the base layer, which may be quantised or sharded."""
    rows = states.reshape(-1, states.shape[-1])
    inner, output = rows @ adapter.down.T, layer.base_layer(rows)
    return output.addmm_(inner, adapter.up.T, alpha=adapter.scaling).view(*states.shape[:-1], -1)


class _Layer(NamedTuple):
    base: nn.Linear
    adapter: Adapter | None

    def folded(self) -> Tensor:
        if self.adapter is None:
            return self.base.weight
        down, up, scaling = self.adapter
        return torch.addmm(self.base.weight, up, down, alpha=scaling)


def _layers(model: nn.Module) -> dict[str, _Layer]:
    """Those that can be copied."""
    lora, layers = adapters(model), {}
    for name, module in model.named_modules():
        base: Any = module.base_layer if name in lora else module
        if type(base) is Linear and _PEFT_PARTS.isdisjoint(name.split(".")):
            layers[name] = _Layer(base, lora.get(name))
    return layers


@contextmanager
def watching_inputs(model: Any) -> Iterator[list[list[str]]]:
    """Gives the layers that are called inside, grouped by their input, and then the head."""
    groups: list[list[str]] = []
    layers, last, seen = _layers(model), [None], set()

    def watch(name: str, _: nn.Module, inputs: tuple[Any, ...]) -> None:
        if name in seen or not inputs:
            return
        if inputs[0] is not last[0]:
            groups.append([])
        groups[-1].append(name)
        seen.add(name)
        last[0] = inputs[0]

    with ExitStack() as hooks:
        for name in layers:
            module = model.get_submodule(name)
            hooks.enter_context(module.register_forward_pre_hook(partial(watch, name)))
        yield groups
    head = model.get_output_embeddings()
    groups += [[name] for name in layers.keys() - seen if model.get_submodule(name) is head]


Product = Callable[[Tensor], Tensor]  # from rows to the outputs of a group's layers, side by side


class _Joined:
    """The first of a group's layers to be called computes for all of them."""

    def __init__(self, layers: list[_Layer], product: Product) -> None:
        self._product, self._sizes = product, [layer.base.out_features for layer in layers]
        self._input: Tensor | None = None
        self._outputs: dict[int, Tensor] = {}

    def forwards(self, names: Sequence[str]) -> Forwards:
        return {name: partial(self._forward, member) for member, name in enumerate(names)}

    def _forward(self, member: int, states: Tensor) -> Tensor:
        if states is not self._input or member not in self._outputs:
            output = self._product(states.reshape(-1, states.shape[-1]))
            parts = output.view(*states.shape[:-1], sum(self._sizes)).split(self._sizes, -1)
            self._outputs = dict(enumerate(parts))
        output = self._outputs.pop(member)
        self._input = states if self._outputs else None
        return output


def _by_copy(layers: list[_Layer]) -> Product:
    """Adapters are folded into a float32 weight. 16 bits would round much of them away, so there
    their first factors are further rows of the weight, and a second product adds the rest."""
    bases, adapters = zip(*layers, strict=True)
    weights, width = [base.weight for base in bases], sum(base.out_features for base in bases)
    if weights[0].dtype == torch.float32:
        weights, adapters = [layer.folded() for layer in layers], ()
    weights += [adapter.down for adapter in adapters if adapter]
    weight, bias, up = torch.cat(weights) if weights[1:] else weights[0], None, None
    if any(base.bias is not None for base in bases):
        own = [weight.new_zeros(b.out_features) if b.bias is None else b.bias for b in bases]
        bias = F.pad(torch.cat(own), (0, len(weight) - width))
    if any(adapters):
        ups = (x.up.T * x.scaling if x else weight.new_zeros(0, b.out_features) for b, x in layers)
        up = torch.block_diag(*ups)
    weight = matmul.packed(weight, _PACKED_FOR_ROWS) if matmul.can_pack(weight) else weight

    def product(rows: Tensor) -> Tensor:
        output = times_weight(rows, weight, bias)
        return output if up is None else torch.addmm(output[:, :width], output[:, width:], up)

    return product


def _in_place(layers: list[_Layer], weight: Tensor, down: Tensor | None, rows: Tensor) -> Tensor:
    output = times_weight(rows, weight, None)
    adapters = [layer.adapter for layer in layers if layer.adapter]
    inner = iter(() if down is None else (rows @ down.T).chunk(len(adapters), 1))
    parts = output.split([layer.base.out_features for layer in layers], 1)
    for part, (base, adapter) in zip(parts, layers, strict=True):
        if adapter:
            part.addmm_(next(inner), adapter.up.T, alpha=adapter.scaling)
        if base.bias is not None:
            part.add_(base.bias)
    return output


def join_in_place(model: nn.Module, groups: Groups, release: Callable[[], None]) -> None:
    """Make each group's weights views of one tensor, and its adapters' first factors of another."""
    for _, layers in _with_layers(model, groups):
        for weights in (weights for weights in _joinable(layers) if weights[1:]):
            parts = torch.cat([weight.data for weight in weights]).split([*map(len, weights)])
            for weight, part in zip(weights, parts, strict=True):
                weight.data = part
        release()  # or a GPU's allocator would come to hold both layouts


def _joinable(layers: list[_Layer]) -> tuple[list[Tensor], list[Tensor]]:
    return [x.base.weight for x in layers], [x.adapter.down for x in layers if x.adapter]


def _whole(parts: list[Tensor]) -> Tensor | None:
    """The tensor that they make up, if they lie end to end."""
    if not parts or any(a.data_ptr() + a.nbytes != b.data_ptr() for a, b in pairwise(parts)):
        return None
    first, size = parts[0].detach(), sum(part.nbytes for part in parts)
    is_all = first.untyped_storage().nbytes() == size
    return (
        first.as_strided((sum(map(len, parts)), first.shape[1]), first.stride()) if is_all else None
    )


def joined(model: nn.Module, groups: Groups, copy_budget: int) -> tuple[Forwards, int]:
    """Of the groups that are joined in place, and of as many others as `copy_budget` bytes hold.

    Returns the size of those copies too.
    """
    forwards: Forwards = {}
    size = 0
    for names, layers in _with_layers(model, groups):
        weights, downs = _joinable(layers)
        weight, down, more = _whole(weights), _whole(downs), sum(x.nbytes for x in weights)
        if layers[1:] and weight is not None and (down is not None or not downs):
            forwards |= _Joined(layers, partial(_in_place, layers, weight, down)).forwards(names)
        elif _repays_a_copy(layers) and size + more <= copy_budget:
            forwards |= _Joined(layers, _by_copy(layers)).forwards(names)
            size += more
    return forwards, size


def fleeting(model: nn.Module, groups: Groups) -> Forwards:
    """With a copy of each group that lasts only for one call."""
    forwards: Forwards = {}
    for names, layers in _with_layers(model, groups):
        if _repays_a_copy(layers):
            forwards |= _Joined(layers, partial(_by_new_copy, layers)).forwards(names)
    return forwards


def _by_new_copy(layers: list[_Layer], rows: Tensor) -> Tensor:
    return _by_copy(layers)(rows)


def _repays_a_copy(layers: list[_Layer]) -> bool:
    return bool(layers[1:] or layers[0].adapter or matmul.can_pack(layers[0].base.weight))


def _with_layers(model: nn.Module, groups: Groups) -> list[tuple[Sequence[str], list[_Layer]]]:
    known = _layers(model) if groups else {}
    return [(names, [known[name] for name in names]) for names in groups]
