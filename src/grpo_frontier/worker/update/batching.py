"""What an optimizer step trains on, and its division into micro-batches."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, pairwise

import torch
from torch import Tensor

from grpo_frontier.ops import TokenStats
from grpo_frontier.spec import RunSpec, TrainSpec, sizing
from grpo_frontier.worker.model.prefix_tree import common_prefix
from grpo_frontier.worker.types import MicroBatch, Rollouts


@dataclass(frozen=True)
class Update:
    """One of the optimizer steps that are taken on a batch."""

    on_policy: bool = True  # no optimizer step has been taken since sampling
    sequences: range | None = None  # of its mini-batch; None is all of them
    epoch: int = 0  # how many passes over the batch came before


@dataclass(frozen=True)
class Batch:
    """Rollouts, what the reference and the old policy made of their tokens, and the next update."""

    rollouts: Rollouts
    ref_logp: Tensor | None
    # Of the policy that was sampled from. The first update's forward pass computes most of these
    # anyway, so they are NaN until its `Outcome` has them.
    old: TokenStats
    update: Update

    @property
    def members(self) -> Tensor:
        """Which sequences the update trains on."""
        places, sequences = torch.arange(len(self.rollouts.completions)), self.update.sequences
        if sequences is None:
            return places >= 0
        return (places >= sequences.start) & (places < sequences.stop)


def updates(train: TrainSpec) -> Iterator[Update]:
    for epoch in range(train.updates_per_batch):
        for number in range(train.mini_batches):
            sequences = sizing.mini_batch(train, number) if train.mini_batches > 1 else None
            yield Update(not (epoch or number), sequences, epoch)


def micro_batches(
    spec: RunSpec,
    rollouts: Rollouts,
    sequences: Iterable[int],
    limit: int,
    packed: bool,
    can_split: bool,
) -> list[MicroBatch]:
    """Neither model nor head gets more than `limit` tokens at once, if sequences `can_split`."""
    longest_prompt = max(len(prompt.ids) for prompt in rollouts.prompts)
    most_split = sizing.split_tokens(spec.train, spec.rollout, longest_prompt) if can_split else 0
    alone = [_alone(rollouts, sequence) for sequence in sequences]
    # Sorted, sequences lie beside those that they share most with, or need least padding for.
    alone.sort(key=lambda one: one.inputs[0] if packed else [len(one.inputs[0])])
    rows = pairwise([[], *(one.inputs[0] for one in alone)])
    extents = (
        sizing.Extent(len(row), common_prefix(before, row), len(one.targets))
        for one, (before, row) in zip(alone, rows, strict=True)
    )
    left = iter(alone)
    batches = [
        _joined([*islice(left, count)], size)
        for count, size in sizing.pack(extents, limit, packed, most_split)
    ]
    return [
        replace(batch, size=limit, is_split=True) if can_split and batch.size > limit else batch
        for batch in batches
    ]


def _alone(rollouts: Rollouts, sequence: int) -> MicroBatch:
    prompt, completion = rollouts.prompts[sequence].ids, rollouts.completions[sequence]
    ids = prompt + completion.ids
    places = completion.sampled(range(len(prompt) - 1, len(ids) - 1))
    tokens = torch.arange(rollouts.starts[sequence], rollouts.starts[sequence + 1])
    row = ids[: places[-1] + 1]
    return MicroBatch([row], [places], completion.sampled(completion.ids), tokens, len(row))


def _joined(group: list[MicroBatch], size: int) -> MicroBatch:
    return MicroBatch(
        [row for one in group for row in one.inputs],
        [places for one in group for places in one.places],
        [target for one in group for target in one.targets],
        torch.cat([one.tokens for one in group]),
        size,
    )
