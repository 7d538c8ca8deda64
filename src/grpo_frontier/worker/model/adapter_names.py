"""Matching an adapter's names to a model's, when it was made on another class of that model.

One layer is `model.layers.0` in a text class, `model.language_model.layers.0` in a text-and-vision
class, and `language_model.model.layers.0` under transformers 4. Only the wrappers differ.
"""

import re
from typing import Any

from torch import Tensor, nn

from grpo_frontier.errors import BadInput

PREFIX = "base_model.model."  # PEFT puts it before each saved name

_WRAPPERS = {
    "base_model",
    "model",
    "language_model",
    "text_model",
    "module",
    "_orig_mod",
    "_checkpoint_wrapped_module",
    "_fsdp_wrapped_module",
}
_PEFT_WRAPPERS = {"base_layer", "original_module", "token_adapter"}  # inside an adapted module


def without_wrappers(name: str) -> str:
    parts = name.replace("vision_tower.vision_model", "vision_tower").split(".")
    return ".".join(part for part in parts if part not in _WRAPPERS | _PEFT_WRAPPERS)


def is_within(module: str, others: set[str]) -> bool:
    return any(f"{module}.".startswith(f"{other}.") for other in others)


def module_names(model: nn.Module) -> dict[str, str]:
    """The model's name for each module, by its name without wrappers."""
    names = (name for name, _ in model.named_modules())
    return {without_wrappers(n): n for n in names if n and n.rpartition(".")[2] not in _WRAPPERS}


def match_names(config: Any, tensors: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """The tensors under the model's names. If those differ, `config` is changed to follow."""
    ours = module_names(model)
    matched: dict[str, Tensor] = {}
    modules: dict[str, tuple[str, str]] = {}  # by key: its module's name there, and here
    for key, tensor in tensors.items():
        parts, renamed = key.removeprefix(PREFIX).split("."), key
        for end in range(len(parts) - 1, 0, -1):
            theirs = ".".join(parts[:end])
            if parts[end - 1] not in _PEFT_WRAPPERS and (
                name := ours.get(without_wrappers(theirs))
            ):
                # A model's own state dict also has the adapter's name in each key.
                rest = [part for part in parts[end:] if part != "default"]
                renamed = PREFIX + ".".join([name, *rest])
                modules[renamed] = theirs, name
                break
        if renamed in matched:
            raise BadInput(f"it holds {key} twice, under different names")
        matched[renamed] = tensor
    if any(theirs != name for theirs, name in modules.values()):
        _rename_in_config(config, modules, ours)
    return matched


def _rename_in_config(
    config: Any, modules: dict[str, tuple[str, str]], ours: dict[str, str]
) -> None:
    """Its patterns were written for the other names, so list the modules that it has tensors of."""
    from peft.mapping import PEFT_TYPE_TO_PREFIX_MAPPING
    from peft.utils.other import get_pattern_key

    mark = f".{PEFT_TYPE_TO_PREFIX_MAPPING[config.peft_type]}"
    adapted = dict(names for key, names in modules.items() if mark in key)
    for field in ("rank_pattern", "alpha_pattern"):
        if pattern := getattr(config, field, None):
            keys = {name: get_pattern_key(pattern, theirs) for theirs, name in adapted.items()}
            by_name = {re.escape(name): pattern[k] for name, k in keys.items() if k in pattern}
            setattr(config, field, by_name | pattern)

    def renamed(target: str) -> str:
        return ours.get(without_wrappers(target), target)

    owners: tuple[str, ...] = ()
    if parameters := getattr(config, "target_parameters", None):
        pairs = [target.rpartition(".") for target in parameters]
        config.target_parameters = [renamed(owner) + dot + leaf for owner, dot, leaf in pairs]
        owners = tuple(renamed(owner) for owner, _, _ in pairs if owner)
    if getattr(config, "feedforward_modules", None):
        wanted = config.feedforward_modules
        config.feedforward_modules = {
            name
            for theirs, name in adapted.items()
            if (
                re.fullmatch(wanted, theirs)
                if isinstance(wanted, str)
                else theirs.endswith(tuple(wanted))
            )
        }
    config.target_modules = {name for name in adapted.values() if not name.endswith(owners)}
    config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
    if whole := getattr(config, "modules_to_save", None):
        paths = (theirs.split(".") for key, (theirs, _) in modules.items() if mark not in key)
        holders = {".".join(path[: end + 1]) for path in paths for end in range(len(path))}
        config.modules_to_save = sorted(renamed(n) for n in holders if n.endswith(tuple(whole)))
