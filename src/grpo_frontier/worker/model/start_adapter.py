"""Making a saved adapter part of the starting model: all of it, or the run is refused."""

import copy
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from grpo_frontier.errors import BadInput, is_out_of_memory
from grpo_frontier.spec import RunSpec
from grpo_frontier.worker.model import capabilities, quantized
from grpo_frontier.worker.model.adapter_files import AdapterFiles
from grpo_frontier.worker.model.adapter_names import is_within, match_names, without_wrappers
from grpo_frontier.worker.model.lora import (
    START,
    LowRank,
    add_factors,
    low_rank_factors,
    tuner_layers,
    untie_adapted_ends,
    use_adapters,
)

# PEFT's other ways to start an adapter also change the base's weights, each time that it loads.
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
_MOST_ROUNDING = 0.05  # the error of a merged change, relative to the change


@dataclass(frozen=True)
class StartAdapter:
    """What it changed, by names without wrappers. An adapter that replaces it must do the same."""

    factors: LowRank
    rewritten: set[str]  # the modules whose change is not of low rank
    has_our_names: bool  # it was made on the class that it was applied to
    changes_base: bool  # some of it is in the weights, and not beside them as START

    def rewrites(self, module: str) -> bool:
        return is_within(module, self.rewritten)


def apply_adapter(
    model: Any, files: AdapterFiles, base: str, resized: bool, spec: RunSpec
) -> StartAdapter:
    try:
        with warnings.catch_warnings(action="ignore"):  # PEFT only warns of what is refused here
            start, rounding = _apply(model, files, resized, spec)
    except (KeyError, RuntimeError, TypeError, ValueError, BadInput) as error:
        if is_out_of_memory(error):
            raise
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        lines = [line.strip().rstrip(".") for line in cause.strip().splitlines()]
        cause = lines[1] if lines[0].startswith("Error(s) in loading") else lines[0]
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
    model: Any, files: AdapterFiles, resized: bool, spec: RunSpec
) -> tuple[StartAdapter, float]:
    """Also returns what merging rounded away."""
    from peft.utils.other import AuxiliaryTrainingWrapper

    config, given = files.config(), files.tensors()
    if config.is_prompt_learning or config.is_adaption_prompt:
        raise BadInput(f"{config.peft_type.value} adds to the prompt, and changes no weights")
    tensors = match_names(config, given, model)
    rewritten = _overwritten(model, tensors)
    if resized:  # any new rows that it does not bring were drawn at random
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        rewritten |= {name for name, module in model.named_modules() if module in ends}

    adapted = _loaded(model, config, tensors, dict(zip(tensors, given, strict=True)))
    expected = capabilities.some_logits(model)
    keeps_base = getattr(config, "init_lora_weights", True) in _INITS_THAT_KEEP_THE_BASE
    factors = low_rank_factors(model) if keeps_base else {}
    layers, low_rank = tuner_layers(model), {name for name, _ in factors}
    rewritten |= {name for name in layers if without_wrappers(name) not in low_rank}
    rewritten |= {n for n, m in model.named_modules() if isinstance(m, AuxiliaryTrainingWrapper)}
    rewritten = set(map(without_wrappers, rewritten))

    for name, module in model.named_modules():
        if quantized.holds_quantized(module) and is_within(without_wrappers(name), rewritten):
            raise BadInput(f"{name} is quantised, and takes only plain LoRA")
    is_narrow = model.dtype != torch.float32
    is_frozen = spec.lora.rank or spec.eval.only
    keeps = is_narrow and is_frozen and spec.sampler.name != "vllm"  # vLLM takes merged weights
    kept: LowRank = {}
    merged = []
    for name, layer in layers.items():
        target = without_wrappers(name), None
        if target in factors and (keeps or quantized.holds_quantized(layer.get_base_layer())):
            kept[target] = factors[target]
            model.set_submodule(name, layer.base_layer)
        elif not hasattr(layer, "parameter_name"):  # PEFT merges those in every forward pass too
            merged.append(layer)
    rounding = _rounding(merged, model.dtype) if is_narrow else 0.0
    untie_adapted_ends(model)
    adapted.merge_and_unload()
    if kept:
        add_factors(model, [kept], START, set())
        use_adapters(model, START)
    if not capabilities.close(capabilities.some_logits(model), expected, model.dtype):
        raise BadInput("merging it into the weights changes what it computes")
    changes_base = bool(rewritten) or len(kept) < len(factors)
    return StartAdapter(factors, rewritten, tensors.keys() == given.keys(), changes_base), rounding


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


def _loaded(model: Any, config: Any, tensors: dict[str, Tensor], saved_as: dict[str, str]) -> Any:
    from peft import NoMatchingPeftModuleError, PeftModel, set_peft_model_state_dict
    from peft.mapping import PEFT_TYPE_TO_PREFIX_MAPPING

    def unmatched(keys: list[str]) -> BadInput:
        key = keys[0].replace(".default", "")
        return BadInput(
            f"{len(keys)} of its tensors match nothing there, such as {saved_as.get(key, key)}"
        )

    if not tensors:
        raise BadInput("it holds no tensors")
    for key, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise BadInput(f"{saved_as[key]} is not finite")
    config.task_type, config.inference_mode = None, True  # or PEFT might add a classifier
    try:
        adapted = PeftModel(model, config).eval()
    except NoMatchingPeftModuleError:
        raise unmatched(list(tensors)) from None
    except ValueError as error:
        raise BadInput(f"{saved_as[next(iter(tensors))]} finds no place ({error})") from error
    result = set_peft_model_state_dict(adapted, tensors)
    mark, state = PEFT_TYPE_TO_PREFIX_MAPPING[config.peft_type], adapted.state_dict(keep_vars=True)
    held = {key.replace(".default", ""): value for key, value in state.items()}

    def is_repeat(key: str) -> bool:
        """PEFT saves resized embeddings under two names, and reads one."""
        return key in held and key in tensors and held[key].equal(tensors[key].to(held[key]))

    if left := [key for key in result.unexpected_keys if not is_repeat(key)]:
        raise unmatched(left)
    # A tensor that layers share is saved once, under any one of its names.
    filled = {id(state[key]) for key in state.keys() - set(result.missing_keys)}
    for key in result.missing_keys:
        if mark in key and ".default" in key and id(state[key]) not in filled:
            raise BadInput(f"it has no {key.replace('.default', '')}")
    return adapted
