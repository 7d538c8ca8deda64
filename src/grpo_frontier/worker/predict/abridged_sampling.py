"""A step's sampling at worst-case lengths, of which only a few passes are traced.

For memory they are the largest. For time they are those between which all others lie.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from grpo_frontier.spec.prediction import CACHE
from grpo_frontier.worker.model.policy import Policy
from grpo_frontier.worker.model.prefix_tree import PrefixTree
from grpo_frontier.worker.predict.abridged import IsTraced
from grpo_frontier.worker.predict.fake_tensors import FakeTensors
from grpo_frontier.worker.predict.trace import Trace
from grpo_frontier.worker.rollout.samplers import Request
from grpo_frontier.worker.rollout.samplers.native.buckets import Bucket
from grpo_frontier.worker.rollout.samplers.native.cache import CachePartition
from grpo_frontier.worker.rollout.samplers.native.sampler import NativeSampler
from grpo_frontier.worker.rollout.samplers.native.schedule import Row
from grpo_frontier.worker.rollout.samplers.native.step import Shape, Step
from grpo_frontier.worker.rollout.samplers.transformers_generate import TransformersSampler
from grpo_frontier.worker.types import Completion

_IDS = 250  # that any vocabulary has
_SAMPLED_STEPS = 16  # of a stretch, from which its mean follows
_PASSES_TO_CAPTURE = 3  # one to compare with, a warm-up, and the capture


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
        self._prefilled: dict[tuple[int, int], list[Tensor]] = {}

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        if self._is_traced():
            with torch.inference_mode():
                self._prepare(self._copy_budget)
            with self._fakes.trace.work.times(0):
                self._trace_largest(requests)
            self._count_work(requests)
        return _longest(requests)

    def _trace_largest(self, requests: Sequence[Request]) -> None:
        first = requests[: 2 * max(self._slots, _group_size(requests))]
        tokens = len({request.group for request in first}) + 2
        brief = [
            replace(request, seed=str(n), max_new_tokens=min(request.max_new_tokens, tokens))
            for n, request in enumerate(first)
        ]
        seen = self._seen = []
        super().generate(brief)
        if seen:
            widest = max(seen, key=lambda bucket: bucket.decodes + bucket.prefills)
            self._wanted = {max(seen), widest} - {seen[0]}
            super().generate(brief)
        self._pause_and_resume(requests)

    @torch.inference_mode()
    def _count_work(self, requests: Sequence[Request]) -> None:
        """These passes are no larger than the largest, so their memory is left out."""
        trace, group_size = self._fakes.trace, _group_size(requests)
        step, prepared = self._prepare(self._copy_budget)
        partitions, prompt = self.partitions(group_size, requests), len(requests[0].prompt)
        planned = list(stretches(len(requests), requests[0].max_new_tokens, partitions))
        prefills = [prompt] * (len(requests) // group_size)
        prefills += [length for stretch in planned for length in stretch.resumed]
        start = len(trace.events)
        with prepared.in_use():
            self._count_prefills(step, prefills)
            self._count_decoding(step, planned, prompt)
        trace.forget_temporaries(start)

    def _count_prefills(self, step: Step, lengths: list[int]) -> None:
        """One pass stands for all. Short prompts share a pass, and a long one takes several."""
        most = max(self._step_tokens, min(max(lengths), self._chunk_tokens))
        size = -(-sum(lengths) // -(-sum(lengths) // most))
        reach = sum(length**2 for length in lengths) / sum(lengths) / size
        with self._fakes.trace.work.times(sum(lengths) / size, attention=reach):
            step.prefill([0] * size, [0] * size, 0, 0, size)

    def _count_decoding(self, step: Step, planned: list["Stretch"], prompt: int) -> None:
        """A step's work is linear in its rows, and in the cached tokens that they read."""
        steps = rows = read = 0.0
        graphs: set[Shape] = set()
        for stretch in planned:
            places = np.linspace(stretch.start, stretch.stop - 1, _SAMPLED_STEPS).round()
            for span in np.minimum(places, stretch.partition.row_length):
                shape = self._decoding(stretch.partition, stretch.rows, int(span), prompt)
                if bucket := next((x for x in self._buckets if x.holds(shape.bucket)), None):
                    graphs.add(padded := shape.padded_to(bucket))
                    shape = shape if "flash" in self._kernels else padded  # it skips the padding
                share = (stretch.stop - stretch.start) / _SAMPLED_STEPS
                steps, rows = steps + share, rows + share * shape.bucket.decodes
                read += share * shape.bucket.decodes * shape.row_span
        if not steps:
            return
        widest, work = planned[0].partition, self._fakes.trace.work
        is_graphed = bool(graphs and self._graphs)
        # One row, and the most rows at the start and at the end of their slots.
        several = (rows - steps) / max(1, widest.rows - 1) if widest.rows > 1 else steps
        long = (read - rows) / (widest.rows * max(1, widest.row_length - 1))
        corners = (1, 1, steps - several), (widest.rows, 1, several - long)
        captures = _PASSES_TO_CAPTURE * len(graphs) * (is_graphed and not self._keep)
        for count, span, times in (*corners, (widest.rows, widest.row_length, long)):
            if abs(times) < 1e-6:
                continue
            with work.set_apart() as operations:
                step.run_exact(self._decoding(widest, count, span, prompt), PrefixTree.of([]))
            for operation, number in operations.items():
                with work.times(times, replayed=is_graphed):
                    work.add(operation, number)
                work.add(operation, number * captures * times / steps)

    def _decoding(self, partition: CachePartition, rows: int, span: int, prompt: int) -> Shape:
        size, top_p = partition.group_size, self._spec.rollout.top_p
        grid = min(-(-rows // size), partition.prompts), min(rows, size)
        return Shape(Bucket(rows, 0, rows), partition, span, prompt, grid, top_p)

    @torch.inference_mode()
    def _pause_and_resume(self, requests: Sequence[Request]) -> None:
        """The last rows to be paused have filled the second longest slots."""
        *shorter, _ = self.partitions(_group_size(requests), requests)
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
        start = max(cached, len(ids) - self._chunk_tokens)
        if (start, len(ids)) not in self._prefilled:
            if self._policy.is_hybrid:
                step.prefill(ids, places, slot, 0, 1)
            self._prefilled[start, len(ids)] = super().prefill(step, ids, places, slot, start)
            self._label_cache(step)
        return self._prefilled[start, len(ids)]

    def _label_cache(self, step: Step) -> None:
        for pool in itertools.chain(*step.cache.layers, step.states.pools):
            self._fakes.label(pool, CACHE)

    def run_step(self, step: Step, shape: Shape, tree: PrefixTree) -> None:
        if not self._seen or shape.bucket in self._wanted:
            self._wanted.discard(shape.bucket)
            self._prefilled.clear()  # the next one may meet a larger pool of graphs
            super().run_step(step, replace(shape, row_span=shape.partition.row_length), tree)
            self._label_cache(step)
        self._seen.append(shape.bucket)

    def take_draws(self, outputs: Tensor, rows: list[Row]) -> None:
        """Each request of a group gets another token, so that none shares a slot."""
        for state in (state for row in rows for state in row.states):
            state.add(int(state.request.seed) % _IDS, 0.0, 1.0)


class Stretch(NamedTuple):
    """Decode steps with the same rows, from and to so many sampled tokens of their mean."""

    partition: CachePartition
    rows: int
    start: int
    stop: int
    resumed: list[int]  # the tokens that each row which was paused computes again first


def stretches(count: int, tokens: int, partitions: list[CachePartition]) -> Iterator[Stretch]:
    """What the scheduler does with so many completions of so many tokens, in whole slots."""
    lengths, running = [1] * count, 0  # the longest first; a prefill gives the first token
    while lengths := [length for length in lengths if length < tokens]:
        partition = next((x for x in partitions[:-1] if lengths[0] <= x.row_length), partitions[-1])
        stop = tokens if partition is partitions[-1] else partition.row_length + 1
        taken, steps = lengths[: partition.rows], stop - lengths[0]
        mean, resumed = sum(taken) // len(taken), [n - 1 for n in taken[running:] if n > 1]
        yield Stretch(partition, len(taken), mean, mean + steps, resumed)
        lengths[: len(taken)] = [length + steps for length in taken]
        running = sum(length + steps < tokens for length in taken)


def _group_size(requests: Sequence[Request]) -> int:
    return sum(request.group == requests[0].group for request in requests)


class _Enough(Exception):
    pass


class AbridgedFallback(TransformersSampler):
    """Its cache grows, so it runs its first step, and then its last from a cache filled at once."""

    def __init__(self, trace: Trace, is_traced: IsTraced, policy: Policy, *given: Any) -> None:
        super().__init__(policy, *given)
        self._trace, self._is_traced, self._model = trace, is_traced, policy.model

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        if self._is_traced() and requests:
            length, later = len(requests[0].prompt), requests[0].max_new_tokens - 2
            batches = len(requests) / min(len(requests), self.batch_size(length + later + 2))
            brief = [replace(request, max_new_tokens=3) for request in requests]
            self._one_decode_step(brief, batches, batches * (1 + later / 2))
            if later > 0:
                longer = [replace(r, prompt=r.prompt + [0] * later) for r in brief]
                self._one_decode_step(longer, 0, batches * later / 2)
        return _longest(requests)

    def _one_decode_step(self, requests: list[Request], prefills: float, steps: float) -> None:
        """Its two passes stand for so many. A prefill that stands for none only fills the cache."""
        starts: list[int] = []

        def before_pass(*_: Any) -> None:
            if len(starts) == 1 and not prefills:
                self._trace.forget_temporaries(starts[0])
            if len(starts) == 2:
                raise _Enough
            counting.close()
            counting.enter_context(self._trace.work.times(steps if starts else prefills))
            starts.append(len(self._trace.events))

        hook = self._model.register_forward_pre_hook(before_pass)
        with hook, ExitStack() as counting, suppress(_Enough):
            super().generate(requests)


def _longest(requests: Sequence[Request]) -> list[Completion]:
    """Completions of full length that share no prefix."""
    return [
        Completion(
            [number % _IDS] * request.max_new_tokens, [0.0] * request.max_new_tokens, "", False
        )
        for number, request in enumerate(requests)
    ]
