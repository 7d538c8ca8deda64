"""Adding and merging the run's LoRA adapter. PEFT is imported only by runs that use one."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn

from grpo_frontier.errors import BadInput
from grpo_frontier.spec import LoraSpec
from grpo_frontier.worker.model import multimodal
from grpo_frontier.worker.model.adapter_names import without_wrappers
from grpo_frontier.worker.model.rounding import Rounding


class Factors(NamedTuple):
    """A weight's change is up @ down, for each of its experts. An ordinary layer has one."""

    down: Tensor  # [experts, rank, in]
    up: Tensor  # [experts, out, rank]


def add_lora(model: Any, spec: LoraSpec, notice: Callable[[str], None]) -> None:
    from peft import LoraConfig, inject_adapter_in_model

    # Such a router returns its choice of experts too, to which PEFT cannot add.
    routers = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and type(module).__name__.endswith("Router")
    ]
    others = "|".join(map(re.escape, [*multimodal.other_parts(model), *routers]))
    excluded = rf"({others})(\..*)?" if others else None
    modules = {n: m for n, m in model.named_modules() if not re.fullmatch(excluded or "", n)}
    experts = {
        f"{name}.{leaf}": weight
        for name, module in modules.items()
        for leaf, weight in module.named_parameters(recurse=False)
        if weight.ndim == 3 and min(weight.shape) > 1 and not isinstance(module, nn.Conv1d)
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
        inject_adapter_in_model(config, model)
    except ValueError as error:
        cause = str(error).splitlines()[0]
        raise BadInput(f"LoRA cannot adapt these modules ({cause}). Set lora.targets.") from error
    for weight in model.parameters():
        if weight.requires_grad:  # beside a quantised weight, PEFT makes them float32
            weight.data = weight.data.to(model.get_input_embeddings().weight.dtype)
    if experts:
        notice(_about_experts(model, _last_parts(experts, 2)))


def adapted_names(model: Any) -> list[str]:
    """What has an adapter, as `lora.targets` would name it."""
    weights = (
        f"{without_wrappers(name).rpartition('.')[2]}.{layer.parameter_name}"
        if hasattr(layer, "parameter_name")
        else name.rpartition(".")[2]
        for name, layer in tuner_layers(model).items()
    )
    return sorted(set(weights))


def tuner_layers(model: nn.Module) -> dict[str, Any]:
    """Outermost first. The adapter of one of a module's parameters may wrap that of another."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    return {name: m for name, m in model.named_modules() if isinstance(m, BaseTunerLayer)}


@contextmanager
def adapter_off(model: nn.Module) -> Iterator[None]:
    layers = tuner_layers(model).values()
    for layer in layers:
        layer.enable_adapters(False)
    try:
        yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)


def low_rank_factors(model: nn.Module) -> dict[tuple[str, str | None], Factors]:
    """Each plain LoRA's, on the host, by its module and the parameter that it targets, if any."""
    factors = {}
    for key, (down, up, scaling) in plain_loras(model).items():
        factors[key] = Factors(down.detach().float().cpu(), up.detach().float().cpu() * scaling)
    return factors


def plain_loras(model: nn.Module) -> dict[tuple[str, str | None], tuple[Tensor, Tensor, float]]:
    """Views of their weights, in the shapes of `Factors`, and their scaling."""
    from peft.tuners.adalora import AdaLoraLayer
    from peft.tuners.lora import LoraLayer

    found = {}
    for name, layer in tuner_layers(model).items():
        if not isinstance(layer, LoraLayer) or isinstance(layer, AdaLoraLayer):
            continue
        if "default" in layer.lora_A:
            down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
        else:
            down, up = layer.lora_embedding_A["default"], layer.lora_embedding_B["default"]
        if layer.lora_variant or layer.lora_bias["default"] or down.ndim != 2:
            continue
        experts = getattr(layer, "num_experts", 1)
        key = without_wrappers(name), getattr(layer, "parameter_name", None)
        found[key] = (
            down.view(experts, -1, down.shape[1]),
            up.view(len(up), -1, experts).permute(2, 0, 1),
            layer.scaling["default"],
        )
    return found


def adapted_weight(layer: Any) -> Tensor:
    weight: Tensor = layer.get_param() if hasattr(layer, "get_param") else layer.base_layer.weight
    return weight


def merge_adapter(model: Any) -> Rounding:
    """Returns what the weights' precision lost of it."""
    untie_adapted_ends(model)
    rounding = Rounding()
    for name, layer in reversed(tuner_layers(model).items()):
        rounding.add_change(adapted_weight(layer), layer.get_delta_weight("default"))
        layer.merge()
        model.set_submodule(name, layer.base_layer)
    del model.peft_config
    return rounding


def untie_adapted_ends(model: Any) -> None:
    """Merging an adapter into a tied head would change the embeddings too."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    embeddings, head = (getattr(end, "base_layer", end) for end in ends)
    if (embeddings, head) != ends and head.weight is embeddings.weight:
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
