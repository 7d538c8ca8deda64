"""One module's names in the several classes of a model.

One layer is `model.layers.0` in a text class, `model.language_model.layers.0` in a text-and-vision
class, and `language_model.model.layers.0` under transformers 4. Only the wrappers differ.
"""

from torch import nn

PREFIX = "base_model.model."  # PEFT puts it before each saved name

_WRAPPERS = (
    *("base_model", "model", "language_model", "text_model"),
    *("module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"),  # torch's
)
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


def renamed(name: str, names: dict[str, str]) -> str:
    """`name`, with the module that it begins with spelt as `module_names` has it."""
    parts = name.split(".")
    for end in range(len(parts), 0, -1):
        own = names.get(without_wrappers(".".join(parts[:end])))
        if own and parts[end - 1] not in _PEFT_WRAPPERS:
            return ".".join([own, *parts[end:]])
    return name
