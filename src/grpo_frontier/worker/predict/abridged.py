"""A step at worst-case lengths, without the repeats that add nothing to its peak.

A real step has thousands of decode steps, dozens of micro-batches and a run of the optimizer for
every megabyte of weights. Each leaves the memory as it found it, so a few of each size are traced.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from grpo_frontier.ops import TokenStats
from grpo_frontier.worker.model.prefix_tree import PrefixTree
from grpo_frontier.worker.optim import Optimizer, types
from grpo_frontier.worker.predict.patching import Patches
from grpo_frontier.worker.predict.trace import Trace
from grpo_frontier.worker.rollout.samplers import Request
from grpo_frontier.worker.rollout.samplers.native.buckets import Bucket
from grpo_frontier.worker.rollout.samplers.native.sampler import NativeSampler
from grpo_frontier.worker.rollout.samplers.native.step import Shape, Step
from grpo_frontier.worker.rollout.samplers.requests import RequestState
from grpo_frontier.worker.rollout.samplers.transformers_generate import TransformersSampler
from grpo_frontier.worker.train import Run
from grpo_frontier.worker.types import Completion, MicroBatch, Rollouts
from grpo_frontier.worker.update.batching import mini_batches
from grpo_frontier.worker.update.passes import Updater

_IDS = 250  # that any vocabulary has


def abridge(patches: Patches, trace: Trace, lengths_vary: bool, steps: int) -> None:
    """With `lengths_vary`, one micro-batch is as full as shorter sequences could make it.

    Steps before the last only bring the engine into its lasting state.
    """
    is_last = False

    def step(original: Any, run: Run, number: int) -> Any:
        nonlocal is_last
        is_last = number == steps
        return original(run, number)

    def generate(in_brief: Any, original: Any, sampler: Any, requests: Sequence[Request]) -> Any:
        if is_last:
            in_brief(original, sampler, requests)
        return _longest(requests)

    def micro_batches(split: Any, updater: Updater, *given: Any) -> list[MicroBatch]:
        batches, budget = split(updater, *given), updater.micro_batch_tokens
        return _few(batches, budget if lengths_vary else 0) if is_last else batches[:1]

    patches.around(Run, "step", step)
    patches.around(NativeSampler, "generate", partial(generate, _native))
    patches.around(TransformersSampler, "generate", partial(generate, partial(_fallback, trace)))
    patches.around(Updater, "_my_micro_batches", micro_batches)
    patches.set(Updater, "_assemble", _some_statistics)
    patches.everywhere(types.runs_of, partial(_first_two, types.runs_of))
    patches.everywhere(mini_batches, partial(_first_two, mini_batches))
    patches.around(Optimizer, "attach", _attach)


def _first_two(items: Any, *given: Any) -> Iterator[Any]:
    return itertools.islice(items(*given), 2)


def _longest(requests: Sequence[Request]) -> list[Completion]:
    """Completions of full length that share no prefix."""
    return [
        Completion(
            [number % _IDS] * request.max_new_tokens, [0.0] * request.max_new_tokens, "", False
        )
        for number, request in enumerate(requests)
    ]


def _native(generate: Any, sampler: NativeSampler, requests: Sequence[Request]) -> None:
    """Sample until every slot is in use, with attention reading whole slots from the start.

    A first round runs only the step that makes the cache. A second runs the step with the most
    tokens, and the one with the most logits.
    """
    groups = len({request.group for request in requests})
    brief = [
        replace(request, seed=str(n), max_new_tokens=min(request.max_new_tokens, groups + 2))
        for n, request in enumerate(requests)
    ]
    buckets: list[Bucket] = []
    wanted: set[Bucket] = set()

    def run(original: Any, self: NativeSampler, step: Step, shape: Shape, tree: PrefixTree) -> None:
        if not buckets or shape.bucket in wanted:
            wanted.discard(shape.bucket)
            original(self, step, replace(shape, row_span=shape.division.row_length), tree)
        buckets.append(shape.bucket)

    def add(original: Any, state: RequestState, *draw: float) -> None:
        original(state, int(state.request.seed) % _IDS, 0.0, 1.0)  # its group has no other such

    with Patches() as patches:
        patches.around(NativeSampler, "_run", run)
        patches.around(RequestState, "add", add)
        generate(sampler, brief)
        wanted |= {max(buckets), max(buckets, key=lambda bucket: bucket.decodes + bucket.prefills)}
        wanted.discard(buckets[0])
        generate(sampler, brief)


class _Enough(Exception):
    pass


def _fallback(
    trace: Trace, generate: Any, sampler: TransformersSampler, requests: Sequence[Request]
) -> None:
    """Its cache grows, so trace its first step, and then its last from a cache filled at once."""

    def one_decode_step(batch: list[Request], fills_cache: bool) -> None:
        starts: list[int] = []

        def before_pass(*_: Any) -> None:
            if len(starts) == 1 and fills_cache:
                trace.forget_temporaries(starts[0])
            if len(starts) == 2:
                raise _Enough
            starts.append(len(trace.events))

        with sampler._policy.model.register_forward_pre_hook(before_pass), suppress(_Enough):
            generate(sampler, batch)

    one_decode_step([replace(request, max_new_tokens=3) for request in requests], False)
    if requests and (later := requests[0].max_new_tokens - 2) > 0:
        one_decode_step(
            [replace(r, prompt=r.prompt + [0] * later, max_new_tokens=3) for r in requests], True
        )


def _few(batches: list[MicroBatch], fill_to: int) -> list[MicroBatch]:
    """The first, which makes the gradients, and then the largest for the model and for the head."""
    if len(batches) < 2:
        return batches
    first, *rest = batches
    largest = _filled(max(rest, key=lambda batch: (batch.size, len(batch.targets))), fill_to)
    widest = max(rest, key=lambda batch: len(batch.targets))
    return [first, largest, *([widest] if len(widest.targets) > len(largest.targets) else [])]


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


def _some_statistics(updater: Updater, rollouts: Rollouts, parts: Any) -> TokenStats:
    """Entropies differ, so that `algo.top_entropy_quantile` keeps its share of the tokens."""
    stats = updater._unknown(rollouts)
    stats.logp.zero_()
    if stats.entropy is not None:
        stats.entropy.uniform_(generator=torch.Generator().manual_seed(0))
    return stats


def _attach(attach: Any, optimizer: Optimizer, *given: Any) -> None:
    """Of the pieces that are alike, only the first is updated."""
    update, seen = optimizer.update, set()

    def unseen(pieces: list[types.Piece]) -> Iterator[types.Piece]:
        for piece in pieces:
            weight: Tensor = piece.weight
            size = weight.numel().bit_length() if optimizer.elementwise else weight.shape
            if (key := (size, piece.gradient.dtype)) not in seen:
                seen.add(key)
                yield piece

    def update_few(pieces: list[types.Piece], *rest: Any) -> None:
        if few := list(unseen(pieces)):
            update(few, *rest)

    optimizer.update = update_few  # type: ignore[method-assign,assignment]
    attach(optimizer, *given)
