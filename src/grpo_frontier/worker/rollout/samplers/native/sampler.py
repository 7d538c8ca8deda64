"""A fixed number of slots, which waiting groups take as they come free.

Requests share a slot for as long as they have the same tokens. The host looks at results only
between steps, to split, retire, pause and resume rows, and to prefill prompts.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from grpo_frontier.spec import RunSpec, sizing
from grpo_frontier.worker.model import fused_layers
from grpo_frontier.worker.model.policy import Policy
from grpo_frontier.worker.model.prefix_tree import PrefixTree
from grpo_frontier.worker.rollout.samplers.native.buckets import plan_buckets
from grpo_frontier.worker.rollout.samplers.native.cache import CachePartition
from grpo_frontier.worker.rollout.samplers.native.graphs import (
    CannotGraph,
    Capture,
    CudaCapture,
    Graphs,
)
from grpo_frontier.worker.rollout.samplers.native.kernels import ChooseKernel, kernel_for, recording
from grpo_frontier.worker.rollout.samplers.native.schedule import Row, Scheduler, groups_of
from grpo_frontier.worker.rollout.samplers.native.step import Shape, Step
from grpo_frontier.worker.rollout.samplers.requests import RequestState, Stopping
from grpo_frontier.worker.rollout.samplers.types import Request
from grpo_frontier.worker.types import Completion

_STEPS_AHEAD = 3  # that a GPU is given before the last is read; a row that ends meanwhile idles


class NativeSampler:
    def __init__(
        self,
        policy: Policy,
        spec: RunSpec,
        stopping: Stopping,
        longest_prompt: int,
        notice: Callable[[str], None],
        copy_budget: int = 0,
    ) -> None:
        """`copy_budget` is the bytes that copies of the weights may take while it samples."""
        self._policy, self._spec, self._stopping, self._notice = policy, spec, stopping, notice
        self._slots = sizing.slots(spec.train, spec.rollout)
        self._buckets = plan_buckets(spec.cuda_graph, self._slots)
        if policy.is_hybrid:  # a recurrent layer takes each prompt at its own length
            self._buckets = [bucket for bucket in self._buckets if not bucket.prefills]
        self._step_tokens = sizing.prefill_tokens(spec.cuda_graph, self._slots)
        self._chunk_tokens = max(self._step_tokens, sizing.prefill_chunk(policy.on_cuda))
        self._longest_prompt = longest_prompt
        self._keep = sizing.keeps_cache(spec.rollout, spec.cuda_graph)
        self._cache_tokens = sizing.cache_tokens(
            spec.train, spec.rollout, longest_prompt, spec.is_multi_turn
        )
        self._copy_budget = copy_budget
        self._prepared: fused_layers.Prepared | None = None
        self._prepared_budget = 0
        self._copied = 0  # bytes
        self._step: Step | None = None
        self._graphs: Graphs | None = None
        self._addresses: list[int] = []
        self._counts: Counter[str] = Counter()
        self._captures: dict[str, float] = {"cuda_graph/captured": 0}
        self.new_capture: Callable[[], Capture] | None = CudaCapture if policy.on_cuda else None
        self.steps_ahead = _STEPS_AHEAD if policy.on_cuda and not policy.placement.streams else 0
        self.choose_kernel: ChooseKernel = kernel_for
        self._kernels: set[str] = set()

    @property
    def effective(self) -> dict[str, Any]:
        names = self._policy.fused_layers.names
        return {
            "rollout.sampler": "static",
            "rollout.attention": " ".join(sorted(self._kernels)),
            "rollout.max_sequences": self._slots,
            "rollout.keep_cache": self._keep,
            "rollout.cache_tokens": self._cache_tokens,
            "rollout.shortcuts": " ".join(
                name
                for name in names
                if self._copy_budget or self._policy.on_cuda or name != "copies"
            ),
            "rollout.copied_weights_mib": round(self._copied / 2**20, 1),
            "cuda_graph.planned": " ".join(map(str, self._buckets)),
            "cuda_graph.captured": self._captures["cuda_graph/captured"],
        }

    def sync_weights(self) -> None:
        """An optimizer updates the weights in place, but ZeRO-3 gathers them somewhere new."""
        self._drop_copies()
        addresses = [weight.data_ptr() for weight in self._policy.parameters()]
        if addresses != self._addresses:
            self._graphs, self._prepared, self._addresses = None, None, addresses

    @torch.inference_mode()
    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        states = [RequestState(request, self._stopping) for request in requests]
        if not states:
            return []
        step, prepared = self._prepare(
            0 if any(r.repeatable for r in requests) else self._copy_budget
        )
        scheduler = Scheduler(states, self.partitions(max(map(len, groups_of(states))), requests))
        with prepared.in_use():
            while scheduler.has_work:
                for ids, places, cached in scheduler.resume():
                    cached = 0 if self._policy.is_hybrid else cached  # no prompt's state is kept
                    self._counts.update(recomputed=len(ids) - cached)
                    self.prefill(step, ids, places, len(scheduler.running) - 1, cached)
                prefills = scheduler.admit(self._step_tokens, self._spec.is_multi_turn)
                self._advance(step, scheduler, prefills)
                step.cache.copy(scheduler.regroup(prefills))
                step.states.copy(scheduler.moved)
        return [state.completion() for state in states]

    def _advance(self, step: Step, scheduler: Scheduler, prefills: list[Row]) -> None:
        """Draw a token for each new row, and for the running ones unless a long prompt comes."""
        if prefills and len(prefills[0].prompt) > self._chunk_tokens:
            (row,) = prefills
            self._counts.update(tokens=len(row.prompt))
            places, slot = scheduler.prompt_places(row), len(scheduler.running)
            step.draw(row, self.prefill(step, row.prompt, places, slot, 0)[-1])
            return self.take_draws(step.outputs[None], prefills)
        tree = PrefixTree.of([row.prompt for row in prefills])
        slot_mapping, shared = scheduler.place_prompts(prefills, tree)
        self.run_step(step, step.load(scheduler, prefills, tree, slot_mapping), tree)
        step.cache.copy(shared)
        outputs = [step.outputs.clone()]
        ahead = min(self.steps_ahead, scheduler.steady) if self.steps_ahead and not prefills else 0
        for unread in range(1, 1 + ahead):
            self.run_step(step, step.load(scheduler, [], tree, [], unread), tree)
            outputs.append(step.outputs.clone())
        return self.take_draws(torch.stack(outputs), scheduler.running + prefills)

    def prefill(
        self, step: Step, ids: list[int], places: Sequence[int], slot: int, cached: int
    ) -> list[Tensor]:
        """Cache a sequence's further tokens in chunks. Gives the features at the end of each."""
        edges = [*range(cached, len(ids), self._chunk_tokens), len(ids)]
        return [step.prefill(ids, places, slot, *span) for span in pairwise(edges)]

    def take_draws(self, outputs: Tensor, rows: list[Row]) -> None:
        """From the outputs of one or more steps. This is where the host waits for the device."""
        for of_step in outputs[:, : len(rows)].tolist():
            for row, draws in zip(rows, of_step, strict=True):
                for state, draw in zip(row.states, draws, strict=False):
                    if not state.done:
                        state.add(*draw)

    def release(self) -> None:
        self._drop_copies()
        if not self._keep:
            self._step = self._graphs = None

    def take_metrics(self) -> dict[str, float]:
        counts, self._counts = self._counts, Counter()
        metrics = {"cuda_graph/planned": len(self._buckets), **self._captures}
        self._captures.pop("cuda_graph/capture_s", None)
        if counts["tokens"]:
            metrics["rollout/padding_share"] = counts["padding"] / counts["tokens"]
            metrics["rollout/recomputed_tokens"] = counts["recomputed"]
        if self._buckets:
            metrics |= {
                f"cuda_graph/steps/{bucket}": counts[str(bucket)] for bucket in self._buckets
            }
            metrics["cuda_graph/eager_fallbacks"] = counts["exact"]
        if self._captures["cuda_graph/captured"]:
            metrics["cuda_graph/replays"] = counts["replays"]
        return metrics

    def _prepare(self, copy_budget: int) -> tuple[Step, fused_layers.Prepared]:
        if self._step is None:
            tokens = self._slots + self._chunk_tokens
            self._step = Step(
                self._policy,
                self._spec,
                self._slots,
                self._cache_tokens,
                tokens,
                recording(self.choose_kernel, self._kernels),
            )
        if self._prepared is None or copy_budget != self._prepared_budget:
            self._drop_copies()
            self._prepared_budget = copy_budget
            self._prepared = self._policy.fused_layers.prepare(self._policy.model, copy_budget)
            self._copied = max(self._copied, self._prepared.copied_bytes)
        may_capture = self._buckets and not self._policy.placement.streams
        if may_capture and self.new_capture and self._graphs is None:
            self._graphs = Graphs(self._step, self.new_capture())
        return self._step, self._prepared

    def _drop_copies(self) -> None:
        """They are of weights that are about to change, and a graph would still read them."""
        if self._prepared and self._prepared.copied_bytes:
            self._prepared = self._graphs = None

    def partitions(self, group_size: int, requests: Sequence[Request]) -> list[CachePartition]:
        context = max(len(request.prompt) for request in requests)
        new_tokens = max(request.max_new_tokens for request in requests)
        lengths = sizing.slot_lengths(self._spec.rollout, self._longest_prompt, context, new_tokens)
        return CachePartition.all_of(self._cache_tokens, self._slots, group_size, *lengths)

    def run_step(self, step: Step, shape: Shape, tree: PrefixTree) -> None:
        exact = shape.bucket
        bucket = next((bucket for bucket in self._buckets if bucket.holds(exact)), None)
        padded = shape.padded_to(bucket) if bucket else shape
        tokens = padded.bucket.tokens
        self._counts.update(tokens=tokens, padding=tokens - exact.tokens)
        self._counts[str(bucket or "exact")] += 1
        if bucket is None:
            return step.run_exact(shape, tree)
        if self._graphs is not None:
            try:
                if seconds := self._graphs.run(padded):
                    self._count_capture(self._graphs, seconds)
                return self._counts.update(replays=1)
            except CannotGraph as reason:
                self._give_up_graphs(reason)
        return step.run_padded(padded)

    def _count_capture(self, graphs: Graphs, seconds: float) -> None:
        self._captures["cuda_graph/captured"] = len(graphs)
        self._captures["cuda_graph/capture_s"] = (
            self._captures.get("cuda_graph/capture_s", 0.0) + seconds
        )
        if (mib := graphs.pool_mib()) is not None:
            self._captures["cuda_graph/pool_mib"] = mib

    def _give_up_graphs(self, reason: CannotGraph) -> None:
        self._graphs = self.new_capture = None
        self._captures = {"cuda_graph/captured": 0}
        self._notice(f"No CUDA graphs are used, because {reason}. The same sizes run eagerly.")
