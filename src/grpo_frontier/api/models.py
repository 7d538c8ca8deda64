"""A loaded model as a folder, which the run opens as it does any other."""

import copy
import json
import sys
from collections.abc import Set
from pathlib import Path
from typing import Any

from grpo_frontier.errors import BadInput, first_line
from grpo_frontier.spec.objects import BASE


def save_model(given: Any, keys: Set[str], folder: Path) -> None:
    """`given` is a model or (model, tokenizer), and stays as it is. `keys` are the settings'."""
    model, tokenizer = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    _check(model, base, keys)
    tokenizer = _tokenizer_of(base) if tokenizer is None else tokenizer
    if not (hasattr(tokenizer, "save_pretrained") and hasattr(tokenizer, "encode")):
        kind = type(tokenizer).__name__
        raise BadInput(f"In model=(model, tokenizer), the tokenizer is of type {kind}.")
    try:
        if model is base:
            model.save_pretrained(folder)
        else:
            _save_with_base(model, folder)
            tokenizer.save_pretrained(folder / BASE)
        tokenizer.save_pretrained(folder)
    except Exception as error:  # the libraries' failures share no base class
        raise BadInput(f"model= cannot be stored in {folder}: {first_line(error)}.") from error


def _check(model: Any, base: Any, keys: Set[str]) -> None:
    # A class of the user's own would be loaded as its parent, without what it changes.
    is_known = type(base).__module__.startswith(("transformers.", "transformers_modules."))
    if not (is_known and hasattr(base, "generate")):
        raise BadInput(
            f"model= is of type {type(base).__name__}. Give a name or a path alone, or what "
            "AutoModelForCausalLM or PEFT loads, alone or as (model, tokenizer)."
        )
    adapters = list(getattr(model, "peft_config", ()))
    if adapters and (
        model is base
        or adapters != ["default"]
        or any(getattr(layer, "merged_adapters", None) for layer in model.modules())
    ):
        raise BadInput(
            f"model= has the adapters {adapters}. Give a PeftModel with one unmerged adapter that "
            "is called default, or save the adapter and give its folder."
        )
    is_frozen = not all(weight.requires_grad for weight in model.parameters())
    if (adapters or is_frozen) and not keys & {"lora", "lora.rank"}:
        rank = getattr(model.peft_config["default"], "r", 16) if adapters else 16
        raise BadInput(
            f"model= has {'an adapter' if adapters else 'frozen weights'}, but a run only starts "
            f"from its values, and the settings say what is trained. Set lora.rank={rank}, with "
            "any lora.alpha and lora.targets, for a new adapter on top; or lora=none for all."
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


def _save_with_base(model: Any, folder: Path) -> None:
    """The base in memory may not be the one that its name would load."""
    model.save_pretrained(folder, save_embedding_layers=False)
    shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    copy.deepcopy(model, shared).unload().save_pretrained(folder / BASE)
    (folder / "README.md").unlink(missing_ok=True)
    file = folder / "adapter_config.json"
    config = json.loads(file.read_text()) | {"base_model_name_or_path": BASE, "revision": None}
    if isinstance(config.get("target_modules"), list):  # a set, in another order in each process
        config["target_modules"].sort()
    file.write_text(json.dumps(config, indent=2))
