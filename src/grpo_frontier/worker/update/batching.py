"""What an optimizer step trains on, and its division into micro-batches."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from grpo_frontier.ops import TokenStats
from grpo_frontier.spec import TrainSpec, sizing
from grpo_frontier.worker.model.prefix_tree import common_prefix
from grpo_frontier.worker.types import MicroBatch, Rollouts


@dataclass(frozen=True)
class Batch:
    """Rollouts, and what the reference and the old policy made of their tokens."""

    rollouts: Rollouts
    ref_logp: Tensor | None
    # Of the policy that was sampled from. The first update's forward pass computes most of these
    # anyway, so they are NaN until it fills them in.
    old: TokenStats
    on_policy: bool = True  # no optimizer step has been taken since sampling
    sequences: range | None = None  # of a mini-batch; None is all of them
    epoch: int = 0  # how many passes over the batch came before

    @property
    def members(self) -> Tensor:
        """Which sequences this update trains on."""
        places = torch.arange(len(self.rollouts.completions))
        if self.sequences is None:
            return places >= 0
        return (places >= self.sequences.start) & (places < self.sequences.stop)


def mini_batches(batch: Batch, train: TrainSpec) -> Iterator[Batch]:
    """One for each optimizer step."""
    for epoch in range(train.updates_per_batch):
        for number in range(train.mini_batches):
            sequences = sizing.mini_batch(train, number) if train.mini_batches > 1 else None
            yield replace(batch, on_policy=not (epoch or number), sequences=sequences, epoch=epoch)


def micro_batches(
    rollouts: Rollouts, sequences: Iterable[int], budget: int, packed: bool
) -> list[MicroBatch]:
    """Neither model nor head gets more than `budget` tokens, but for a lone sequence."""
    alone = [_alone(rollouts, sequence) for sequence in sequences]
    # Sorted, sequences lie beside those that they share most with, or need least padding for.
    alone.sort(key=lambda one: one.inputs[0] if packed else [len(one.inputs[0])])
    groups: list[list[MicroBatch]] = []
    sizes: list[int] = []
    computed = scored = 0
    for one in alone:
        (row,) = one.inputs
        if groups and packed:
            computed += len(row) - common_prefix(groups[-1][-1].inputs[0], row)
        elif groups:
            computed = len(row) * (len(groups[-1]) + 1)
        scored += len(one.targets)
        if not groups or max(computed, scored) > budget:
            groups.append([])
            sizes.append(0)
            computed, scored = len(row), len(one.targets)
        groups[-1].append(one)
        sizes[-1] = max(computed, scored)
    return [_joined(group, size) for group, size in zip(groups, sizes, strict=True)]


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
