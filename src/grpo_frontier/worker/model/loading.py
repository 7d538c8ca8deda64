"""From a model's source to a checked `Policy`."""

from collections.abc import Callable
from typing import Any

import torch

from grpo_frontier.errors import BadInput
from grpo_frontier.spec import RunSpec, sizing
from grpo_frontier.spec.run import distinguishing
from grpo_frontier.worker.model import capabilities, mixers
from grpo_frontier.worker.model.lazy_weights import weight_files
from grpo_frontier.worker.model.linear import use_our_linears
from grpo_frontier.worker.model.lora import add_lora
from grpo_frontier.worker.model.placement import OnDemand, Placement, Streamed
from grpo_frontier.worker.model.policy import Policy
from grpo_frontier.worker.model.precision import highest_precision
from grpo_frontier.worker.model.source import ModelSource
from grpo_frontier.worker.model.streaming import StreamedModel
from grpo_frontier.worker.model.weight_store import WeightStore
from grpo_frontier.worker.model.weights import (
    Origin,
    has_random_weights,
    load_weights,
    stays_on_host,
)

_NATIVE_KEYS = ("cuda_graph.", "rollout.keep_cache", "rollout.cache_dtype", "rollout.window")


def load_policy(
    spec: RunSpec,
    source: ModelSource,
    device: torch.device,
    longest: int,
    notice: Callable[[str], None],
    store: WeightStore,
) -> Policy:
    """`longest` is the most tokens that a prompt and its completion can have."""
    check_length(source.config, spec, longest)
    torch.manual_seed(spec.seed)
    model, origin = load_weights(spec, source, device, notice, store)
    placement = first_placement(model, spec, source, device, store)
    with placement.model():
        make_ready(model, origin, spec, device, notice)
        with highest_precision():
            policy = _checked(model, origin, spec, longest, notice)
    policy.placement = placement
    return policy


def first_placement(
    model: Any, spec: RunSpec, source: ModelSource, device: torch.device, store: WeightStore
) -> Placement:
    """An engine that takes the weights over gives the policy another."""
    if not stays_on_host(spec, device):
        return Placement()
    streamed = StreamedModel(model, store, device, spec.offload.pin_memory)
    if not spec.offload.stream_layers:
        return OnDemand(streamed)
    return Streamed(
        streamed, [] if has_random_weights(spec.model, source) else weight_files(source)
    )


def make_ready(
    model: Any, origin: Origin, spec: RunSpec, device: torch.device, notice: Callable[[str], None]
) -> None:
    """Give a model its adapter, its place and the layers that suit the device."""
    if spec.lora.rank:
        add_lora(model, spec.lora, notice)
    # Never in training mode: with dropout, the policy would differ from what was sampled.
    model.eval()
    if not (origin.is_quantized or stays_on_host(spec, device)):  # or it is there already
        model.to(device)
    # ZeRO-3 gathers a weight only when the module that owns it is called.
    use_our_linears(model, with_adapters=sizing.zero_stage(spec.offload, spec.train) < 3)
    mixers.install(model)
    # cuDNN's attention builds a plan for each new shape, and nearly every call here has one.
    torch.backends.cuda.enable_cudnn_sdp(False)


def _checked(
    model: Any, origin: Any, spec: RunSpec, longest: int, notice: Callable[[str], None]
) -> Policy:
    """A policy that takes each faster route on which the model still gives its own answers."""
    capabilities.check_causal(model, spec.model.name, longest)
    transform = capabilities.find_transform(model)
    if transform is None and spec.head.name != "full":
        raise BadInput(
            f"head={spec.head.name} cannot reproduce the logits of {spec.model.name}, whose head "
            "is more than a linear layer with a scale and a soft cap. Use head=full."
        )
    packed, is_native = spec.train.share_prefixes, spec.sampler.name == "native"
    if packed and (reason := capabilities.enable_packing(model, longest)):
        packed = False
        eager = (
            ", and sampling is eager, without a static cache or CUDA graphs" if is_native else ""
        )
        notice(
            f"This model takes the transformers fallback, because {reason}: prompts are computed "
            f"for every completion{eager}."
        )
    if not packed and is_native:
        _name_unused_keys(spec, notice)
    policy = Policy(model, spec, transform, packed, origin)
    if sizing.may_split(spec.train, longest):
        reason = capabilities.why_not_split(policy)
        policy.can_split = reason is None
        if reason:
            notice(
                f"This model cannot split a sequence, because {reason}. One that is longer than "
                "train.micro_batch_tokens is computed whole."
            )
    if packed:
        copies = is_native and sizing.copies_weights(spec.rollout, spec.offload)
        policy.fused_layers = capabilities.find_fused_layers(policy, copies)
        policy.fused_layers.install(model)
    return policy


def _name_unused_keys(spec: RunSpec, notice: Callable[[str], None]) -> None:
    chosen = distinguishing(spec.active())
    native = (key for key in chosen if key.startswith(_NATIVE_KEYS))
    if unused := [f"{key}={chosen[key]}".lower().replace(" ", "") for key in native]:
        cause = "this model" if spec.train.share_prefixes else "train.share_prefixes=false"
        notice(
            f"These settings have no effect, because {cause} samples with transformers' "
            f"generate: {', '.join(unused)}."
        )


def check_length(config: Any, spec: RunSpec, longest: int) -> None:
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    if isinstance(limit, int) and 0 < limit < longest:
        raise BadInput(
            f"The longest prompt and rollout.max_new_tokens={spec.rollout.max_new_tokens} make "
            f"{longest} tokens, and {spec.model.name} has {limit} positions. "
            "Lower rollout.max_new_tokens or task.max_prompt_tokens."
        )
    prompt = longest - spec.rollout.max_new_tokens
    least = sizing.least_cache_tokens(spec.rollout, prompt, spec.is_multi_turn)
    if 0 < spec.rollout.cache_tokens < least:
        raise BadInput(
            f"rollout.cache_tokens={spec.rollout.cache_tokens} cannot hold one sequence at its "
            f"longest. Make it at least {least}, or lower rollout.max_new_tokens."
        )
