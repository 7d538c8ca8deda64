"""From a model's source to the transformers model that training starts from."""

import copy
import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from grpo_frontier.ops import matmul
from grpo_frontier.spec import ModelSpec, RunSpec
from grpo_frontier.worker.model import multimodal, nf4, quantized, shapes
from grpo_frontier.worker.model.lazy_weights import (
    LazyWeight,
    load_lazily,
    random_weights,
    stored_weights,
)
from grpo_frontier.worker.model.source import ModelSource, chat_template, explaining_failure
from grpo_frontier.worker.model.start_adapter import StartAdapter, apply_adapter
from grpo_frontier.worker.model.streaming import is_apart
from grpo_frontier.worker.model.weight_store import WeightStore


@dataclass(frozen=True)
class Origin:
    """What saving needs to know of the model as it was loaded."""

    whole: Any  # in the checkpoint's own class, around the modules that train
    towers: dict[str, nn.Module]  # taken out of it
    frozen: tuple[str, ...]  # how the policy's names for all but the text model begin
    adapter: StartAdapter | None
    is_quantized: bool
    is_as_stored: bool  # without adapters, it is what `from_pretrained` makes of the source
    chat_template: str | None  # the task's, as its file was when the run began
    originals: nf4.Originals  # empty unless this run quantised the model
    store: WeightStore  # for whichever of the run's weights leave the device


def load_weights(
    spec: RunSpec,
    source: ModelSource,
    device: torch.device,
    notice: Callable[[str], None],
    store: WeightStore,
) -> tuple[Any, Origin]:
    """With offload=layers the weights are left in the store."""
    # Or transformers would fetch kernels from the hub and run them, as it loads and later.
    os.environ["USE_HUB_KERNELS"] = "NO"
    matmul.use_onednn()  # before the first product, which a check at load may run
    config = copy.deepcopy(source.config)
    if spec.model.quantize == "nf4":
        quantized.check_nf4(spec.model, source.adapter)
    came_quantized = quantized.prepare_config(config, spec, notice)
    is_quantized = came_quantized or spec.model.quantize == "nf4"
    is_as_stored = (
        not has_random_weights(spec.model, source)
        and is_quantized == came_quantized
        and config.dtype == getattr(torch, spec.model.dtype)
        and config.to_dict() == source.config.to_dict()
    )
    if spec.lora.rank or source.adapter or is_quantized:
        quantized.import_bitsandbytes()
    to_nf4 = is_quantized and not came_quantized
    # A GPU only serves to quantise. Asked to load there, transformers reserves room for it all.
    first_device = "cpu" if came_quantized and spec.offload.stream_layers else device
    place = {"device_map": {"": first_device}} if is_quantized else {}
    with explaining_failure(spec.model):
        if spec.offload.stream_layers or to_nf4:
            whole, weights = _load_one_at_a_time(spec, source, config, place, notice, store, to_nf4)
        else:
            whole, weights = _load_checkpoint(spec, source, config, place, notice).eval(), {}
        if is_quantized:
            quantized.prepare_layers(whole, spec.model.name, device)
        if to_nf4:
            with store.paged_out():
                nf4.check_quantized(whole, spec.model.name, notice)
        originals = nf4.find_originals(whole, weights) if to_nf4 else {}
    if is_quantized and not originals and spec.probe.every:
        cause = "is already quantised" if came_quantized else "is stored in another layout"
        notice(
            f"quantize/kl is not measured: {source.base} {cause}, so there are no original "
            "layers to compare with."
        )

    adapter = None
    if source.adapter:  # it becomes part of the starting point, and so of the reference
        if resized := source.vocab_size != len(whole.get_input_embeddings().weight):
            whole.resize_token_embeddings(source.vocab_size)
            notice(
                f"The embeddings are resized to the adapter's {source.vocab_size:,} tokens. "
                "Any new row that it does not hold starts near the mean of the others."
            )
        if not (is_quantized or stays_on_host(spec, device)):
            whole.to(device)
        kept = {weight.data_ptr() for weight in whole.parameters()}
        with store.paged_out():
            adapter = apply_adapter(whole, source.adapter, source.base, resized, spec)
        for weight in whole.parameters() if spec.offload.stream_layers else ():
            if weight.data_ptr() not in kept:  # PEFT replaced it, as PiSSA and modules_to_save do
                store.keep(weight)
        is_as_stored &= not adapter.changes_base
        whole.requires_grad_(not (is_quantized or spec.lora.rank))

    if others := multimodal.other_parts(whole):
        notice(f"Only the text model trains. These parts stay as they are: {', '.join(others)}.")
    towers = multimodal.set_towers_aside(whole)
    model = multimodal.text_model(whole)
    frozen = tuple(f"model.{name}" for name in others)
    template = chat_template(spec.task)
    return model, Origin(
        whole, towers, frozen, adapter, is_quantized, is_as_stored, template, originals, store
    )


def stays_on_host(spec: RunSpec, device: torch.device) -> bool:
    """Whether the model may be too large for the device, and so is never moved there whole."""
    is_sharded_there = spec.offload.params_to_cpu and is_apart(device) and not spec.eval.only
    return spec.offload.stream_layers or is_sharded_there


def has_random_weights(spec: ModelSpec, source: ModelSource) -> bool:
    return spec.init == "random" or shapes.is_built_in(spec) or not source.has_weights


def _load_checkpoint(
    spec: RunSpec,
    source: ModelSource,
    config: Any,
    place: dict[str, Any],
    notice: Callable[[str], None],
) -> Any:
    options, classes = _options(spec, config), _classes(config)
    if has_random_weights(spec.model, source):
        return _from_config(classes[-1], spec, source, config)

    options |= {"revision": source.revision, "output_loading_info": True, **place}
    if hasattr(config, "quantization_config") or hasattr(
        config.get_text_config(), "quantization_config"
    ):
        options["config"] = config
    # State-space layers draw as they load. An adapter must start alike however its base was read.
    with torch.random.fork_rng(devices=[]):
        return _first_complete(classes, lambda c: c.from_pretrained(source.base, **options), notice)


def _load_one_at_a_time(
    spec: RunSpec,
    source: ModelSource,
    config: Any,
    place: dict[str, Any],
    notice: Callable[[str], None],
    store: WeightStore,
    to_nf4: bool,
) -> tuple[Any, dict[str, LazyWeight]]:
    """Each weight is read or drawn, and quantised or stored, before the next."""
    classes, make = _classes(config), partial(_from_config, spec=spec, source=source, config=config)
    if has_random_weights(spec.model, source):
        classes, weights = classes[-1:], random_weights(partial(make, classes[-1]))
    else:
        weights = stored_weights(source)
    experts = nf4.takes_experts(spec) and not source.keeps_experts
    load: Any = partial(nf4.load_quantized, experts=experts) if to_nf4 else load_lazily
    with store.keeping_new_weights() if spec.offload.stream_layers else nullcontext():
        whole = _first_complete(classes, lambda c: load(partial(make, c), weights, **place), notice)
    # The stored generation config may name more end tokens than the model's config does.
    if not has_random_weights(spec.model, source):
        whole.generation_config = nf4.stored_generation_config(source) or whole.generation_config
    for buffer in whole.buffers():  # beside the weights, wherever those are
        buffer.data = buffer.to(whole.device)
    return whole, weights


def _from_config(auto_class: Any, spec: RunSpec, source: ModelSource, config: Any) -> Any:
    options = _options(spec, config)
    code = getattr(config, "auto_map", {}).get(auto_class.__name__)
    if spec.model.trust_remote_code and code and "--" not in code:  # it is in the same repository
        options["code_revision"] = source.revision
    return auto_class.from_config(copy.deepcopy(config), **options)


def _options(spec: RunSpec, config: Any) -> dict[str, Any]:
    return {
        # A config.json may ask for an attention kernel from the hub, whatever USE_HUB_KERNELS says.
        "attn_implementation": "eager" if config._attn_implementation == "eager" else None,
        "dtype": getattr(torch, spec.model.dtype),
        "trust_remote_code": spec.model.trust_remote_code,
    }


def _classes(config: Any) -> list[Any]:
    if not multimodal.is_multimodal(config):
        return [AutoModelForCausalLM]
    # A folder may hold only the text model of one.
    text_class = [AutoModelForCausalLM] if multimodal.has_text_class(config) else []
    return [AutoModelForImageTextToText, *text_class]


def _first_complete(
    classes: list[Any],
    load: Callable[[Any], tuple[Any, dict[str, Any]]],
    notice: Callable[[str], None],
) -> Any:
    """The model in the first class for which the checkpoint has every weight."""
    for auto_class in classes:
        model, report = load(auto_class)
        if not (missing := sorted(report["missing_keys"])):
            if unused := sorted(report["unexpected_keys"]):
                notice(
                    f"{type(model).__name__} has no place for {len(unused)} of the checkpoint's "
                    f"tensors, such as {unused[0]}. They are neither used nor saved."
                )
            return model
        del model
    raise ValueError(f"it has no weights for {', '.join(missing[:3])}")
