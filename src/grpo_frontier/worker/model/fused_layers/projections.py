"""Linear layers: joined where they take one input, with LoRA folded in, and packed for a CPU.

Each of those is a copy, and the trained weights are never touched. An adapter that is not folded
is added by two products, without PEFT's casts and scaling.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from grpo_frontier.ops import matmul
from grpo_frontier.ops.widening import needs_widening
from grpo_frontier.worker.model.adapter_names import without_wrappers
from grpo_frontier.worker.model.cpu_linear import CpuLinear
from grpo_frontier.worker.model.lora import plain_loras, tuner_layers

Forwards = dict[str, Callable[[Tensor], Tensor]]  # by the module's name

_PACKED_FOR_ROWS = 32
_PEFT_PARTS = {"base_layer", "lora_A", "lora_B"}


class Adapter(NamedTuple):
    down: Tensor  # [rank, in]
    up: Tensor  # [out, rank]
    scaling: float


def adapters(model: Any) -> dict[str, Adapter]:
    """The plain LoRAs that are alone on a linear layer, in a type that this device multiplies."""
    if not hasattr(model, "peft_config"):
        return {}
    plain, found = plain_loras(model), {}
    for name, layer in tuner_layers(model).items():
        lora = plain.get((without_wrappers(name), None))
        if lora and isinstance(layer.base_layer, nn.Linear) and list(layer.lora_A) == ["default"]:
            down, up, scaling = lora
            if not needs_widening(down):
                found[name] = Adapter(down[0], up[0], scaling)
    return found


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
    return {name: partial(_adapted, model.get_submodule(name), found[name]) for name in names}


def _adapted(layer: Any, adapter: Adapter, states: Tensor) -> Tensor:
    rows = states.reshape(-1, states.shape[-1])
    output = layer.base_layer(rows).addmm_(
        rows @ adapter.down.T, adapter.up.T, alpha=adapter.scaling
    )
    return output.view(*states.shape[:-1], -1)


@dataclass(frozen=True)
class _Layer:
    base: nn.Linear
    adapter: Adapter | None

    def weight(self) -> Tensor:
        if self.adapter is None:
            return self.base.weight
        down, up, scaling = self.adapter
        return torch.addmm(self.base.weight, up, down, alpha=scaling)


def _layers(model: nn.Module) -> dict[str, _Layer]:
    """Those that can be copied. 16 bits would round away much of an adapter that was folded in."""
    lora, layers = adapters(model), {}
    for name, module in model.named_modules():
        base: Any = module.base_layer if name in lora else module
        is_inside_adapter = not _PEFT_PARTS.isdisjoint(name.split("."))
        if type(base) not in (nn.Linear, CpuLinear) or is_inside_adapter:
            continue
        if name not in lora or base.weight.dtype == torch.float32:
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


class _Joined:
    """One product for layers that take the same input. The first to be called computes it."""

    def __init__(self, layers: list[_Layer], keep: bool) -> None:
        self._layers, self._sizes = layers, [layer.base.out_features for layer in layers]
        self._copy = self._make() if keep else None
        self._input: Tensor | None = None
        self._outputs: dict[int, Tensor] = {}

    def forward(self, member: int, states: Tensor) -> Tensor:
        if states is not self._input or member not in self._outputs:
            weight, bias = self._copy or self._make()
            output = matmul.times_transposed(states.reshape(-1, states.shape[-1]), weight)
            output = output.contiguous() if bias is None else output.contiguous().add_(bias)
            parts = output.view(*states.shape[:-1], sum(self._sizes)).split(self._sizes, -1)
            self._outputs = dict(enumerate(parts))
        output = self._outputs.pop(member)
        self._input = states if self._outputs else None
        return output

    def _make(self) -> tuple[Tensor, Tensor | None]:
        weights, bias = [layer.weight() for layer in self._layers], None
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        if any(layer.base.bias is not None for layer in self._layers):
            bases = (layer.base for layer in self._layers)
            bias = torch.cat(
                [weight.new_zeros(b.out_features) if b.bias is None else b.bias for b in bases]
            )
        return matmul.packed(weight, _PACKED_FOR_ROWS) if matmul.can_pack(weight) else weight, bias


def copied(
    model: nn.Module, groups: Sequence[Sequence[str]], copy_budget: int
) -> tuple[Forwards, int]:
    """Copies of as many groups as fit in `copy_budget` bytes, and their size."""
    forwards: Forwards = {}
    size = 0
    for names, layers in _worth_copying(model, groups if copy_budget > 0 else ()):
        if size + (more := sum(layer.base.weight.nbytes for layer in layers)) <= copy_budget:
            forwards |= _forwards(names, _Joined(layers, keep=True))
            size += more
    return forwards, size


def fleeting(model: nn.Module, groups: Sequence[Sequence[str]]) -> Forwards:
    each = (
        _forwards(n, _Joined(layers, keep=False)) for n, layers in _worth_copying(model, groups)
    )
    return {name: forward for forwards in each for name, forward in forwards.items()}


def _forwards(names: Sequence[str], joined: _Joined) -> Forwards:
    return {name: partial(joined.forward, member) for member, name in enumerate(names)}


def _worth_copying(
    model: nn.Module, groups: Sequence[Sequence[str]]
) -> Iterator[tuple[Sequence[str], list[_Layer]]]:
    known = _layers(model) if groups else {}
    for names in groups:
        first, *others = layers = [known[name] for name in names]
        if others or first.adapter or matmul.can_pack(first.base.weight):
            yield names, layers
