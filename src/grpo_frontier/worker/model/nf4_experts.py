"""Fused experts in 4 bits: quantising them as they load, running them, and saving them.

transformers keeps a layer's experts in stacks, tensors of [experts, out, in], and quantises only
linear layers. Here a stack becomes a parameter of packed bytes with bitsandbytes' `quant_state`,
under its own name. It is expanded for each call of its module, and again for the backward pass.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.core_model_loading import ConversionOps, revert_weight_conversion
from transformers.quantizers import register_quantizer
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

# Each is a `quant_method` that chooses a quantizer below.
LINEAR, WITH_EXPERTS = "bitsandbytes_linear", "bitsandbytes_with_experts"
_BLOCK = 64
_PIECES = 16  # A CPU's kernel holds several float32 copies of what it quantises.
_SHARD_BYTES = 2**30


@register_quantizer(LINEAR)
class _LinearQuantizer(Bnb4BitHfQuantizer):
    def __init__(self, settings: Any, **options: Any) -> None:
        settings.quant_method = "bitsandbytes"  # which is what PEFT and a saved config must see
        super().__init__(settings, **options)

    def param_element_size(self, *given: Any) -> float:
        """Or transformers would begin by reserving room on the GPU for the whole model."""
        return 0


@register_quantizer(WITH_EXPERTS)
class _Quantizer(_LinearQuantizer):
    def param_needs_quantization(self, model: Any, param_name: str, **options: Any) -> bool:
        is_linear = super().param_needs_quantization(model, param_name, **options)
        return is_linear or _names_stack(model, param_name)

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(super().get_quantize_ops())


class _Quantize(ConversionOps):
    def __init__(self, for_linear: ConversionOps) -> None:
        self._for_linear = for_linear

    def convert(self, tensors: dict[str, Any], model: Any, **options: Any) -> dict[str, Tensor]:
        made: dict[str, Tensor] = {}
        for name, value in tensors.items():
            if _names_stack(model, name):
                made[name] = _quantized(value[0] if isinstance(value, list) else value)
                parent, child, _ = name.rsplit(".", 2)
                model.get_submodule(parent).register_forward_pre_hook(partial(_take_over, child))
            else:
                made |= self._for_linear.convert({name: value}, model=model, **options)
        return made


def is_plain_stack(owner: nn.Module, weight: Tensor) -> bool:
    return type(owner).__name__.endswith("Experts") and weight.ndim == 3


def is_packed(weight: Tensor) -> bool:
    """Whether it is a stack of experts in 4 bits."""
    return len(getattr(getattr(weight, "quant_state", None), "shape", ())) == 3


def stacks(model: nn.Module) -> dict[str, Any]:
    return {name: weight for name, weight in model.named_parameters() if is_packed(weight)}


def expanded(stack: Any) -> Tensor:
    """A new tensor with the values that it stands for, or with its `original` while it has one."""
    from bitsandbytes.functional import dequantize_4bit

    if original := getattr(stack, "original", None):
        return original.read().to(stack.device, stack.quant_state.dtype, copy=True)
    return dequantize_4bit(stack.data, stack.quant_state)


def working_bytes(model: nn.Module) -> int:
    """Room for a layer's two stacks when they are expanded, and for the gradient of one."""
    states = [stack.quant_state for stack in stacks(model).values()]
    return 3 * max((state.shape.numel() * state.dtype.itemsize for state in states), default=0)


def expand(model: nn.Module) -> None:
    """Turn the stacks into plain parameters, into which an adapter can be merged."""
    for name, stack in stacks(model).items():
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, nn.Parameter(expanded(stack), False))


def save_pretrained(model: Any, folder: Path, shard_bytes: int) -> None:
    """transformers cannot load 4-bit stacks, so each is saved expanded, in a shard of its own.

    So are plain ones that together exceed a shard, since it would copy them all to split them.
    """
    is_llama_4 = any(type(module).__name__ == "Llama4TextExperts" for module in model.modules())
    if is_llama_4 and getattr(model, "hf_quantizer", None):
        model.dequantize(model.dtype)  # or transformers would look for linear layers in its experts
    plain = {name: w for name, w in model.named_parameters() if _names_stack(model, name)}
    apart = stacks(model) | (plain if sum(w.nbytes for w in plain.values()) > shard_bytes else {})
    if not apart:
        model.save_pretrained(folder, max_shard_size=shard_bytes)
        return
    with _replaced(model, lambda stack: None, set(apart.values()).__contains__):
        # With two shards or more there is an index, to which the experts' can be added.
        half = sum(weight.nbytes for weight in model.parameters()) // 2
        model.save_pretrained(folder, max_shard_size=min(half, shard_bytes, _SHARD_BYTES))
    index = json.loads((folder / SAFE_WEIGHTS_INDEX_NAME).read_bytes())
    for number, (name, stack) in enumerate(apart.items(), 1):
        file = f"model-experts-{number:05d}-of-{len(apart):05d}.safetensors"
        tensors = {name: (expanded(stack) if is_packed(stack) else stack.data).cpu()}
        with _replaced(model, _outline):
            tensors = revert_weight_conversion(model, tensors)
        tensors = {key: tensor.contiguous() for key, tensor in tensors.items()}
        safetensors.torch.save_file(tensors, folder / file, metadata={"format": "pt"})
        index["weight_map"] |= dict.fromkeys(tensors, file)
        index["metadata"]["total_size"] += sum(tensor.nbytes for tensor in tensors.values())
        del tensors  # or they would be held while the next stack is expanded
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2))


def _names_stack(model: nn.Module, name: str) -> bool:
    owner, _, leaf = name.rpartition(".")
    return is_plain_stack(module := model.get_submodule(owner), getattr(module, leaf))


def _quantized(weight: Tensor) -> nn.Parameter:
    from bitsandbytes.functional import quantize_4bit

    pieces = weight.flatten().split(_BLOCK * (weight.numel() // (_BLOCK * _PIECES) + 1))
    parts = [quantize_4bit(piece, blocksize=_BLOCK, quant_type="nf4") for piece in pieces]
    stack: Any = nn.Parameter(torch.cat([packed for packed, _ in parts]), requires_grad=False)
    stack.quant_state, stack.quant_type = parts[0][1], "nf4"
    stack.quant_state.absmax = torch.cat([state.absmax for _, state in parts])
    # PEFT sizes an adapter by `ds_shape` if the parameter's own shape is not the true one.
    stack.quant_state.shape = stack.ds_shape = weight.shape
    return stack


def _outline(stack: Any) -> Tensor:
    return nn.Parameter(torch.empty(stack.quant_state.shape, device="meta"))


@contextmanager
def _replaced(
    model: nn.Module,
    by: Callable[[Tensor], Tensor | None],
    picks: Callable[[Any], bool] = is_packed,
) -> Iterator[None]:
    tables: list[Any] = [module._parameters for module in model.modules()]
    places = [(table, name, w) for table in tables for name, w in table.items() if picks(w)]
    try:
        for table, name, stack in places:
            table[name] = by(stack)
        yield
    finally:
        for table, name, stack in places:
            table[name] = stack


def _take_over(child: str, parent: nn.Module, inputs: Any) -> None:
    """At each call of the parent, since PEFT may have put its wrappers around the experts."""
    layer = parent.get_submodule(child)
    layer.forward = partial(_forward, layer)


def _forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if not stacks(layer):  # they have been expanded for good
        return type(layer).forward(layer, *args, **kwargs)
    run = partial(_run_expanded, layer)
    if not torch.is_grad_enabled():
        return run(*args, **kwargs)
    return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)


def _run_expanded(layer: Any, *args: Any, **kwargs: Any) -> Any:
    """It adds each adapter to its stack as PEFT's wrappers would, but in place."""
    with _replaced(layer, expanded):
        while hasattr(layer, "base_layer"):
            for adapter in filter(layer.r.__contains__, layer.active_adapters):
                left, right, scaling = layer.get_delta_factors(adapter)
                layer.get_param().baddbmm_(left, right, alpha=scaling)
            layer = layer.base_layer
        return type(layer).forward(layer, *args, **kwargs)
