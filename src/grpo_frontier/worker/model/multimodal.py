"""Checkpoints that also see or hear. Only their text model trains, and they are saved whole."""

from typing import Any

import torch
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    PreTrainedModel,
)

# What transformers notes on a quantised model, and PEFT reads.
_QUANTIZER_MARKS = ("hf_quantizer", "is_loaded_in_4bit", "is_loaded_in_8bit", "quantization_method")


def is_multimodal(config: Any) -> bool:
    return (
        config.get_text_config() is not config
        and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        and not getattr(config, "is_encoder_decoder", False)
        and "AutoModelForCausalLM" not in getattr(config, "auto_map", {})
    )


def has_text_class(config: Any) -> bool:
    """Whether `AutoModelForCausalLM` would load the checkpoint without its other parts."""
    whole = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    return MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), whole) is not whole


def text_model(whole: Any) -> Any:
    """The class that `AutoModelForCausalLM` gives, around the same modules.

    That class names the tensors in checkpoints and adapters.
    """
    if not is_multimodal(whole.config) or not has_text_class(whole.config):
        return whole
    decoder = whole.get_decoder()
    if decoder.get_output_embeddings() is not None:  # it is that class already
        text = decoder
    else:
        with torch.device("meta"):
            text = AutoModelForCausalLM.from_config(decoder.config, dtype=whole.dtype)
        (name,) = (name for name, child in text.named_children() if type(child) is type(decoder))
        text.set_submodule(name, decoder)
        text.set_output_embeddings(whole.get_output_embeddings())
    text.config, text.generation_config = decoder.config, whole.generation_config
    vars(text).update({k: v for k, v in vars(whole).items() if k in _QUANTIZER_MARKS})
    return text


def other_parts(model: Any) -> dict[str, Any]:
    """The modules and parameters beside the decoder and the head: towers, and their projectors."""
    if not is_multimodal(model.config):
        return {}
    text = {model.get_decoder(), model.get_output_embeddings()}
    parts: dict[str, Any] = {}

    def visit(module: nn.Module, prefix: str) -> None:
        parts.update(module.named_parameters(prefix, recurse=False))
        for name, child in module.named_children():
            name = f"{prefix}.{name}".lstrip(".")
            if text.isdisjoint(child.modules()):
                parts[name] = child
            elif child not in text:
                visit(child, name)

    visit(model, "")
    return parts


def set_towers_aside(model: Any) -> dict[str, nn.Module]:
    """Freeze the other parts, and take the large ones out, to wait on the host until saving."""
    towers: dict[str, nn.Module] = {}
    for name, part in other_parts(model).items():
        part.requires_grad_(False)
        if isinstance(part, PreTrainedModel):
            towers[name] = nn.Module.to(part, "cpu")
            model.set_submodule(name, nn.Identity())
    return towers
