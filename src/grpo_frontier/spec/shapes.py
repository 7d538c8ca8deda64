"""The models whose shapes are built in, as arguments of their transformers configs."""

from typing import Any


def _qwen3(width: int, inner: int, layers: int, heads: int, tied: bool = True) -> dict[str, Any]:
    return {
        "model_type": "qwen3",
        "vocab_size": 151_936,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40_960,
        "tie_word_embeddings": tied,
    }


SHAPES: dict[str, dict[str, Any]] = {
    "tiny": {
        "model_type": "llama",
        "vocab_size": 512,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
        "initializer_range": 0.2,  # at the usual 0.02, every token is about equally likely
    },
    "Qwen/Qwen3-0.6B": _qwen3(width=1024, inner=3072, layers=28, heads=16),
    "Qwen/Qwen3-4B": _qwen3(width=2560, inner=9728, layers=36, heads=32),
    "Qwen/Qwen3-8B": _qwen3(width=4096, inner=12_288, layers=36, heads=32, tied=False),
    "Qwen/Qwen3-14B": _qwen3(width=5120, inner=17_408, layers=40, heads=40, tied=False),
    "Qwen/Qwen3-32B": _qwen3(width=5120, inner=25_600, layers=64, heads=64, tied=False),
    "Qwen/Qwen3-30B-A3B": {
        **_qwen3(width=2048, inner=6144, layers=48, heads=32, tied=False),
        "model_type": "qwen3_moe",
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "Qwen/Qwen3.5-0.8B": {  # its text model, in which three layers of four are recurrent
        **_qwen3(width=1024, inner=3584, layers=24, heads=8),
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "max_position_embeddings": 262_144,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
    },
}
