"""Adding and merging LoRA adapters. PEFT is imported only by runs that use one."""

import copy
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from grpo_frontier.errors import BadInput, first_line
from grpo_frontier.spec import LoraSpec
from grpo_frontier.worker.model import multimodal, nf4_experts
from grpo_frontier.worker.model.adapter_names import is_within, module_names, without_wrappers
from grpo_frontier.worker.runtime.scratch import read_tensor, write_tensor

# PEFT's names for the adapter that trains, and for the frozen one that the run may start from.
TRAINED, START = "default", "start"


class Factors(NamedTuple):
    """A weight's change is up @ down, for each of its experts. An ordinary layer has one."""

    down: Tensor  # [experts, rank, in]
    up: Tensor  # [experts, out, rank]


Target = tuple[str, str | None]  # a module, and the parameter if PEFT targets that instead
LowRank = dict[Target, Factors]


def add_lora(model: Any, spec: LoraSpec, notice: Callable[[str], None]) -> None:
    from peft import LoraConfig

    # Such a router returns its choice of experts too, to which PEFT cannot add.
    routers = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and type(module).__name__.endswith("Router")
    ]
    others = "|".join(map(re.escape, [*multimodal.other_parts(model), *routers]))
    excluded = rf"({others})(\..*)?" if others else None
    modules = {
        name: module
        for name, module in model.named_modules()
        # A recurrent layer reads its convolution's weight directly, and would skip an adapter.
        if not (re.fullmatch(excluded or "", name) or isinstance(module, nn.Conv1d))
    }
    experts = {
        f"{name}.{leaf}": weight
        for name, module in modules.items()
        for leaf, weight in module.named_parameters(recurse=False)
        if (weight.ndim == 3 and min(weight.shape) > 1) or nf4_experts.is_packed(weight)
    }
    module_targets, expert_targets = [], []
    for target in spec.targets:
        if any(f".{name}".endswith(f".{target}") for name in modules):
            module_targets.append(target)
        elif any(f".{name}".endswith(f".{target}") for name in experts):
            expert_targets.append(target)
        else:
            linear = (n for n, module in modules.items() if isinstance(module, nn.Linear))
            known = _last_parts(linear, 1) + _last_parts(experts, 2)
            raise BadInput(f"lora.targets names {target}; this model has {', '.join(known)}.")
    config = LoraConfig(
        r=spec.rank,
        lora_alpha=spec.alpha,
        target_modules=module_targets if spec.targets else "all-linear",
        target_parameters=expert_targets or None,
        exclude_modules=excluded,
    )
    try:
        _inject(config, model, TRAINED)
    except ValueError as error:
        cause = first_line(error)
        raise BadInput(f"LoRA cannot adapt these modules ({cause}). Set lora.targets.") from error
    use_adapters(model, START, TRAINED)
    if experts:
        notice(_about_experts(model, _last_parts(experts, 2)))


@torch.no_grad()
def add_factors(model: Any, parts: Sequence[LowRank], adapter: str, whole: set[str]) -> Any:
    """Give a model without adapters one that is the sum of `parts`. Returns its config.

    Low-rank changes add up exactly, side by side in one adapter of their summed rank. The modules
    in `whole` get no factors: the adapter holds a copy of them instead.
    """
    from peft import LoraConfig
    from peft.utils.constants import DUMMY_TARGET_MODULES

    names = module_names(model)
    pieces: dict[Target, list[Factors]] = {}
    for target, factors in (item for part in parts for item in part.items()):
        if not is_within(target[0], whole):
            pieces.setdefault(target, []).append(factors)
    rank = max((sum(f.down.shape[1] for f in both) for both in pieces.values()), default=1)
    outermost = [name for name in whole if not is_within(name.rpartition(".")[0], whole)]
    modules = [names[module] for module, parameter in pieces if not parameter]
    parameters = [f"{names[module]}.{parameter}" for module, parameter in pieces if parameter]
    config = LoraConfig(
        r=rank,
        lora_alpha=rank,
        target_modules=modules if pieces else DUMMY_TARGET_MODULES,  # Every module may be whole.
        target_parameters=parameters or None,
        modules_to_save=sorted(names[module] for module in outermost) or None,
    )
    # PEFT warns of tied weights, which the factors allow for, and draws factors that we overwrite.
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        _inject(copy.deepcopy(config), model, adapter)
    for target, (down, up, scaling) in plain_loras(model, adapter).items():
        down.zero_()
        up.zero_()
        used = 0
        for factors in pieces.get(target, ()):
            place = slice(used, used := used + factors.down.shape[1])
            down[:, place], up[:, :, place] = factors.down, factors.up / scaling
    return config


def use_adapters(model: Any, *adapters: str) -> None:
    """Only these take part in the forward pass, and only TRAINED ever has a gradient."""
    for layer in tuner_layers(model).values():
        layer.set_adapter([adapter for adapter in adapters if adapter in layer.r])
        layer.set_requires_grad(START, False)


def _inject(config: Any, model: Any, adapter: str) -> None:
    from peft import inject_adapter_in_model

    vars(model).pop("peft_config", None)  # it would describe START, which the layers hold anyway
    inject_adapter_in_model(config, model, adapter)
    for name, weight in model.named_parameters():
        if ".lora_" in name:  # beside a quantised weight, PEFT makes them float32
            weight.data = weight.data.to(model.get_input_embeddings().weight.dtype)


def adapted_names(model: Any) -> list[str]:
    """What has an adapter, as `lora.targets` would name it."""
    weights = (
        f"{without_wrappers(name).rpartition('.')[2]}.{layer.parameter_name}"
        if hasattr(layer, "parameter_name")
        else name.rpartition(".")[2]
        for name, layer in tuner_layers(model).items()
        if TRAINED in layer.r
    )
    return sorted(set(weights))


def tuner_layers(model: nn.Module) -> dict[str, Any]:
    """Outermost first. The adapter of one of a module's parameters may wrap that of another."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    return {name: m for name, m in model.named_modules() if isinstance(m, BaseTunerLayer)}


@contextmanager
def adapter_off(model: nn.Module) -> Iterator[None]:
    use_adapters(model, START)
    try:
        yield
    finally:
        use_adapters(model, START, TRAINED)


def low_rank_factors(model: nn.Module, adapter: str = TRAINED) -> LowRank:
    """A float32 copy of each plain LoRA on the host, with its scaling folded in."""
    factors = {}
    for key, (down, up, scaling) in plain_loras(model, adapter).items():
        factors[key] = Factors(down.detach().float().cpu(), up.detach().float().cpu() * scaling)
    return factors


def plain_loras(
    model: nn.Module, adapter: str = TRAINED
) -> dict[Target, tuple[Tensor, Tensor, float]]:
    """For each plain LoRA, views of its weights in the shapes of `Factors`, and its scaling."""
    from peft.tuners.adalora import AdaLoraLayer
    from peft.tuners.lora import LoraLayer

    found = {}
    for name, layer in tuner_layers(model).items():
        if (
            not isinstance(layer, LoraLayer)
            or isinstance(layer, AdaLoraLayer)
            or adapter not in layer.r
        ):
            continue
        if adapter in layer.lora_A:
            down, up = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
        else:
            down, up = layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter]
        if layer.lora_variant or layer.lora_bias[adapter] or down.ndim != 2:
            continue
        experts = getattr(layer, "num_experts", 1)
        key = without_wrappers(name), getattr(layer, "parameter_name", None)
        found[key] = (
            down.view(experts, -1, down.shape[1]),
            up.view(len(up), -1, experts).permute(2, 0, 1),
            layer.scaling[adapter],
        )
    return found


def lone_loras(model: nn.Module) -> dict[str, Any]:
    """The linear layers whose only adapter is the one that trains, which is a plain LoRA."""
    layers = tuner_layers(model) if hasattr(model, "peft_config") else {}
    return {
        name: layer
        for name, layer in layers.items()
        if isinstance(layer.base_layer, nn.Linear)
        and list(layer.lora_A) == [TRAINED]
        and not hasattr(layer, "parameter_name")
    }


def adapted_weight(layer: Any) -> Tensor:
    weight: Tensor = layer.get_param() if hasattr(layer, "get_param") else layer.base_layer.weight
    return weight


@torch.no_grad()
def merge_adapters(
    models: Sequence[Any], merges: Callable[[str], bool], in_place: bool = True
) -> None:
    """Take every adapter out, and add it to its weight in the modules that `merges` picks.

    The first of `models` is the text model. The others may share layers with it.
    """
    untie_adapted_ends(models[0], merges)
    done = set()
    for model in models:
        for name, layer in reversed(tuner_layers(model).items()):
            if merges(without_wrappers(name)) and layer not in done:
                weight = adapted_weight(layer)
                weight.data = weight.data if in_place else weight.clone()
                weight += sum(layer.get_delta_weight(x).to(weight.device) for x in layer.r)
                done.add(layer)
            model.set_submodule(name, layer.base_layer)
        vars(model).pop("peft_config", None)


@contextmanager
def weights_restored(model: nn.Module, scratch: Path) -> Iterator[None]:
    """The adapted weights wait in a file meanwhile: subtracting would not give their bits back."""
    weights = [adapted_weight(layer).detach() for layer in tuner_layers(model).values()]
    places = list(zip(weights, accumulate((w.nbytes for w in weights), initial=0), strict=False))
    with TemporaryFile(dir=scratch) as file:
        for weight, offset in places:
            write_tensor(file, weight, offset)
        try:
            yield
        finally:
            for weight, offset in places:
                weight.copy_(read_tensor(file, weight.new_empty(weight.shape), offset))


def untie_adapted_ends(model: Any, merges: Callable[[str], bool] = lambda module: True) -> None:
    """Merging an adapter into a tied head would change the embeddings too."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    embeddings, head = (getattr(end, "base_layer", end) for end in ends)
    adapted = (name for name, layer in tuner_layers(model).items() if layer in ends)
    if any(merges(without_wrappers(name)) for name in adapted) and head.weight is embeddings.weight:
        head.weight = nn.Parameter(head.weight.detach().clone())


def _about_experts(model: Any, experts: list[str]) -> str:
    adapted = adapted_names(model)
    message = f"LoRA adapts {', '.join(adapted)}."
    if frozen := [name for name in experts if name not in adapted]:
        message += (
            " The experts stay frozen, as they are not linear layers. To adapt them too, set "
            f"lora.targets=[{','.join(adapted + frozen)}]."
        )
    return message


def _last_parts(names: Any, count: int) -> list[str]:
    return sorted({".".join(name.split(".")[-count:]) for name in names})
