"""Engines hold the gradient and the optimizer. They differ in cost, not in the update."""

from collections.abc import Callable
from pathlib import Path

from grpo_frontier.spec import RunSpec
from grpo_frontier.worker.engines.plain import PlainEngine
from grpo_frontier.worker.engines.types import Engine
from grpo_frontier.worker.model.policy import Policy
from grpo_frontier.worker.runtime.world import World

__all__ = ["Engine", "make_engine"]


def make_engine(
    policy: Policy, spec: RunSpec, world: World, scratch: Path, notice: Callable[[str], None]
) -> Engine:
    if not spec.offload.zero_stage and world.size == 1:
        return PlainEngine(policy, spec, scratch)
    from grpo_frontier.worker.engines.zero import ZeroEngine

    return ZeroEngine(policy, spec, world, notice)
