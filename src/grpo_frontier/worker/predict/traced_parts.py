"""What the predictor hands the trainer, in place of the parts of a real run."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from grpo_frontier.spec import OffloadSpec, RunSpec
from grpo_frontier.spec.cards import Card
from grpo_frontier.spec.prediction import ACTIVATIONS, GRADIENTS, HEAD, STATE, WEIGHTS
from grpo_frontier.worker.build import Factories
from grpo_frontier.worker.engines import Engine, make_engine
from grpo_frontier.worker.model.placement import Placement
from grpo_frontier.worker.model.policy import Policy
from grpo_frontier.worker.model.reference import make_reference
from grpo_frontier.worker.model.source import ModelSource
from grpo_frontier.worker.optim import Optimizer
from grpo_frontier.worker.optim.adamw_8bit import AdamW8bit
from grpo_frontier.worker.optim.types import Layout, Storage
from grpo_frontier.worker.predict import abridged
from grpo_frontier.worker.predict.abridged_sampling import AbridgedFallback, AbridgedSampler
from grpo_frontier.worker.predict.fake_tensors import GPU, FakeTensors
from grpo_frontier.worker.predict.gpu_kernels import GpuKernels, TracedCapture
from grpo_frontier.worker.predict.narrow_run import Capabilities
from grpo_frontier.worker.predict.trace import Trace
from grpo_frontier.worker.predict.traced_model import traced_policy
from grpo_frontier.worker.predict.traced_store import TracedStore
from grpo_frontier.worker.predict.work import FILE, Operation
from grpo_frontier.worker.rollout.samplers import Sampler, Stopping
from grpo_frontier.worker.rollout.samplers.native.kernels import Kernel, kernel_for
from grpo_frontier.worker.runtime.world import World
from grpo_frontier.worker.types import MicroBatch
from grpo_frontier.worker.update.activations import Fetch, Offload, activation_offload, saved_by


@dataclass(frozen=True)
class Setting:
    """All that a dry run needs to know."""

    spec: RunSpec  # resolved for the card
    source: ModelSource
    longest_prompt: int
    capabilities: Capabilities
    card: Card | None
    free_bytes: float  # for tensors on the device, from which automatic sizes follow
    free_on_host: float = 0  # beside a GPU, the host's


class TracedParts:
    def __init__(self, setting: Setting, fakes: FakeTensors) -> None:
        self._setting, self._fakes, self.trace = setting, fakes, fakes.trace
        self.kernels = GpuKernels(setting.card) if setting.card else None
        self.in_last_step = False

    def factories(self) -> Factories:
        setting, trace = self._setting, self.trace
        policy = partial(traced_policy, trace, self.kernels, setting.capabilities)
        updating: dict[str, Any] = {
            "is_traced": self._is_traced,
            "lengths_vary": setting.spec.task.name != "synthetic",
            "work": trace.work,
            "count": setting.spec.train.updates_per_batch * setting.spec.train.mini_batches,
        }
        return Factories(
            source=lambda *_: setting.source,
            policy=trace.labelling(WEIGHTS, policy),
            reference=trace.labelling(WEIGHTS, make_reference),
            store=lambda *_: TracedStore(self._fakes, int(min(setting.free_on_host, 2**60)) // 2),
            backing=_backing,
            engine=trace.labelling(STATE, self._engine),
            sampler=self._sampler,
            updater=partial(abridged.AbridgedUpdater, **updating),
            activation_offload=partial(_activation_offload, trace),
            free_bytes=self.free_bytes,
            release_memory=lambda device: trace.release(),
        )

    def free_bytes(self, device: torch.device = GPU, *_: Any) -> int:
        setting = self._setting
        free = setting.free_on_host if self.kernels and device != GPU else setting.free_bytes
        return int(min(free - self.trace.held[device == GPU], 2**60))

    def _is_traced(self) -> bool:
        return self.in_last_step

    def _engine(
        self,
        policy: Policy,
        optimizer: Optimizer,
        spec: RunSpec,
        world: World,
        place: Callable[[Layout], Storage],
        *given: Any,
    ) -> Engine:
        shapes = {name: w.shape for name, w in policy.named_parameters() if w.requires_grad}
        self._fakes.weight_shapes = set(map(tuple, shapes.values()))

        if self.kernels and isinstance(optimizer, AdamW8bit):
            optimizer.choose_kernel = lambda _: _pass_over

        def place_few(state: Layout) -> Storage:
            away = sum(kind.nbytes for own in state.values() for kind in own.values())
            away *= spec.offload.streams_state
            return abridged.AbridgedStorage(place(state), shapes, self.trace.work, away)

        engine = make_engine(policy, optimizer, spec, world, place_few, *given)
        for weight in policy.parameters():  # DeepSpeed moves them
            self._fakes.label(getattr(weight, "ds_tensor", weight), WEIGHTS)
        policy.placement = cast(Placement, _TracedPlacement(policy.placement, self.trace))
        return cast(Engine, _TracedEngine(engine, self.trace))

    def _sampler(self, policy: Policy, spec: RunSpec, stopping: Stopping, *given: Any) -> Sampler:
        if not policy.packed:
            return AbridgedFallback(self.trace, self._is_traced, policy, spec, stopping)
        own = self._fakes, self._is_traced
        sampler = AbridgedSampler(*own, policy, spec, stopping, *given)
        sampler.choose_kernel = self.kernels.for_decoding if self.kernels else _tried_for_real
        sampler.new_capture = partial(TracedCapture, self.trace) if self.kernels else None
        return sampler


def _pass_over(weights: Tensor, gradient: Tensor, *_: Any) -> None:
    """For a Triton kernel, which works in place."""
    weights.addcmul_(weights, gradient)


def _tried_for_real(*given: Any) -> Kernel:
    with _disable_current_modes():
        return kernel_for(*given)


class _TracedEngine:
    """An engine, and what its allocations are."""

    def __init__(self, engine: Engine, trace: Trace) -> None:
        self._engine, self._trace = engine, trace
        self.step = trace.labelling(STATE, engine.step)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def accumulate(self, batch: MicroBatch, *given: Any) -> tuple[Tensor, Tensor, Tensor | None]:
        """What outlives a pass is a gradient, whatever it was taken for."""
        start = len(self._trace.events)
        with self._trace.work.times(abridged.stands_for(batch)):
            output = self._engine.accumulate(batch, *given)
        for block in self._trace.live_since(start):
            block.part = GRADIENTS if block.part in (ACTIVATIONS, HEAD) else block.part
        return output


class _TracedPlacement:
    """What a placement fetches is weights."""

    def __init__(self, placement: Placement, trace: Trace) -> None:
        self._placement, self._trace = placement, trace
        self.keep_layers = trace.labelling(WEIGHTS, placement.keep_layers)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._placement, name)

    @contextmanager
    def model(self) -> Iterator[None]:
        with ExitStack() as entered:
            self._trace.labelling(WEIGHTS, entered.enter_context)(self._placement.model())
            yield


class _NoCopies:
    """A backing that holds its memory and moves nothing. Threads would escape the trace."""

    def __init__(self, on_host: bool, size: int) -> None:
        self.resident = [torch.zeros(size, dtype=torch.uint8)] if on_host else []

    def read(self, into: Tensor, offset: int) -> None:
        pass

    def write(self, values: Tensor, offset: int) -> None:
        pass


def _backing(spec: OffloadSpec, scratch: Path) -> Callable[[int], _NoCopies]:
    return partial(_NoCopies, spec.moments_to_host)


def _activation_offload(trace: Trace, spec: OffloadSpec, on_cuda: bool, scratch: Path) -> Offload:
    """What would go into a file is dropped."""

    def drop(flat: Tensor) -> Fetch:
        trace.work.add(Operation(FILE, sizes=(flat.nbytes,)), 2)
        return partial(torch.empty, len(flat), dtype=flat.dtype)

    in_file = spec.activations and not on_cuda
    return partial(saved_by, drop) if in_file else activation_offload(spec, on_cuda, scratch)
