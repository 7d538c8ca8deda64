"""From a run's settings to vLLM's arguments. None of this needs vLLM."""

import random
from dataclasses import dataclass
from typing import Any

import torch

from grpo_frontier.errors import BadInput
from grpo_frontier.spec import RolloutSpec, RunSpec, sizing
from grpo_frontier.spec.sampler import cannot_honour
from grpo_frontier.worker.rollout.samplers.native.buckets import plan_buckets
from grpo_frontier.worker.rollout.samplers.types import Request
from grpo_frontier.worker.runtime.machine import MIB

BLOCK_TOKENS = 32  # a size that the attention kernels of CUDA and of CPUs both take
_STEP_TOKENS = 2048  # vLLM's own default on a large card, 16,384, would take gigabytes


@dataclass(frozen=True)
class Sizes:
    """What the arguments need to know of the model, the task and the device."""

    config: Any  # of the text model
    weight_bytes: int
    longest_prompt: int
    on_cuda: bool
    device_bytes: int


def sleeps(spec: RunSpec, on_cuda: bool) -> bool:
    return on_cuda and not spec.rollout.keep_cache


def capture_sizes(spec: RunSpec) -> tuple[list[int], list[int]]:
    """The requests of each decode graph, and the tokens of each prefill graph."""
    buckets = plan_buckets(spec.cuda_graph, sizing.slots(spec.train, spec.rollout))
    decodes = [bucket.tokens for bucket in buckets if not bucket.prefills]
    return decodes, sorted({bucket.tokens for bucket in buckets if bucket.prefills})


def cache_bytes(spec: RunSpec, sizes: Sizes) -> int:
    """With too little, vLLM runs fewer sequences at once. It must hold the longest one."""
    config, slots = sizes.config, sizing.slots(spec.train, spec.rollout)
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    value_bytes = sizing.cache_bytes(spec.rollout, getattr(torch, spec.model.dtype).itemsize)
    per_token = 2 * config.num_hidden_layers * heads * width * value_bytes
    longest = sizing.cache_length(spec.rollout, sizes.longest_prompt)
    if (share := spec.sampler.memory_share) is None:
        tokens = sizing.cache_tokens(
            spec.train, spec.rollout, sizes.longest_prompt, spec.is_multi_turn
        )
        tokens = (
            tokens if spec.train.share_prefixes or spec.rollout.cache_tokens else slots * longest
        )
        # Only a prompt's whole blocks are shared, and a sequence's last one is part empty.
        return per_token * (tokens + 2 * BLOCK_TOKENS * (slots + 1))

    whole = sizing.shared_with_vllm(spec.budget, sizes.device_bytes, sizes.on_cuda)
    least = sizes.weight_bytes + per_token * (longest + 2 * BLOCK_TOKENS)
    if share * whole < least:
        raise BadInput(
            f"sampler.memory_share={share:g} gives vLLM {share * whole / MIB:,.1f} MiB, and its "
            f"weights and one sequence take {least / MIB:,.1f}. Raise it, or set it to null."
        )
    return int(share * whole) - sizes.weight_bytes


def engine_arguments(spec: RunSpec, sizes: Sizes) -> dict[str, Any]:
    """For `vllm.LLM`. The spec's dtype is no longer `auto`."""
    rollout, slots = spec.rollout, sizing.slots(spec.train, spec.rollout)
    if rollout.cache_dtype == "bfloat16" != spec.model.dtype:
        raise cannot_honour("rollout.cache_dtype=bfloat16", "caches a float16 model in float16")
    if rollout.keep_cache is False and not sizes.on_cuda:
        raise cannot_honour("rollout.keep_cache=false", "can free its memory only on a GPU")
    longest = sizing.cache_length(rollout, sizes.longest_prompt)
    decodes, prefills = capture_sizes(spec)
    arguments = {
        "load_format": "dummy",  # every weight comes from the trainer
        "skip_tokenizer_init": True,
        "generation_config": "vllm",  # or the checkpoint's own top-k and penalties would apply
        "model_impl": "vllm",
        "trust_remote_code": spec.model.trust_remote_code,
        "dtype": spec.model.dtype,
        "seed": spec.seed,
        "logprobs_mode": "raw_logprobs",
        "max_model_len": longest,
        "max_num_seqs": slots,
        "max_num_batched_tokens": max(_STEP_TOKENS, slots, *prefills),
        "enable_prefix_caching": spec.train.share_prefixes,
        "block_size": BLOCK_TOKENS,
        "kv_cache_dtype": "fp8" if rollout.cache_dtype == "float8" else "auto",
        # Given a size, the cache lies in torch's allocator, where peaks and budgets see it.
        "kv_cache_memory_bytes": cache_bytes(spec, sizes),
        "gpu_memory_utilization": 0.01,  # with a size for the cache, it only checks this is free
        "enable_sleep_mode": sleeps(spec, sizes.on_cuda),
        "enforce_eager": not (decodes and sizes.on_cuda),
    }
    if not arguments["enforce_eager"]:
        arguments["compilation_config"] = {
            "decode_cudagraph_capture_request_sizes": decodes,
            "prefill_cudagraph_capture_token_sizes": prefills,
            "cudagraph_mode": "FULL_AND_PIECEWISE" if prefills else "FULL_DECODE_ONLY",
        }
    return arguments


def sampling_arguments(request: Request, rollout: RolloutSpec, ends: set[int]) -> dict[str, Any]:
    """For `vllm.SamplingParams`. The logits that it gets are at the right temperature already."""
    return {
        "temperature": 0.0 if request.temperature == 0 else 1.0,
        "top_p": request.top_p_under(rollout),
        "top_k": rollout.top_k,
        "seed": random.Random(request.seed).getrandbits(62),
        "max_tokens": request.max_new_tokens,
        "stop_token_ids": sorted(ends),
        "ignore_eos": True,
        "logprobs": 0,  # of the sampled token alone
        "detokenize": False,
    }
