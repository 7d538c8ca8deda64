"""Models that need no download: built-in shapes for random weights, and a byte tokenizer."""

from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

from grpo_frontier.spec import ModelSpec
from grpo_frontier.spec.shapes import SHAPES

_END_ID = 256


def has_shape(spec: ModelSpec) -> bool:
    return spec.name in SHAPES and not spec.revision


def is_built_in(spec: ModelSpec) -> bool:
    return spec.name == "tiny" or (spec.init == "random" and has_shape(spec))


def built_in_config(name: str) -> Any:
    return AutoConfig.for_model(**SHAPES[name], bos_token_id=None, eos_token_id=_END_ID)


def byte_tokenizer() -> Any:
    """One token per byte, and an end token."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>")
