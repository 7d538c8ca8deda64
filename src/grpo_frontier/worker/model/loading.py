"""From a model's source to a checked `Policy`, and from a trained one back to a folder."""

import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM

from grpo_frontier.errors import BadInput
from grpo_frontier.spec import LoraSpec, RunSpec
from grpo_frontier.worker.model import capabilities, shapes
from grpo_frontier.worker.model.narrow import use_narrow_linears
from grpo_frontier.worker.model.policy import Policy
from grpo_frontier.worker.model.source import ModelSource, explaining_failure


def load_policy(
    spec: RunSpec,
    source: ModelSource,
    device: torch.device,
    longest: int,
    notice: Callable[[str], None],
) -> Policy:
    """`longest` is the most tokens that a prompt and its completion can have."""
    _check_length(source.config, spec, longest)
    torch.manual_seed(spec.seed)
    model = _load_weights(spec, source)
    if spec.lora.rank:
        _add_lora(model, spec.lora)
    # Never in training mode: with dropout, the policy would differ from what was sampled.
    model.to(device).eval()
    use_narrow_linears(model)
    # cuDNN's attention builds a plan for each new shape, and nearly every call here has one.
    torch.backends.cuda.enable_cudnn_sdp(False)

    capabilities.check_causal(model, spec.model.name, longest)
    transform = capabilities.find_transform(model)
    if transform is None and spec.head.name != "full":
        raise BadInput(
            f"head={spec.head.name} cannot reproduce the logits of {spec.model.name}, whose head "
            "is more than a linear layer with a scale and a soft cap. Use head=full."
        )
    packed = spec.train.share_prefixes
    if packed and (reason := capabilities.enable_packing(model, longest)):
        packed = False
        notice(
            f"This model takes the transformers fallback, because {reason}: prompts are computed "
            "for every completion, and sampling is eager, without a static cache or CUDA graphs."
        )
    return Policy(model, spec, transform, packed)


def checkpoint_activations(model: nn.Module) -> None:
    """Recompute each layer in the backward pass. transformers' own switch needs training mode."""

    def recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(
            partial(forward, **kwargs),
            *args,
            use_reentrant=False,
            preserve_rng_state=False,
            determinism_check="none",  # ZeRO-3 empties a saved weight until it is needed
        )

    layers = list(_layers(model))
    if not layers:
        raise BadInput(
            "This model has no list of layers. Set train.activation_checkpointing=false."
        )
    for layer in layers:
        layer.forward = partial(recomputed, layer.forward)


def save_model(policy: Policy, source: ModelSource, spec: RunSpec, folder: Path) -> None:
    """Write a whole model, replacing `folder` in one step. Merges any adapter into `policy`."""
    partial_folder = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial_folder, ignore_errors=True)
    try:
        if spec.lora.rank:
            if spec.model.init == "pretrained" and source.adapter is None:
                _save_adapter(policy.model, source.base, partial_folder / "adapter")
            _merge_adapter(policy.model)
        policy.model.save_pretrained(partial_folder)
        source.tokenizer.save_pretrained(partial_folder)
        shutil.rmtree(folder, ignore_errors=True)
        partial_folder.rename(folder)
    finally:
        shutil.rmtree(partial_folder, ignore_errors=True)


def _check_length(config: Any, spec: RunSpec, longest: int) -> None:
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    if isinstance(limit, int) and 0 < limit < longest:
        raise BadInput(
            f"The longest prompt and rollout.max_new_tokens={spec.rollout.max_new_tokens} make "
            f"{longest} tokens, and {spec.model.name} has {limit} positions. "
            "Lower rollout.max_new_tokens or task.max_prompt_tokens."
        )


def _load_weights(spec: RunSpec, source: ModelSource) -> Any:
    dtype = getattr(torch, spec.model.dtype)
    options = {"dtype": dtype, "trust_remote_code": spec.model.trust_remote_code}
    with explaining_failure(spec.model):
        if spec.model.init == "random" or shapes.is_built_in(spec.model):
            model = AutoModelForCausalLM.from_config(source.config, **options)
        else:
            model, report = AutoModelForCausalLM.from_pretrained(
                source.base, output_loading_info=True, **options
            )
            if missing := sorted(report["missing_keys"]):
                raise ValueError(f"it has no weights for {', '.join(missing[:3])}")
        if source.adapter:  # it becomes part of the starting point, and so of the reference
            from peft import PeftModel

            adapted = PeftModel.from_pretrained(model, source.adapter)
            _untie_adapted_ends(model)
            model = adapted.merge_and_unload().requires_grad_()
    if len(source.tokenizer) > (rows := model.get_input_embeddings().weight.shape[0]):
        raise BadInput(
            f"The tokenizer of {spec.model.name} has {len(source.tokenizer)} tokens, and its "
            f"model only {rows}. Save the model with its own tokenizer."
        )
    return model


def _add_lora(model: Any, spec: LoraSpec) -> None:
    from peft import LoraConfig, inject_adapter_in_model

    names = [name for name, _ in model.named_modules()]
    for target in spec.targets:
        if not any(f".{name}".endswith(f".{target}") for name in names):
            linear = {
                n.rpartition(".")[2] for n, m in model.named_modules() if isinstance(m, nn.Linear)
            }
            raise BadInput(
                f"lora.targets names {target}; this model has {', '.join(sorted(linear))}."
            )
    config = LoraConfig(
        r=spec.rank, lora_alpha=spec.alpha, target_modules=spec.targets or "all-linear"
    )
    try:
        inject_adapter_in_model(config, model)
    except ValueError as error:
        cause = str(error).splitlines()[0]
        raise BadInput(f"LoRA cannot adapt these modules ({cause}). Set lora.targets.") from error


def _save_adapter(model: Any, base: str, folder: Path) -> None:
    from peft import get_peft_model_state_dict
    from safetensors.torch import save_file

    config = model.peft_config["default"]
    config.base_model_name_or_path, config.task_type = base, "CAUSAL_LM"
    config.save_pretrained(folder)
    weights = get_peft_model_state_dict(model, save_embedding_layers=False)
    named = {f"base_model.model.{name}": weight.contiguous() for name, weight in weights.items()}
    save_file(named, folder / "adapter_model.safetensors")


def _merge_adapter(model: Any) -> None:
    from peft.tuners.tuners_utils import BaseTunerLayer

    _untie_adapted_ends(model)
    # Innermost first: an adapter on experts' weights wraps another.
    for name, module in reversed(list(model.named_modules())):
        if isinstance(module, BaseTunerLayer):
            module.merge()
            model.set_submodule(name, module.base_layer)
    del model.peft_config


def _untie_adapted_ends(model: Any) -> None:
    """Merging an adapter into a tied head would change the embeddings too."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    embeddings, head = (getattr(end, "base_layer", end) for end in ends)
    if (embeddings, head) != ends and head.weight is embeddings.weight:
        head.weight = nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = False


def _layers(module: nn.Module) -> Iterator[Any]:
    """The members of the outermost module lists."""
    for child in module.children():
        yield from child if isinstance(child, nn.ModuleList) else _layers(child)
