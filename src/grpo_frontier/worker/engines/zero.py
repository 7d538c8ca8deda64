"""DeepSpeed's ZeRO: state sharded among processes, or moved to the host."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from grpo_frontier.ops.objective import Objective
from grpo_frontier.spec import RunSpec, sizing
from grpo_frontier.worker.engines import deepspeed_setup
from grpo_frontier.worker.engines.sample import WeightSample
from grpo_frontier.worker.engines.types import (
    HOST_IS_THE_DEVICE,
    WEIGHT,
    bytes_on,
    gradient_bytes,
    layout_of,
    trained_parameters,
)
from grpo_frontier.worker.engines.zero_placement import Sharded
from grpo_frontier.worker.model import quantized
from grpo_frontier.worker.model.policy import Policy
from grpo_frontier.worker.optim import Optimizer
from grpo_frontier.worker.runtime.world import PATIENCE, World
from grpo_frontier.worker.types import MicroBatch


class ZeroEngine:
    lockstep = keeps_gradients = True
    has_changed = False

    def __init__(
        self,
        policy: Policy,
        optimizer: Optimizer,
        spec: RunSpec,
        world: World,
        notice: Callable[[str], None],
        sample: WeightSample,
    ) -> None:
        self._policy, self._world, self.optimizer = policy, world, optimizer
        self._deepspeed = deepspeed = deepspeed_setup.import_deepspeed(world.device)
        stage = sizing.zero_stage(spec.offload, spec.train)
        self._trained = trained_parameters(policy)
        self.layout = layout_of(self._trained, optimizer, masters=True)
        self._count, self._state_bytes = quantized.parameter_count(policy), 0
        for name, parameter in self._trained.items():
            parameter.register_hook(partial(sample.add_gradient, name, factor=1 / world.size))
        self._sharded = optimizer.for_deepspeed(list(self._trained.values()))
        if spec.offload.cpu_adam:
            self._sharded = deepspeed_setup.as_cpu_adam(self._sharded, notice)
        if stage == 3:
            policy.placement = Sharded(policy, deepspeed, spec.offload.pin_memory)
        if spec.budget.device_gib:
            deepspeed_setup.limit_free_memory(spec.budget.device_gib)
        # DeepSpeed makes a process group of its own, which waits only as long as torch's default.
        world.gather([])
        config = deepspeed_setup.deepspeed_config(spec, stage, world.device)
        if spec.offload.params_to_cpu:  # or `initialize` would first move all of them to the device
            deepspeed.zero.Init(policy, config_dict_or_path=config)
        self._engine, *_ = deepspeed.initialize(
            model=policy, optimizer=self._sharded, config=config
        )
        self._engine.data_parallel_group.set_timeout(PATIENCE)
        on_cuda = world.device.type == "cuda"
        frees_device = on_cuda and spec.offload.optimizer_to_cpu
        self.gradient_bytes = gradient_bytes(self.layout)
        state = self.gradient_bytes / 4 * sizing.optimizer_bytes(spec.optimizer) / world.size
        self.late_state_bytes = 0 if frees_device else int(state)
        self.late_host_bytes = int(state) - self.late_state_bytes
        self.effective: dict[str, Any] = {
            "engine": "deepspeed",
            "optimizer": type(self._sharded).__name__,
            "offload.zero_stage": stage,
            "offload.frees_device_memory": frees_device,
        }
        if not on_cuda and (spec.offload.optimizer_to_cpu or spec.offload.params_to_cpu):
            notice(HOST_IS_THE_DEVICE)

    def attempts(self, lr: float, micro_batches: int) -> Iterator[None]:
        yield

    def accumulate(
        self, batch: MicroBatch, objective: Objective
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        output = self._engine(batch, objective)
        # DeepSpeed averages over processes, and our losses are parts of one sum.
        self._engine.backward(output[0] * self._world.size, scale_wrt_gas=False)
        return output

    def step(self, lr: float) -> float:
        for group in self._sharded.param_groups:
            group["lr"] = lr
        # The sums exist only before a step, and the state only after the first.
        before = 0 if self._state_bytes else self._bytes_but_state()
        had_changed, self.has_changed = self.has_changed, True
        self._engine.step()
        state = _tensors_in(self._sharded.state)
        self._state_bytes = self._state_bytes or before + bytes_on(self._world.device, state)
        if not self._engine.was_step_applied():
            self.has_changed = had_changed
            return math.inf
        self.optimizer.updates += 1
        return float(self._engine.get_global_grad_norm())

    def get_state(self, parameter: str, name: str) -> Tensor:
        utils, weight = self._deepspeed.utils, self._trained[parameter]
        if name == WEIGHT:
            return utils.safe_get_full_fp32_param(weight)
        return utils.safe_get_full_optimizer_state(weight, name)

    def set_state(self, parameter: str, name: str, value: Tensor) -> None:
        utils, weight = self._deepspeed.utils, self._trained[parameter]
        value = value.to(self._world.device)
        if name != WEIGHT:
            utils.safe_set_full_optimizer_state(weight, value, name)
            return
        utils.safe_set_full_fp32_param(weight, value)
        with self._deepspeed.zero.GatheredParameters(weight, modifier_rank=0):
            weight.data.copy_(value)

    def set_updates(self, count: int) -> None:
        # The optimizer makes its state at its first step, so take one that changes nothing.
        self.accumulate(MicroBatch.of_one_token(), Objective(torch.zeros(1), torch.zeros(1)))
        self.step(lr=0.0)
        self.optimizer.updates = count
        for state in self._sharded.state.values():
            if "step" in state:  # a tensor for torch's Adam, a number for DeepSpeed's, none for SGD
                state["step"] = state["step"] * 0 + count

    def get_scalars(self) -> dict[str, float]:
        return {}

    def set_scalars(self, scalars: Mapping[str, float]) -> None:
        """Nothing else carries over."""

    def take_metrics(self) -> dict[str, float]:
        most = max(self._world.gather([self._state_bytes]))
        return {"memory/state_bytes_per_parameter": most / self._count}

    def _bytes_but_state(self) -> int:
        """Weights, and all that ZeRO holds: masters, gradient sums and its buffers for them."""
        weights = [getattr(p, "ds_tensor", p) for p in quantized.held_tensors(self._policy)]
        return bytes_on(self._world.device, _tensors_in([weights, vars(self._engine.optimizer)]))


def _tensors_in(value: object) -> Iterator[Tensor]:
    """Through lists and mappings, with each tensor's gradient."""
    if isinstance(value, Tensor):
        yield value
        yield from _tensors_in(value.grad if value.is_leaf else None)
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)
