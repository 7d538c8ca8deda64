"""A fixed number of slots, which waiting groups take as they come free.

Requests share a slot for as long as they have the same tokens. The host looks at results only
between steps, to split and retire rows and to prefill prompts.
"""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import torch

from grpo_frontier.spec import RunSpec, sizing
from grpo_frontier.worker.model.policy import Policy
from grpo_frontier.worker.model.prefix_tree import PrefixTree
from grpo_frontier.worker.rollout.samplers.native.buckets import Bucket, plan_buckets
from grpo_frontier.worker.rollout.samplers.native.graphs import (
    CannotGraph,
    Capture,
    CudaCapture,
    Graphs,
)
from grpo_frontier.worker.rollout.samplers.native.step import Step
from grpo_frontier.worker.rollout.samplers.requests import RequestState, Stopping
from grpo_frontier.worker.rollout.samplers.types import Request
from grpo_frontier.worker.types import Completion


class NativeSampler:
    def __init__(
        self,
        policy: Policy,
        spec: RunSpec,
        stopping: Stopping,
        longest_prompt: int,
        notice: Callable[[str], None],
    ) -> None:
        self._policy, self._spec, self._stopping, self._notice = policy, spec, stopping, notice
        self._slots = sizing.slots(spec.train, spec.rollout)
        self._buckets = plan_buckets(spec.cuda_graph, self._slots)
        self._step_tokens = sizing.prefill_tokens(spec.cuda_graph, self._slots)
        self._longest_prompt = longest_prompt
        self._keep = sizing.keeps_cache(spec.rollout, spec.cuda_graph)
        self._step: Step | None = None
        self._graphs: Graphs | None = None
        self._addresses: list[int] = []
        self._counts: Counter[str] = Counter()
        self._captures: dict[str, float] = {"cuda_graph/captured": 0}
        on_cuda = policy.device.type == "cuda"
        self.new_capture: Callable[[], Capture] | None = CudaCapture if on_cuda else None

    @property
    def effective(self) -> dict[str, Any]:
        return {
            "rollout.sampler": "static",
            "rollout.max_sequences": self._slots,
            "rollout.keep_cache": self._keep,
            "cuda_graph.planned": " ".join(map(str, self._buckets)),
            "cuda_graph.captured": self._captures["cuda_graph/captured"],
        }

    def sync_weights(self) -> None:
        """An optimizer updates the weights in place, but ZeRO-3 gathers them somewhere new."""
        addresses = [weight.data_ptr() for weight in self._policy.parameters()]
        if addresses != self._addresses:
            self._graphs, self._addresses = None, addresses

    @torch.inference_mode()
    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        states = [RequestState(request, self._stopping) for request in requests]
        waiting = deque(list(group) for _, group in groupby(states, lambda s: s.request.group))
        running: list[list[RequestState]] = []  # by slot
        step = self._prepare()
        while waiting or running:
            prefills = self._schedule(waiting, running)
            tree = PrefixTree.of([group[0].request.prompt for group in prefills])
            step.load(running, prefills, tree)
            exact = Bucket(len(running) + len(tree.tokens), len(prefills), len(running))
            self._run(step, exact, tree, max((row[0].length for row in running), default=0))

            for slot, path in enumerate(tree.paths, len(running)):
                step.cache.fill(slot, self._on_device(path) + exact.decodes)
            running += prefills
            for row, draws in zip(running, step.outputs[: len(running)].tolist(), strict=True):
                for state, draw in zip(row, draws, strict=False):
                    state.add(*draw)
            running = self._regroup(step, running)
        return [state.completion() for state in states]

    def release(self) -> None:
        if not self._keep:
            self._step = self._graphs = None

    def take_metrics(self) -> dict[str, float]:
        counts, self._counts = self._counts, Counter()
        metrics = {"cuda_graph/planned": len(self._buckets), **self._captures}
        self._captures.pop("cuda_graph/capture_s", None)
        if counts["tokens"]:
            metrics["rollout/padding_share"] = counts["padding"] / counts["tokens"]
        if self._buckets:
            metrics |= {
                f"cuda_graph/steps/{bucket}": counts[str(bucket)] for bucket in self._buckets
            }
            metrics["cuda_graph/eager_fallbacks"] = counts["exact"]
        if self._captures["cuda_graph/captured"]:
            metrics["cuda_graph/replays"] = counts["replays"]
        return metrics

    def _prepare(self) -> Step:
        if self._step is None:
            length = sizing.cache_length(self._spec.rollout, self._longest_prompt)
            tokens = max(self._step_tokens, self._slots + self._longest_prompt)
            self._step = Step(self._policy, self._spec, self._slots, length, tokens)
        if self._buckets and self.new_capture and not self._graphs:
            try:
                self._graphs = graphs = Graphs(self._step, self._buckets, self.new_capture())
            except CannotGraph as reason:
                self._give_up_graphs(reason)
            else:
                self._captures = {
                    "cuda_graph/captured": len(graphs),
                    "cuda_graph/capture_s": graphs.seconds,
                }
                if graphs.pool_mib is not None:
                    self._captures["cuda_graph/pool_mib"] = graphs.pool_mib
        return self._step

    def _schedule(
        self, waiting: deque[list[RequestState]], running: list[list[RequestState]]
    ) -> list[list[RequestState]]:
        """Whole groups, while each request could have a slot and the step stays small."""
        prefills: list[list[RequestState]] = []
        states, tokens = sum(map(len, running)), len(running)
        while waiting:
            states, tokens = states + len(waiting[0]), tokens + waiting[0][0].length
            if states > self._slots or (prefills and tokens > self._step_tokens):
                break
            prefills.append(waiting.popleft())
        return prefills

    def _regroup(self, step: Step, running: list[list[RequestState]]) -> list[list[RequestState]]:
        """Drop what is done, split rows whose requests now differ, and close the slots' gaps."""
        rows: dict[tuple[int, int], list[RequestState]] = {}
        for slot, row in enumerate(running):
            for state in row:
                if not state.done:
                    rows.setdefault((slot, state.ids[-1]), []).append(state)
        placed: dict[int, list[RequestState]] = {}
        moving = []
        for (slot, _), row in rows.items():
            if slot < len(rows) and slot not in placed:
                placed[slot] = row
            else:
                moving.append((slot, row))
        if moving:
            sources, moved = zip(*moving, strict=True)
            targets = [slot for slot in range(len(rows)) if slot not in placed]
            length = max(row[0].length for row in moved) - 1
            step.cache.copy(self._on_device(sources), self._on_device(targets), length)
            placed.update(zip(targets, moved, strict=True))
        return [placed[slot] for slot in range(len(rows))]

    def _on_device(self, numbers: Sequence[int]) -> torch.Tensor:
        return torch.tensor(numbers, device=self._policy.device)

    def _run(self, step: Step, exact: Bucket, tree: PrefixTree, span: int) -> None:
        bucket = next((bucket for bucket in self._buckets if bucket.holds(exact)), None)
        self._counts.update(
            tokens=(bucket or exact).tokens, padding=(bucket or exact).tokens - exact.tokens
        )
        self._counts[str(bucket or "exact")] += 1
        if bucket is None:
            return step.run_exact(exact, tree, span)
        if self._graphs:
            try:
                self._graphs.replay(bucket)
                return self._counts.update(replays=1)
            except CannotGraph as reason:
                self._give_up_graphs(reason)
        return step.run_padded(bucket)

    def _give_up_graphs(self, reason: CannotGraph) -> None:
        self._graphs = self.new_capture = None
        self._captures = {"cuda_graph/captured": 0}
        self._notice(f"No CUDA graphs are used, because {reason}. The same sizes run eagerly.")
