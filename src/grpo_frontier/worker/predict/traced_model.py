"""A policy and a reference on fake tensors, whose allocations the trace can tell apart."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from grpo_frontier.ops import TokenStats
from grpo_frontier.ops.head import backend
from grpo_frontier.spec import RunSpec, sizing
from grpo_frontier.spec.prediction import ACTIVATIONS, HEAD, WEIGHTS
from grpo_frontier.worker.model import loading, quantized, weights
from grpo_frontier.worker.model.attention import IMPLEMENTATION, Layout
from grpo_frontier.worker.model.chunks import Chunk
from grpo_frontier.worker.model.fused_layers import FusedLayers, Prepared
from grpo_frontier.worker.model.policy import Head, Policy
from grpo_frontier.worker.model.prefix_tree import PrefixTree
from grpo_frontier.worker.model.source import ModelSource
from grpo_frontier.worker.model.tree_layout import TreeLayout
from grpo_frontier.worker.model.weight_store import WeightStore
from grpo_frontier.worker.predict import abridged
from grpo_frontier.worker.predict.abridged_layers import FewLayers
from grpo_frontier.worker.predict.gpu_kernels import TRITON_PASSES, GpuKernels
from grpo_frontier.worker.predict.narrow_run import Capabilities
from grpo_frontier.worker.predict.trace import Trace
from grpo_frontier.worker.types import MicroBatch


@dataclass(frozen=True)
class _TracedHead(Head):
    trace: Trace

    def stats(self, features: Tensor, targets: Tensor) -> TokenStats:
        with self.trace.labelled(HEAD):
            return super().stats(features, targets)

    def loss(self, *given: Any, **more: Any) -> tuple[Tensor, TokenStats]:
        with self.trace.labelled(HEAD):
            return super().loss(*given, **more)


class _TracedPolicy(Policy):
    def __init__(self, trace: Trace, kernels: GpuKernels | None, few: FewLayers, *given: Any):
        self._trace, self._kernels, self._few = trace, kernels, few
        super().__init__(*given)

    def head(self) -> Head:
        return _TracedHead(**vars(super().head()), trace=self._trace)

    def head_passes(self, weight: Tensor) -> ModuleType | None:
        if self._kernels:
            return TRITON_PASSES if self._options["head"] in backend.FUSED else None
        return super().head_passes(weight)

    def layout_of(self, tree: PrefixTree) -> Layout:
        if self._kernels:
            return TreeLayout(tree, self.device, self._kernels.has_varlen)
        return super().layout_of(tree)

    def chunks_of(self, tree: PrefixTree, size: int) -> Sequence[Chunk]:
        chunks = super().chunks_of(tree, size)
        return abridged.few_chunks(chunks, self._trace.work, self._few.times)

    def _run(self, ids: Tensor, **more: Any) -> Tensor:
        layout, few = more.get("layout"), self._few
        is_split = self.packed and layout is None  # its chunks count for the other layers too
        makes_cache = hasattr(layout, "cache") and not layout.cache.layers  # type: ignore[union-attr]
        if not is_split and (torch.is_grad_enabled() or makes_cache):
            return super()._run(ids, **more)
        with few.in_use(1 if is_split else few.times):
            return super()._run(ids, **more)

    def score(self, batch: MicroBatch, with_entropy: bool) -> TokenStats:
        with self._trace.work.times(abridged.stands_for(batch)):
            return super().score(batch, with_entropy)


def traced_policy(
    trace: Trace,
    kernels: GpuKernels | None,
    found: Capabilities,
    spec: RunSpec,
    source: ModelSource,
    device: torch.device,
    longest: int,
    notice: Callable[[str], None],
    store: WeightStore,
) -> Policy:
    """As `load_policy`. Its checks need values, so a narrow run has `found` their answers."""

    class TracedFusedLayers(FusedLayers):
        def prepare(self, model: torch.nn.Module, copy_budget: int) -> Prepared:
            with trace.labelled(WEIGHTS):
                return super().prepare(model, copy_budget)

    loading.check_length(source.config, spec, longest)
    unread = replace(source, has_weights=False)
    model, origin = weights.load_weights(spec, unread, device, notice, store)
    stored = source.config.dtype or torch.bfloat16
    is_read = not (weights.has_random_weights(spec.model, source) or origin.is_quantized)
    # The file is mapped into memory while it is converted.
    if is_read and stored != model.dtype and not spec.offload.stream_layers:
        count = quantized.parameter_count(origin.whole) + sum(
            map(quantized.parameter_count, origin.towers.values())
        )
        trace.free(trace.allocate(count * stored.itemsize, on_gpu=False))
    placement = loading.first_placement(model, spec, unread, device, store)
    with placement.model():
        loading.make_ready(model, origin, spec, device, notice)
        if found.packed:
            model.set_attn_implementation(IMPLEMENTATION)
        # ZeRO-3 expects each layer's modules to run. A layer that can be split returns one tensor.
        may_skip = found.packed and found.can_split and spec.offload.zero_stage != 3
        traced = trace, kernels, FewLayers(model, trace.work, may_skip)
        policy = _TracedPolicy(*traced, model, spec, found.transform, found.packed, origin)
        policy.fused_layers = TracedFusedLayers(**vars(found.fused_layers))
        policy.fused_layers.install(model)
        policy.can_split = found.can_split and sizing.may_split(spec.train, longest)
        if found.packed and not policy.on_cuda:
            with trace.labelled(ACTIVATIONS):
                _hold_what_checks_do(policy)
    policy.placement = placement
    return policy


def _hold_what_checks_do(policy: Policy) -> None:
    """A CPU packs a copy of each weight in one of them."""
    tree, ids = PrefixTree.of([list(range(7))]), torch.arange(7)
    with torch.no_grad(), policy.fused_layers.for_checking(policy.model).in_use():
        policy.run_row(ids, ids, policy.layout_of(tree))
