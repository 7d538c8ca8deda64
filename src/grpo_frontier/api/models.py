"""A loaded model as a folder, which the run opens as it does any other."""

import sys
from collections.abc import Set
from pathlib import Path
from typing import Any

from grpo_frontier.errors import BadInput, first_line


def save_model(given: Any, keys: Set[str], folder: Path) -> None:
    """`given` is a model or (model, tokenizer), and stays as it is. `keys` are the settings'."""
    model, tokenizer = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
    _check(model, keys)
    tokenizer = _tokenizer_of(model) if tokenizer is None else tokenizer
    if not (hasattr(tokenizer, "save_pretrained") and hasattr(tokenizer, "encode")):
        kind = type(tokenizer).__name__
        raise BadInput(f"In model=(model, tokenizer), the tokenizer is of type {kind}.")
    try:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    except Exception as error:  # the libraries' failures share no base class
        raise BadInput(f"model= cannot be stored in {folder}: {first_line(error)}.") from error


def _check(model: Any, keys: Set[str]) -> None:
    if getattr(model, "peft_config", None):
        raise BadInput(
            "model= has an adapter. To start from it, call the PeftModel's save_pretrained(folder) "
            "and give that folder, or give its merge_and_unload(). To drop an untrained one, give "
            "its unload(). In each case, also set lora=r16 to train a new adapter, or lora=none to "
            "train all weights."
        )
    # A class of the user's own would be loaded as its parent, without what it changes.
    is_known = type(model).__module__.startswith(("transformers.", "transformers_modules."))
    if not (is_known and hasattr(model, "generate")):
        raise BadInput(
            f"model= is of type {type(model).__name__}. Give a name or a path alone, or what "
            "AutoModelForCausalLM loads, alone or as (model, tokenizer)."
        )
    is_frozen = not all(weight.requires_grad for weight in model.parameters())
    if is_frozen and not keys & {"lora", "lora.rank"}:
        raise BadInput(
            "model= has frozen weights, but a run only starts from its values, and the settings "
            "say what is trained. Set lora=r16 for an adapter, or lora=none to train all of them."
        )


def _tokenizer_of(model: Any) -> Any:
    loader = sys.modules["transformers"].AutoTokenizer  # the caller's own import
    try:
        return loader.from_pretrained(model.name_or_path, trust_remote_code=False)
    except Exception:
        raise BadInput(
            f"model= has no tokenizer at {model.name_or_path or 'a name or path of its own'}. "
            "Give both, as model=(model, tokenizer)."
        ) from None
