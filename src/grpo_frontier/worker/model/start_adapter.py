"""Making a saved adapter part of the starting model: all of it, or the run is refused."""

import copy
import re
import textwrap
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from grpo_frontier.errors import BadInput, is_out_of_memory
from grpo_frontier.spec import RunSpec
from grpo_frontier.worker.model import capabilities, lora, multimodal, quantized
from grpo_frontier.worker.model.adapter_files import AdapterFiles
from grpo_frontier.worker.model.adapter_names import (
    PREFIX,
    is_within,
    module_names,
    renamed,
    without_wrappers,
)

# PEFT's other ways to start an adapter also change the base's weights, each time that it loads.
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
_MOST_ROUNDING = 0.05  # the error of a merged change, relative to the change


@dataclass(frozen=True)
class StartAdapter:
    """What it changed, by names without wrappers. An adapter that replaces it must do the same."""

    factors: lora.LowRank
    rewritten: set[str]  # the modules whose change is not of low rank
    is_for_text_class: bool  # it was made on the text model of a text-and-vision checkpoint
    changes_base: bool  # some of it is in the weights, and not beside them as START

    def rewrites(self, module: str) -> bool:
        return is_within(module, self.rewritten)


def apply_adapter(
    whole: Any, files: AdapterFiles, base: str, resized: bool, spec: RunSpec
) -> StartAdapter:
    try:
        with warnings.catch_warnings(action="ignore"):  # PEFT only warns of what is refused here
            start, rounding = _apply(whole, files, resized, spec)
    except (KeyError, RuntimeError, TypeError, ValueError, BadInput) as error:
        if is_out_of_memory(error):
            raise
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        cause = textwrap.shorten(cause, 300).rstrip(".")
        raise BadInput(
            f"The adapter {files.name} cannot be applied to {base}: {cause}. Check "
            "base_model_name_or_path in its adapter_config.json, or merge it into the model that "
            "it was made on, and give that folder as model.name."
        ) from error
    has_begun = spec.resume or (spec.eval.only and spec.lora.rank)  # a stored run began this way
    if rounding > _MOST_ROUNDING and not has_begun:
        raise BadInput(
            f"Merging the adapter {files.name} into {spec.model.dtype} weights would put its "
            f"change off by {rounding:.0%}. Set model.dtype=float32. A plain LoRA also stays "
            "whole with lora=r16 and sampler=native. To accept the rounding, merge it first, as "
            f"grpo-frontier export --dtype {spec.model.dtype} does, and give that folder."
        )
    return start


@torch.no_grad()
def _apply(
    whole: Any, files: AdapterFiles, resized: bool, spec: RunSpec
) -> tuple[StartAdapter, float]:
    """Also returns what merging rounded away."""
    from peft.utils.other import AuxiliaryTrainingWrapper

    config, tensors = files.config(), files.tensors()
    if config.is_prompt_learning or config.is_adaption_prompt:
        raise BadInput(f"{config.peft_type.value} adds to the prompt, and changes no weights")
    if damaged := [key for key, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise BadInput(f"{damaged[0]} is not finite")
    model = _class_made_on(whole, tensors)
    if model is None:
        model, tensors = whole, _fitted(whole, config, tensors)
    rewritten = _overwritten(model, tensors)
    if resized:  # any new rows that it does not bring were drawn at random
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        rewritten |= {name for name, module in model.named_modules() if module in ends}

    adapted = _loaded(model, config, tensors)
    expected = capabilities.some_logits(model)
    keeps_base = getattr(config, "init_lora_weights", True) in _INITS_THAT_KEEP_THE_BASE
    factors = lora.low_rank_factors(model) if keeps_base else {}
    layers, low_rank = lora.tuner_layers(model), {name for name, _ in factors}
    rewritten |= {name for name in layers if without_wrappers(name) not in low_rank}
    rewritten |= {n for n, m in model.named_modules() if isinstance(m, AuxiliaryTrainingWrapper)}
    rewritten = set(map(without_wrappers, rewritten))

    for name, module in model.named_modules():
        if quantized.holds_quantized(module) and is_within(without_wrappers(name), rewritten):
            raise BadInput(f"{name} is quantised, and takes only plain LoRA")
    is_narrow = model.dtype != torch.float32
    is_frozen = spec.lora.rank or spec.eval.only
    keeps = is_narrow and is_frozen and spec.sampler.name != "vllm"  # vLLM takes merged weights
    kept: lora.LowRank = {}
    merged = []
    for name, layer in reversed(layers.items()):  # the experts' wrappers are nested
        target = without_wrappers(name), getattr(layer, "parameter_name", None)
        is_quantized = quantized.holds_quantized(layer.get_base_layer())
        if target in factors and (is_quantized or (keeps and not target[1])):
            kept[target] = factors[target]
            model.set_submodule(name, layer.base_layer)
        elif not hasattr(layer, "parameter_name"):  # PEFT merges those in every forward pass too
            merged.append(layer)
    rounding = _rounding(merged, model.dtype) if is_narrow else 0.0
    lora.untie_adapted_ends(model)
    adapted.merge_and_unload()
    head = model.get_output_embeddings()  # PEFT's copy of a tied head has its sizes swapped.
    if type(head) is nn.Linear:
        head.out_features, head.in_features = head.weight.shape
    if kept:
        lora.add_factors(model, [kept], lora.START, set())
        lora.use_adapters(model, lora.START)
    if not capabilities.close(capabilities.some_logits(model), expected, model.dtype):
        raise BadInput("merging it into the weights changes what it computes")
    if model is not whole:  # The two share their decoder, but the head may have been replaced.
        whole.set_output_embeddings(model.get_output_embeddings())
    changes_base = bool(rewritten) or len(kept) < len(factors)
    return StartAdapter(factors, rewritten, model is not whole, changes_base), rounding


def _rounding(layers: list[Any], dtype: torch.dtype) -> float:
    """The error that merging these layers in `dtype` would leave, relative to their change."""
    error = change = 0.0
    for layer in layers:
        exact = copy.deepcopy(layer).float()
        exact.merge()
        before, after = layer.get_base_layer().weight, exact.get_base_layer().weight
        error += float((after - after.to(dtype)).square().sum())
        change += float((after - before).square().sum())
    return float((error / change) ** 0.5) if change else 0.0


def _overwritten(model: nn.Module, tensors: dict[str, Tensor]) -> set[str]:
    """The modules whose own weights the adapter replaces, and those that are tied to them."""
    named = list(model.named_parameters(remove_duplicate=False))
    weights = {without_wrappers(name): weight for name, weight in named}
    changed = set()
    for key, value in tensors.items():
        weight = weights.get(without_wrappers(key))
        if weight is not None and not torch.equal(weight, value.to(weight)):
            changed.add(weight)
    return {name.rpartition(".")[0] for name, weight in named if weight in changed}


def _class_made_on(whole: Any, tensors: dict[str, Tensor]) -> Any | None:
    """The checkpoint's own class or its text class, if one of them has the tensors' names."""
    for model in (whole, multimodal.text_model(whole)):
        names = module_names(model)
        if all(_key_for(key, names) == key for key in tensors):
            return model
    return None


def _key_for(key: str, names: dict[str, str]) -> str:
    return PREFIX + renamed(key.removeprefix(PREFIX), names)


def _fitted(model: Any, config: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors under the model's names. `config` is changed to use those names too."""
    from peft.mapping import PEFT_TYPE_TO_PREFIX_MAPPING

    names, modules = module_names(model), dict(model.named_modules())
    tensors = {_key_for(key, names): tensor for key, tensor in tensors.items()}
    # A regular expression cannot be renamed, so the targets are the modules that have tensors.
    mark = f".{PEFT_TYPE_TO_PREFIX_MAPPING[config.peft_type]}"
    owners = {key.removeprefix(PREFIX).partition(mark)[0] for key in tensors}
    config.target_modules = {name for name in owners if hasattr(modules.get(name), "weight")}
    config.exclude_modules = None

    def matches(name: str) -> bool:
        return any(map(re.compile(rf"(.*\.)?({name})").fullmatch, modules))

    def fitted(name: str) -> str:
        return name if matches(name) else renamed(name, names)

    for field in ("target_parameters", "modules_to_save", "rank_pattern", "alpha_pattern"):
        if isinstance(given := getattr(config, field, None), dict):
            setattr(config, field, {fitted(name): value for name, value in given.items()})
        elif given:
            setattr(config, field, [fitted(name) for name in given])
    # A wrong rank shows in a tensor's shape, but a wrong alpha would go unnoticed.
    if lost := [name for name in getattr(config, "alpha_pattern", ()) if not matches(name)]:
        raise BadInput(f"its alpha_pattern {lost[0]} matches no module")
    return tensors


def _loaded(model: Any, config: Any, tensors: dict[str, Tensor]) -> Any:
    from peft import PeftModel, set_peft_model_state_dict
    from peft.mapping import PEFT_TYPE_TO_PREFIX_MAPPING

    config.task_type, config.inference_mode = None, True  # or PEFT might add a classifier
    adapted = PeftModel(model, config).eval()
    result = set_peft_model_state_dict(adapted, dict(tensors))
    state, mark = adapted.state_dict(keep_vars=True), PEFT_TYPE_TO_PREFIX_MAPPING[config.peft_type]
    # PEFT saves resized embeddings under two names, and reads only one of them.
    held = {_saved(key): x for key, x in state.items() if _saved(key) in tensors}
    repeats = {key for key, value in held.items() if value.equal(tensors[key].to(value))}
    if left := [key for key in result.unexpected_keys if key not in repeats]:
        raise BadInput(f"{len(left)} of its tensors match nothing there, such as {_saved(left[0])}")
    # A tensor that layers share is saved once, under any one of its names.
    filled = {id(state[key]) for key in state.keys() - set(result.missing_keys)}
    for key in result.missing_keys:
        if mark in key and key != _saved(key) and id(state[key]) not in filled:
            raise BadInput(f"it has no {_saved(key)}")
    return adapted


def _saved(key: str) -> str:
    return key.replace(f".{lora.TRAINED}", "")
