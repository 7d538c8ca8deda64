"""Engines decide where weights, gradients and optimizer state live. The update is the same."""

from collections.abc import Callable
from pathlib import Path

from grpo_frontier.spec import RunSpec, sizing
from grpo_frontier.worker.engines.plain import PlainEngine
from grpo_frontier.worker.engines.types import Engine
from grpo_frontier.worker.model.policy import Policy
from grpo_frontier.worker.optim import Optimizer
from grpo_frontier.worker.runtime.world import World

__all__ = ["Engine", "make_engine"]


def make_engine(
    policy: Policy,
    optimizer: Optimizer,
    spec: RunSpec,
    world: World,
    scratch: Path,
    notice: Callable[[str], None],
) -> Engine:
    if not sizing.zero_stage(spec.offload, spec.train):
        return PlainEngine(policy, optimizer, spec, scratch)
    from grpo_frontier.worker.engines.zero import ZeroEngine

    return ZeroEngine(policy, optimizer, spec, world, notice)
