"""Engines decide where weights, gradients and optimizer state live. The update is the same."""

from collections.abc import Callable

from grpo_frontier.spec import RunSpec, sizing
from grpo_frontier.worker.engines.in_backward import InBackwardEngine
from grpo_frontier.worker.engines.plain import PlainEngine
from grpo_frontier.worker.engines.sample import WeightSample
from grpo_frontier.worker.engines.types import HOST_IS_THE_DEVICE, Engine
from grpo_frontier.worker.model.policy import Policy
from grpo_frontier.worker.optim import Optimizer
from grpo_frontier.worker.optim.types import Layout, Storage
from grpo_frontier.worker.runtime.world import World

__all__ = ["Engine", "make_engine"]


def make_engine(
    policy: Policy,
    optimizer: Optimizer,
    spec: RunSpec,
    world: World,
    place: Callable[[Layout], Storage],
    notice: Callable[[str], None],
    sample: WeightSample,
) -> Engine:
    if sizing.zero_stage(spec.offload, spec.train):
        from grpo_frontier.worker.engines.zero import ZeroEngine

        return ZeroEngine(policy, optimizer, spec, world, notice, sample)
    if spec.offload.streams_state and not optimizer.state_for((1, 1)):
        notice(f"optimizer={spec.optimizer.name} keeps no state, so there is none to offload.")
    elif spec.offload.moments_to_host and world.device.type == "cpu":
        notice(HOST_IS_THE_DEVICE)
    engine = InBackwardEngine if spec.optimizer.in_backward else PlainEngine
    return engine(policy, optimizer, spec, place, sample)
