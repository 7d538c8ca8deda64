"""Quantised weights, which stay frozen under a LoRA adapter: which can train, and their size."""

import importlib
import importlib.util
import logging
import math
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from grpo_frontier.errors import BadInput
from grpo_frontier.ops.widening import needs_widening
from grpo_frontier.spec import ModelSpec, RunSpec, sizing
from grpo_frontier.worker.model import nf4_experts
from grpo_frontier.worker.model.adapter_files import AdapterFiles

# Formats whose kernels have no backward pass, and which transformers can expand as it loads.
_EXPANDED = ("fp8", "mxfp4")


def prepare_config(config: Any, spec: RunSpec, notice: Callable[[str], None]) -> bool:
    """Refuse what cannot train, and set how the rest loads. Returns whether it stays quantised."""
    owners = [c for c in (config, config.get_text_config()) if getattr(c, "quantization_config", 0)]
    if not owners:
        return False
    from transformers.quantizers.auto import AutoHfQuantizer

    settings, name = owners[0].quantization_config, spec.model.name
    if spec.model.init == "random":
        for owner in owners:
            vars(owner).pop("quantization_config", None)
        return False
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    method = "bitsandbytes" if is_bitsandbytes else settings.get("quant_method")
    if not method or not AutoHfQuantizer.supports_quant_method(settings):
        raise BadInput(
            f"{name} is quantised in a format that transformers does not read "
            f"({method or settings}). Give the unquantised checkpoint."
        )
    if spec.model.quantize != "none":
        held = "int8" if is_bitsandbytes else method
        if settings.get("load_in_4bit"):
            held = settings.get("bnb_4bit_quant_type", "fp4")
        if held != spec.model.quantize:
            raise BadInput(
                f"{name} is already quantised as {held}, and model.quantize={spec.model.quantize} "
                "would round it twice. Set model.quantize=none, or give the unquantised checkpoint."
            )
    if method in _EXPANDED:
        settings["dequantize"] = True
        notice(f"The {method} weights are expanded to {spec.model.dtype}, and are saved as that.")
        return False
    if not (spec.lora.rank or spec.eval.only):
        raise BadInput(
            f"{name} is quantised with {method}, and quantised weights cannot be trained. "
            "Add lora=r16, or give the unquantised checkpoint."
        )
    if sizing.zero_stage(spec.offload, spec.train) == 3:
        raise BadInput(
            f"ZeRO-3 cannot shard the quantised weights of {name}. "
            "Set offload=none, or give the unquantised checkpoint."
        )
    if spec.offload.stream_layers and not is_bitsandbytes:
        raise BadInput(
            f"offload=layers cannot stream the {method} weights of {name}. "
            "Give the unquantised checkpoint with model.quantize=nf4, or set offload=none."
        )
    if is_bitsandbytes and not importlib.util.find_spec("bitsandbytes"):
        raise BadInput(
            f"{name} is quantised with bitsandbytes, which is not installed. "
            "Run pip install bitsandbytes, or give the unquantised checkpoint."
        )
    if is_bitsandbytes:
        settings["bnb_4bit_compute_dtype"] = spec.model.dtype
    return True


def check_nf4(spec: ModelSpec, adapter: AdapterFiles | None) -> None:
    """Refuse what model.quantize=nf4 cannot do, as far as that is known without the weights."""
    if not importlib.util.find_spec("bitsandbytes"):
        raise BadInput(
            "model.quantize=nf4 needs bitsandbytes, which is not installed. "
            "Run pip install bitsandbytes, or set model.quantize=none."
        )
    if not adapter:
        return
    if spec.init == "random":
        raise BadInput(
            f"With model.quantize=nf4, the adapter {adapter.name} needs its own base. "
            "Set model.init=pretrained, or give the base as model.name."
        )
    config = adapter.config()
    kind = "DoRA" if getattr(config, "use_dora", False) else config.peft_type.value
    if kind not in ("LORA", "TRAINABLE_TOKENS"):
        raise BadInput(
            f"model.quantize=nf4 takes only a plain LoRA adapter, and {adapter.name} is {kind}. "
            "Merge it into its base and give that folder, or set model.quantize=none."
        )


def prepare_layers(model: Any, name: str, device: torch.device) -> None:
    """Give every quantised layer a gradient, and an output that no other token changes.

    They will run on `device`, though their weights may be on the host now.
    """
    if not model.hf_quantizer.is_trainable:
        raise BadInput(
            f"No gradient passes through the quantised layers of {name}. "
            "Give the unquantised checkpoint, or one quantised with bitsandbytes."
        )
    for module in model.modules():
        if type(module).__name__ == "Linear4bit":
            # Or on some CPUs it would repack its weight into a form that has no backward pass.
            module.support_avx512bf16_for_cpu = False
            if needs_widening(torch.empty(0, dtype=model.dtype, device=device)):
                module.compute_dtype = torch.float32  # the output still has the input's type
        elif type(module).__name__ == "Linear8bitLt":
            module.forward = _int8_forward.__get__(module)


def expand(model: Any) -> None:
    """Turn bitsandbytes' layers into plain ones, with the values that they stand for."""
    if not (quantizer := getattr(model, "hf_quantizer", None)):
        return
    is_linear = all(
        issubclass(getattr(m, "source_cls", nn.Linear), nn.Linear) for m in model.modules()
    )
    if quantizer.quantization_config.quant_method != "bitsandbytes" or not is_linear:
        raise BadInput(
            "Only linear layers that bitsandbytes quantised can be expanded to merge an adapter "
            "into. Export this model without --merge and --dtype."
        )
    nf4_experts.expand(model)
    model.dequantize(model.dtype)


def holds_quantized(layer: nn.Module) -> bool:
    own = layer.parameters(recurse=False)
    return hasattr(layer, "qweight") or any(type(w) is not nn.Parameter or _states(w) for w in own)


def parameter_count(model: nn.Module) -> int:
    """Of the model that it stands for, however its weights are packed or sharded."""
    return sum(map(_logical_size, model.parameters()))


def held_tensors(model: nn.Module) -> list[Tensor]:
    """Every parameter, and the scales and tables that expand the quantised ones. Each once."""
    return with_states(model.parameters())


def describe(model: nn.Module) -> dict[str, Any]:
    """For a run's effective settings. Empty unless bitsandbytes holds some of the weights."""
    weights = [weight for weight in model.parameters() if _states(weight)]
    if not weights:
        return {}
    count, size = sum(map(_logical_size, weights)), sum(t.nbytes for t in with_states(weights))
    experts = sum(_logical_size(weight) for weight in weights if nf4_experts.is_packed(weight))
    return {
        "model.quantize": getattr(weights[0], "quant_type", "int8"),
        "model.quantized_parameters": count,
        "model.bytes_per_quantized_parameter": round(size / count, 4),
    } | ({"model.quantized_expert_parameters": experts} if experts else {})


def import_bitsandbytes() -> None:
    """PEFT imports it if it is installed, and it would then ask the hub for an unused kernel."""
    if not importlib.util.find_spec("bitsandbytes"):
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    before = {name: module for name, module in sys.modules.items() if name == "kernels"}
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        sys.modules.update(before)


def _logical_size(weight: Tensor) -> int:
    if state := getattr(weight, "quant_state", None):
        return math.prod(state.shape)
    return getattr(weight, "ds_numel", weight.numel())  # ZeRO-3 leaves it empty


def _states(weight: Tensor) -> list[Tensor]:
    found, state = [getattr(weight, "SCB", None)], getattr(weight, "quant_state", None)
    while state:  # the scales may be quantised in their turn
        found += [state.absmax, state.code, state.offset]
        state = state.state2
    return [tensor for tensor in found if isinstance(tensor, Tensor)]


def with_states(weights: Iterable[Tensor]) -> list[Tensor]:
    return list(dict.fromkeys(t for weight in weights for t in (weight, *_states(weight))))


def _int8_forward(layer: Any, inputs: Tensor) -> Tensor:
    """LLM.int8 also quantises activations, by the outliers of the whole batch. This does not."""
    output = _Int8Product.apply(inputs, layer.weight.data, layer.weight.SCB / 127)
    return output if layer.bias is None else output + layer.bias


class _Int8Product(torch.autograd.Function):
    """The weight is expanded again for the backward pass, so that only its bytes are held."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
        ctx.weight, ctx.scale = weight, scale
        return F.linear(inputs, (weight * scale[:, None]).to(inputs.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient @ (ctx.weight * ctx.scale[:, None]).to(gradient.dtype), None, None
