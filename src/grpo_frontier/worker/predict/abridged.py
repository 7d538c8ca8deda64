"""A step at worst-case lengths, without the repeats that add nothing to its peak.

A real step has thousands of decode steps, dozens of micro-batches and a run of the optimizer for
every megabyte of weights. Each leaves the memory as it found it, so a few of each size are traced.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from grpo_frontier.ops import TokenStats
from grpo_frontier.spec.prediction import CACHE
from grpo_frontier.worker.model.policy import Policy
from grpo_frontier.worker.model.prefix_tree import PrefixTree
from grpo_frontier.worker.optim.types import Span, Storage
from grpo_frontier.worker.predict.fake_tensors import FakeTensors
from grpo_frontier.worker.predict.trace import Trace
from grpo_frontier.worker.rollout.samplers import Request
from grpo_frontier.worker.rollout.samplers.native.buckets import Bucket
from grpo_frontier.worker.rollout.samplers.native.sampler import NativeSampler
from grpo_frontier.worker.rollout.samplers.native.schedule import Row
from grpo_frontier.worker.rollout.samplers.native.step import Shape, Step
from grpo_frontier.worker.rollout.samplers.transformers_generate import TransformersSampler
from grpo_frontier.worker.types import Completion, MicroBatch, Rollouts
from grpo_frontier.worker.update.batching import Update
from grpo_frontier.worker.update.passes import Updater

_IDS = 250  # that any vocabulary has

# Whether the step in progress is the one to trace. Earlier ones only bring the engine into its
# lasting state, and an evaluation samples no more at once than a step does.
IsTraced = Callable[[], bool]


class AbridgedSampler(NativeSampler):
    """Samples until every slot is in use, with attention reading whole slots from the start.

    A first round runs only the step that makes the cache. A second runs the step with the most
    tokens, and the one with the most logits. Then it does what a cache that is full would cause.
    """

    def __init__(self, fakes: FakeTensors, is_traced: IsTraced, *given: Any) -> None:
        super().__init__(*given)
        self._fakes, self._is_traced = fakes, is_traced
        self.steps_ahead = 0
        self._seen: list[Bucket] = []
        self._wanted: set[Bucket] = set()

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        if self._is_traced():
            tokens = len({request.group for request in requests}) + 2
            brief = [
                replace(request, seed=str(n), max_new_tokens=min(request.max_new_tokens, tokens))
                for n, request in enumerate(requests)
            ]
            seen = self._seen = []
            super().generate(brief)
            if seen:
                widest = max(seen, key=lambda bucket: bucket.decodes + bucket.prefills)
                self._wanted = {max(seen), widest} - {seen[0]}
                super().generate(brief)
            self._pause_and_resume(requests)
        return _longest(requests)

    @torch.inference_mode()
    def _pause_and_resume(self, requests: Sequence[Request]) -> None:
        """The last rows to be paused have filled the second longest slots."""
        group_size = sum(request.group == requests[0].group for request in requests)
        *shorter, _ = self.partitions(group_size, requests)
        step, prepared = self._prepare(self._copy_budget)
        if shorter:
            last = shorter[-1]
            moved = range(last.rows * last.row_length)
            step.cache.copy([(moved, moved)])
            length = last.prompt_length + last.row_length
            with prepared.in_use():
                self.prefill(step, [0] * length, range(length), 0, 0)

    def prefill(
        self, step: Step, ids: list[int], places: Sequence[int], slot: int, cached: int
    ) -> list[Tensor]:
        """Only the chunk that attends furthest, after one that makes any recurrent states."""
        step.prefill(ids, places, slot, 0, 1)
        start = max(cached, len(ids) - self._chunk_tokens)
        features = super().prefill(step, ids, places, slot, start)
        self._label_cache(step)
        return features

    def _label_cache(self, step: Step) -> None:
        for pool in itertools.chain(*step.cache.layers, step.states.pools):
            self._fakes.label(pool, CACHE)

    def run_step(self, step: Step, shape: Shape, tree: PrefixTree) -> None:
        if not self._seen or shape.bucket in self._wanted:
            self._wanted.discard(shape.bucket)
            super().run_step(step, replace(shape, row_span=shape.partition.row_length), tree)
            self._label_cache(step)
        self._seen.append(shape.bucket)

    def take_draws(self, outputs: Tensor, rows: list[Row]) -> None:
        """Each request of a group gets another token, so that none shares a slot."""
        for state in (state for row in rows for state in row.states):
            state.add(int(state.request.seed) % _IDS, 0.0, 1.0)


class _Enough(Exception):
    pass


class AbridgedFallback(TransformersSampler):
    """Its cache grows, so it runs its first step, and then its last from a cache filled at once."""

    def __init__(self, trace: Trace, is_traced: IsTraced, policy: Policy, *given: Any) -> None:
        super().__init__(policy, *given)
        self._trace, self._is_traced, self._model = trace, is_traced, policy.model

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        if self._is_traced():
            brief = [replace(request, max_new_tokens=3) for request in requests]
            self._one_decode_step(brief, fills_cache=False)
            if requests and (later := requests[0].max_new_tokens - 2) > 0:
                longer = [replace(r, prompt=r.prompt + [0] * later) for r in brief]
                self._one_decode_step(longer, fills_cache=True)
        return _longest(requests)

    def _one_decode_step(self, requests: list[Request], fills_cache: bool) -> None:
        starts: list[int] = []

        def before_pass(*_: Any) -> None:
            if len(starts) == 1 and fills_cache:
                self._trace.forget_temporaries(starts[0])
            if len(starts) == 2:
                raise _Enough
            starts.append(len(self._trace.events))

        with self._model.register_forward_pre_hook(before_pass), suppress(_Enough):
            super().generate(requests)


def _longest(requests: Sequence[Request]) -> list[Completion]:
    """Completions of full length that share no prefix."""
    return [
        Completion(
            [number % _IDS] * request.max_new_tokens, [0.0] * request.max_new_tokens, "", False
        )
        for number, request in enumerate(requests)
    ]


@dataclass(frozen=True)
class AbridgedUpdater(Updater):
    is_traced: IsTraced
    lengths_vary: bool  # then one micro-batch is as full as shorter sequences could make it

    def updates(self) -> Iterator[Update]:
        return itertools.islice(super().updates(), 2)

    def my_micro_batches(self, rollouts: Rollouts, sequences: list[int]) -> list[MicroBatch]:
        batches = super().my_micro_batches(rollouts, sequences)
        fill_to = self.micro_batch_tokens if self.lengths_vary else 0
        return _few(batches, fill_to) if self.is_traced() else batches[:1]

    def gather_stats(self, rollouts: Rollouts, parts: Any) -> TokenStats:
        """Entropies differ, so that `algo.top_entropy_quantile` keeps its share of the tokens."""
        stats = self.unknown_stats(rollouts)
        stats.logp.zero_()
        if stats.entropy is not None:
            stats.entropy.uniform_(generator=torch.Generator().manual_seed(0))
        return stats


def _few(batches: list[MicroBatch], fill_to: int) -> list[MicroBatch]:
    """The first, which makes the gradients, and then the largest for the model and for the head."""
    if fill_to and batches and batches[0].is_split:  # shorter sequences would be taken whole
        return [*_few(batches, 0), _cut(batches[0])]
    if len(batches) < 2:
        return batches
    first, *rest = batches
    largest = _filled(max(rest, key=lambda batch: (batch.size, len(batch.targets))), fill_to)
    widest = max(rest, key=lambda batch: len(batch.targets))
    return [first, largest, *([widest] if len(widest.targets) > len(largest.targets) else [])]


def _cut(batch: MicroBatch) -> MicroBatch:
    """Its first sequence, as short as needs no splitting."""
    size, count = batch.size, min(batch.size, len(batch.places[0]))
    places = list(range(size - count, size))
    return MicroBatch(
        [batch.inputs[0][:size]], [places], batch.targets[:count], batch.tokens[:count], size
    )


def _filled(batch: MicroBatch, budget: int) -> MicroBatch:
    """With one more completion of its last prompt, which takes up the room that was left."""
    row, places = batch.inputs[-1], batch.places[-1]
    if (room := min(budget - batch.size, len(places))) < 2:
        return batch
    own = [row[-1] + 1] * room
    return MicroBatch(
        [*batch.inputs, row[: places[0] + 1] + own[1:]],
        [*batch.places, places[:room]],
        batch.targets + own,
        torch.cat([batch.tokens, batch.tokens[:room]]),
        batch.size + room,
    )


class AbridgedStorage:
    """Of the spans of state that are about as large, only the first is given to be updated."""

    def __init__(self, storage: Storage, shapes: dict[str, torch.Size]) -> None:
        self._storage, self._shapes, self._seen = storage, shapes, set[object]()
        self.resident, self.read, self.write = storage.resident, storage.read, storage.write

    def windows(self, only: str | None = None) -> Iterator[list[Span]]:
        for window in self._storage.windows(only):
            if unseen := list(filter(self._is_first_of_its_kind, window)):
                yield unseen

    def _is_first_of_its_kind(self, span: Span) -> bool:
        shape = self._shapes[span.parameter]
        count = len(range(shape.numel())[span.elements])
        kind = shape if count == shape.numel() else count.bit_length()
        is_first = kind not in self._seen
        self._seen.add(kind)
        return is_first
