"""Tiny text-and-vision checkpoints, saved as their makers save them."""

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from grpo_frontier.worker.model.shapes import byte_tokenizer
from tests.models import SMALL

_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}
_QWEN_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 32,
    "patch_size": 2,
    "num_position_embeddings": 4,
}
_LLAMA4_PROJECTOR = {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}
_WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
_GEMMA4 = {
    "pad_token_id": 0,
    "global_head_dim": 16,
    "vocab_size_per_layer_input": 300,
    "hidden_size_per_layer_input": 4,
}

# model type: what its text config adds to the usual tiny one, and the rest of its config
CONFIGS = {
    "gemma3": (_WINDOWS, {"vision_config": _VISION, "mm_tokens_per_image": 4}),
    "gemma4": (
        _WINDOWS | _GEMMA4,
        {"vision_config": _VISION | {"num_key_value_heads": 2, "position_embedding_size": 4}},
    ),
    "qwen3_5": (_HYBRID, {"vision_config": _QWEN_VISION}),
    "llama4": (
        {"num_local_experts": 2, "intermediate_size_mlp": 8, "num_hidden_layers": 1},
        {"vision_config": _VISION | _LLAMA4_PROJECTOR},
    ),
    "mistral3": (
        {"model_type": "mistral", "num_hidden_layers": 1},
        {"vision_config": _VISION | {"model_type": "pixtral", "head_dim": 8}},
    ),
}


def save_composite(folder, model_type, text=None, **more):
    torch.manual_seed(0)
    own_text, rest = CONFIGS[model_type]
    text_config = SMALL | own_text | (text or {})
    config = AutoConfig.for_model(model_type, text_config=text_config, **rest | more)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def whole_model(name):
    return AutoModelForImageTextToText.from_pretrained(name, attn_implementation="eager").eval()
