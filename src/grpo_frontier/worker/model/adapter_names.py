"""One module's names in the several classes of a model.

One layer is `model.layers.0` in a text class, `model.language_model.layers.0` in a text-and-vision
class, and `language_model.model.layers.0` under transformers 4. Only the wrappers differ.
"""

import re

from torch import nn

PREFIX = "base_model.model."  # PEFT puts it before each saved name

_WRAPPERS = ("base_model", "model", "language_model", "text_model", "module", "_orig_mod")
_PEFT_WRAPPERS = ("base_layer", "original_module", "token_adapter")  # inside an adapted module


def without_wrappers(name: str) -> str:
    parts = name.replace("vision_tower.vision_model", "vision_tower").split(".")
    return ".".join(part for part in parts if part not in _WRAPPERS + _PEFT_WRAPPERS)


def is_within(module: str, others: set[str]) -> bool:
    return any(f"{module}.".startswith(f"{other}.") for other in others)


def module_names(model: nn.Module) -> dict[str, str]:
    """The model's name for each module, by its name without wrappers."""
    names = (name for name, _ in model.named_modules())
    return {without_wrappers(n): n for n in names if n and n.rpartition(".")[2] not in _WRAPPERS}


def key_mapping(model: nn.Module) -> dict[str, str]:
    """For PEFT: patterns for the start of a name in any class, each with its start in `model`."""
    wrappers, mapping = rf"^(({'|'.join(_WRAPPERS)})\.)*", {}
    for bare, name in module_names(model).items():
        if "." not in bare:
            inner = r"(\.vision_model)?" if bare == "vision_tower" else ""
            mapping[rf"{wrappers}{bare}{inner}(?=\.|$)"] = name
    return mapping


def renamed(name: str, mapping: dict[str, str]) -> str:
    found = (re.sub(old, new, name) for old, new in mapping.items() if re.match(old, name))
    return next(found, name)
