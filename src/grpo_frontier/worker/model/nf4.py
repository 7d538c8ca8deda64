"""model.quantize=nf4: quantising a model as it loads, and running its original again."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, GenerationConfig
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)
from transformers.pytorch_utils import Conv1D

from grpo_frontier.errors import BadInput, first_line, is_out_of_memory
from grpo_frontier.records import RunFolder
from grpo_frontier.spec import RunSpec
from grpo_frontier.worker.model import capabilities, nf4_experts
from grpo_frontier.worker.model.lazy_weights import LazyWeight, empty_model, load_lazily
from grpo_frontier.worker.model.source import ModelSource, optional_file

# Where the original of each quantised layer, and of each stack of experts, can be read again.
Originals = dict[nn.Module | Tensor, LazyWeight]


def takes_experts(spec: RunSpec) -> bool:
    """A run is resumed and exported on the base that it began with, whose experts may be whole."""
    recorded = RunFolder(spec.resume).effective() if spec.resume else {}
    return "model.quantize" not in recorded or "model.quantized_expert_parameters" in recorded


def load_quantized(
    make: Callable[[], Any], weights: dict[str, LazyWeight], experts: bool, **options: Any
) -> tuple[Any, dict[str, Any]]:
    """As `load_lazily`, with each linear layer in 4 bits."""
    # With a float32 scale for every 64 weights, 0.5625 bytes each. Quantising the scales too
    # would save 0.05 more, and add an operation to every product.
    settings = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=empty_model(make).dtype
    )
    settings.quant_method = nf4_experts.WITH_EXPERTS if experts else nf4_experts.LINEAR
    model, report = load_lazily(make, weights, quantization_config=settings, **options)
    states = [p.quant_state for p in model.parameters() if getattr(p, "quant_state", None)]
    for state in states:  # the 16 values of the format are held once
        state.code = states[0].code
    return model, report


def stored_generation_config(source: ModelSource) -> GenerationConfig | None:
    if not optional_file(source.base, source.revision, "generation_config.json"):
        return None
    return GenerationConfig.from_pretrained(source.base, revision=source.revision)


def check_quantized(model: Any, name: str, notice: Callable[[str], None]) -> None:
    if not _layers(model):
        raise BadInput(f"{name} has no linear layer to quantise. Set model.quantize=none.")
    try:
        capabilities.some_logits(model)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise BadInput(
            f"The code of {name} does not run on 4-bit layers ({first_line(error)}). "
            "Set model.quantize=none."
        ) from error
    fused = sum(p.numel() for p in model.parameters() if p.ndim == 3 and min(p.shape) > 1)
    if fused:
        notice(
            f"{fused:,} parameters in fused tensors are not quantised, and stay in "
            f"{str(model.dtype).removeprefix('torch.')}."
        )


def find_originals(model: Any, weights: dict[str, LazyWeight]) -> Originals:
    """Empty if transformers split some tensor of the checkpoint among several layers."""
    used, state = model._weight_conversions, model.state_dict()
    renamings = [rule for rule in used if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in used if isinstance(rule, WeightConverter)]
    found, parts = {}, defaultdict(list)
    for key in sorted(weights, key=dot_natural_key):  # the order in which experts are stacked
        name, rule = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if rule and name in state:
            parts[name].append((key, rule, weights[key]))
        else:
            found[name if name in state else key] = weights[key]
    if parts:
        empty = empty_model(lambda: type(model)(model.config))
        found |= {n: LazyWeight(partial(_built, n, parts[n], converters, empty)) for n in parts}
    held = {f"{name}.weight": layer for name, layer in _layers(model).items()}
    held |= nf4_experts.stacks(model)
    if held.keys() - found.keys():
        return {}
    return {holder: found[name] for name, holder in held.items()}


def _built(name: str, parts: list[Any], converters: list[WeightConverter], empty: Any) -> Any:
    """A weight that transformers makes of several in the checkpoint, as it does a stack."""
    converter = copy.deepcopy(next(c for c in converters if parts[0][1] in c.source_patterns))
    for key, rule, weight in parts:
        converter.add_tensor(name, key, rule, weight.make)
    built = converter.convert(name, model=empty, config=empty.config)[name]
    return built[0] if isinstance(built, list) else built


@contextmanager
def unquantized(originals: Originals) -> Iterator[None]:
    """Each layer reads its original weight when it is called, and drops it after the product."""
    for holder, weight in originals.items():
        if isinstance(holder, Tensor):
            holder.original = weight  # type: ignore[attr-defined]
        else:
            holder.forward = partial(_original_forward, holder, weight)
    try:
        yield
    finally:
        for holder in originals:
            delattr(holder, "original" if isinstance(holder, Tensor) else "forward")


def _original_forward(layer: Any, original: LazyWeight, inputs: Tensor) -> Tensor:
    weight, dtype = original.read().to(inputs), layer.compute_dtype
    weight = weight.T if layer.source_cls is Conv1D else weight
    bias = None if layer.bias is None else layer.bias.to(dtype)
    return F.linear(inputs.to(dtype), weight.to(dtype), bias).to(inputs.dtype)


def _layers(model: nn.Module) -> dict[str, Any]:
    return {name: m for name, m in model.named_modules() if type(m).__name__ == "Linear4bit"}
