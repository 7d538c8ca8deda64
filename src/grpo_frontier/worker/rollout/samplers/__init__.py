"""Samplers turn requests into completions."""

from collections.abc import Callable

from grpo_frontier.spec import RunSpec
from grpo_frontier.worker.model.policy import Policy
from grpo_frontier.worker.rollout.samplers.native.sampler import NativeSampler
from grpo_frontier.worker.rollout.samplers.requests import Stopping
from grpo_frontier.worker.rollout.samplers.transformers_generate import TransformersSampler
from grpo_frontier.worker.rollout.samplers.types import Request, Sampler

__all__ = ["Request", "Sampler", "Stopping", "make_sampler"]


def make_sampler(
    policy: Policy,
    spec: RunSpec,
    stopping: Stopping,
    longest_prompt: int,
    notice: Callable[[str], None],
    room: int = 0,
) -> Sampler:
    if policy.packed:
        return NativeSampler(policy, spec, stopping, longest_prompt, notice, room)
    return TransformersSampler(policy, spec, stopping)
