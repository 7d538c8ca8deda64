"""A model's size, read from its config without importing transformers."""

import math
from contextlib import suppress

from safetensors import SafetensorError, safe_open

from grpo_frontier.lab.config.hub import adapter_base, model_config, model_file
from grpo_frontier.spec import ModelSpec
from grpo_frontier.spec.defaults import ModelSize
from grpo_frontier.spec.shapes import SHAPES

# Models in conf/, so that composing any shipped option needs no network.
_SHIPPED = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ModelSize(576, 8192, 134_515_008),
    "HuggingFaceTB/SmolLM2-360M-Instruct": ModelSize(960, 8192, 361_821_120),
    "Qwen/Qwen3.5-0.8B": ModelSize(1024, 262_144, 752_393_024),  # the estimate is off for a hybrid
}


def model_size(model: ModelSpec) -> ModelSize:
    """Empty for a model that cannot be found. The worker says what is wrong with that one."""
    if model.name in _SHIPPED:
        return _SHIPPED[model.name]
    name, revision = model.name, model.revision
    config = SHAPES.get(name) or model_config(name, revision, "config.json", fetch=True)
    if not config and (base := adapter_base(model, fetch=True)):
        config = model_config(base.name, base.revision, "config.json", fetch=True)
    config = config | (config.get("text_config") or {})

    def size(*keys: str) -> int:
        return next((n for key in keys if type(n := config.get(key)) is int and n > 0), 0)

    width = size("hidden_size", "n_embd", "d_model", "n_embed")
    heads = size("num_attention_heads") or 1
    kv_heads, head_size = size("num_key_value_heads") or heads, size("head_dim") or width // heads
    experts = size("num_experts", "num_local_experts", "n_routed_experts") or 1
    inner = experts * (size("moe_intermediate_size", "intermediate_size") or 3 * width)
    # The rows of every matrix, in a model with gated MLPs.
    rows = size("num_hidden_layers", "n_layer") * (2 * (heads + kv_heads) * head_size + 3 * inner)
    rows += size("vocab_size") * (1 if config.get("tie_word_embeddings", True) else 2)
    context = size("max_position_embeddings", "n_positions", "max_seq_len")
    return ModelSize(width or None, context or None, width * rows or None)


def parameter_count(model: ModelSpec) -> int | None:
    """Exact where the weights are on this machine. The estimate can be double for a hybrid."""
    is_known = model.name in SHAPES | _SHIPPED
    config = None if is_known else model_file(model.name, model.revision, "config.json")
    stored = 0
    for file in config.parent.glob("model*.safetensors") if config else ():
        with suppress(OSError, SafetensorError), safe_open(file, "numpy") as tensors:
            names = tensors.keys()
            stored += sum(math.prod(tensors.get_slice(name).get_shape()) for name in names)
    return stored or model_size(model).parameters
