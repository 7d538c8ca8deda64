"""Models that need no download: built-in shapes for random weights, and a byte tokenizer."""

from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

from grpo_frontier.spec import ModelSpec

_END_ID = 256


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


_SHAPES: dict[str, dict[str, Any]] = {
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
}


def has_shape(spec: ModelSpec) -> bool:
    return spec.name in _SHAPES and not spec.revision


def is_built_in(spec: ModelSpec) -> bool:
    return spec.name == "tiny" or (spec.init == "random" and has_shape(spec))


def built_in_config(name: str) -> Any:
    return AutoConfig.for_model(**_SHAPES[name], bos_token_id=None, eos_token_id=_END_ID)


def byte_tokenizer() -> Any:
    """One token per byte, and an end token."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>")
