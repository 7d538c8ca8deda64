"""Writing an adapter that PEFT loads on the original base."""

import copy
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from grpo_frontier.worker.model.adapter_names import PREFIX, module_names, without_wrappers
from grpo_frontier.worker.model.lora import Factors, plain_loras, tuner_layers, untie_adapted_ends
from grpo_frontier.worker.model.source import ModelSource
from grpo_frontier.worker.model.start_adapter import StartAdapter

_TENSORS = "adapter_model.safetensors"
_AS_TRAINED = "as_trained"


def save_as_trained(model: Any, folder: Path) -> None:
    """The run's own adapter, where the saved one is absent or joined with the starting one."""
    (folder / _AS_TRAINED).mkdir(parents=True)
    save_file(adapter_tensors(model), folder / _AS_TRAINED / _TENSORS)


def read_as_trained(folder: Path, has_plain_base: bool) -> dict[str, Tensor] | None:
    """The tensors of the adapter that trained, from a model folder that a run saved."""
    places = [_AS_TRAINED, "adapter", "."] if has_plain_base else [_AS_TRAINED]
    files = (folder / place / _TENSORS for place in places)
    return next((load_file(file) for file in files if file.exists()), None)


def set_adapter_tensors(model: Any, tensors: dict[str, Tensor]) -> None:
    from peft import set_peft_model_state_dict

    if tensors.keys() != adapter_tensors(model).keys():
        raise ValueError("its adapter is not the one that its run's settings describe")
    set_peft_model_state_dict(model, {name.removeprefix(PREFIX): x for name, x in tensors.items()})


def save_adapter(model: Any, source: ModelSource, folder: Path) -> None:
    _write(model.peft_config["default"], adapter_tensors(model), source, folder)


@torch.no_grad()
def save_joined_adapter(
    model: Any,
    start: StartAdapter,
    trained: dict[tuple[str, str | None], Factors],
    source: ModelSource,
    folder: Path,
) -> None:
    """One adapter that does what the starting one and the trained one do together.

    Low-rank changes add up exactly, side by side in one adapter of their summed rank. A module that
    the starting adapter changed in another way is stored whole, as it now stands in `model`.
    """
    from peft import LoraConfig, inject_adapter_in_model

    untie_adapted_ends(model)
    for name, layer in reversed(tuner_layers(model).items()):  # over a quantised base
        if start.rewrites(without_wrappers(name)):
            layer.merge()
        model.set_submodule(name, layer.base_layer)
    vars(model).pop("peft_config", None)

    names = module_names(model)
    pieces: dict[tuple[str, str | None], list[Factors]] = {}
    for (module, parameter), factors in (*start.factors.items(), *trained.items()):
        if not start.rewrites(module):
            pieces.setdefault((module, parameter), []).append(factors)
    # PEFT wants a LoRA layer even if every module is stored whole: one that adds nothing.
    spare = (
        key
        for key, name in names.items()
        if isinstance(model.get_submodule(name), torch.nn.Linear | torch.nn.Embedding)
        and not start.rewrites(key)
    )
    targets = list(pieces) or [(next(spare), None)]
    rank = max((sum(f.down.shape[1] for f in both) for both in pieces.values()), default=1)
    outermost = [name for name in start.rewritten if not start.rewrites(name.rpartition(".")[0])]
    config = LoraConfig(
        r=rank,
        lora_alpha=rank,
        target_modules=[names[module] for module, parameter in targets if not parameter],
        target_parameters=[f"{names[m]}.{parameter}" for m, parameter in targets if parameter]
        or None,
        modules_to_save=sorted(names[module] for module in outermost) or None,
    )
    with warnings.catch_warnings(action="ignore"):  # of ties, which `start` has already followed
        inject_adapter_in_model(copy.deepcopy(config), model)
    for key, (down, up, scaling) in plain_loras(model).items():
        down.zero_()
        up.zero_()
        used = 0
        for factors in pieces.get(key, ()):
            place = slice(used, used := used + factors.down.shape[1])
            down[:, place], up[:, :, place] = factors.down, factors.up / scaling
    _write(config, adapter_tensors(model), source, folder)
    if source.tokenizer.name_or_path != source.base:  # the starting adapter's own
        source.tokenizer.save_pretrained(folder)


def adapter_tensors(model: Any) -> dict[str, Tensor]:
    from peft import get_peft_model_state_dict

    tensors = get_peft_model_state_dict(model, save_embedding_layers=False)
    return {PREFIX + name: tensor.clone().contiguous() for name, tensor in tensors.items()}


def _write(config: Any, tensors: dict[str, Tensor], source: ModelSource, folder: Path) -> None:
    local = Path(source.base)
    config.base_model_name_or_path = str(local.absolute()) if local.is_dir() else source.base
    config.revision, config.task_type = source.revision, "CAUSAL_LM"
    config.save_pretrained(folder)
    save_file(tensors, folder / _TENSORS)
