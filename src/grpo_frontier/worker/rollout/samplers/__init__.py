"""Samplers turn requests into completions."""

from collections.abc import Callable

from grpo_frontier.spec import RunSpec
from grpo_frontier.worker.model.policy import Policy
from grpo_frontier.worker.rollout.samplers.native.sampler import NativeSampler
from grpo_frontier.worker.rollout.samplers.requests import Stopping
from grpo_frontier.worker.rollout.samplers.transformers_generate import TransformersSampler
from grpo_frontier.worker.rollout.samplers.types import Request, Sampler
from grpo_frontier.worker.rollout.samplers.vllm import arguments
from grpo_frontier.worker.rollout.samplers.vllm.engine import import_vllm
from grpo_frontier.worker.rollout.samplers.vllm.sampler import VllmSampler, sizes_of

__all__ = ["Request", "Sampler", "Stopping", "check_sampler", "kept_bytes", "make_sampler"]


def check_sampler(spec: RunSpec, on_cuda: bool) -> None:
    """Before any weight is loaded."""
    if spec.sampler.name == "vllm":
        import_vllm(on_cuda)


def kept_bytes(policy: Policy, spec: RunSpec, longest_prompt: int) -> int:
    """What a sampler with weights of its own will hold through the update."""
    if spec.sampler.name != "vllm" or arguments.sleeps(spec, policy.on_cuda):
        return 0
    sizes = sizes_of(policy, spec, longest_prompt)
    return sizes.weight_bytes + arguments.cache_bytes(spec, sizes)


def make_sampler(
    policy: Policy,
    spec: RunSpec,
    stopping: Stopping,
    longest_prompt: int,
    notice: Callable[[str], None],
    copy_budget: int = 0,
) -> Sampler:
    if spec.sampler.name == "vllm":
        return VllmSampler(policy, spec, stopping, longest_prompt)
    if policy.packed:
        return NativeSampler(policy, spec, stopping, longest_prompt, notice, copy_budget)
    return TransformersSampler(policy, spec, stopping)
