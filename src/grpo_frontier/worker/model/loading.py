"""From a model's source to a checked `Policy`."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from grpo_frontier.errors import BadInput
from grpo_frontier.spec import RunSpec
from grpo_frontier.worker.model import capabilities, shapes
from grpo_frontier.worker.model.lora import add_lora, untie_adapted_ends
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
        add_lora(model, spec.lora)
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
            untie_adapted_ends(model)
            model = adapted.merge_and_unload().requires_grad_()
    if len(source.tokenizer) > (rows := model.get_input_embeddings().weight.shape[0]):
        raise BadInput(
            f"The tokenizer of {spec.model.name} has {len(source.tokenizer)} tokens, and its "
            f"model only {rows}. Save the model with its own tokenizer."
        )
    return model
