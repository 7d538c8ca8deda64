"""An update at worst-case lengths, without the repeats that add nothing to its peak.

A real one has dozens of micro-batches, and a run of the optimizer for every megabyte of weights.
Each leaves the memory as it found it, so a few of each size are traced, and stand for the others.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from grpo_frontier.ops import TokenStats
from grpo_frontier.worker.model.chunks import Chunk
from grpo_frontier.worker.optim.types import Span, Storage
from grpo_frontier.worker.predict.work import FILE, Operation, Work
from grpo_frontier.worker.types import MicroBatch, Rollouts
from grpo_frontier.worker.update.batching import Update
from grpo_frontier.worker.update.passes import Updater

# Whether the step in progress is the one to trace. Earlier ones only bring the engine into its
# lasting state, and an evaluation samples no more at once than a step does.
IsTraced = Callable[[], bool]


@dataclass(frozen=True)
class AbridgedUpdater(Updater):
    is_traced: IsTraced
    lengths_vary: bool  # then one micro-batch is as full as shorter sequences could make it
    work: Work
    count: int  # of a real step's updates

    def updates(self) -> Iterator[Update]:
        for update, times in zip(super().updates(), (1, self.count - 1), strict=False):
            with self.work.times(times):
                yield update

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


@dataclass(frozen=True)
class _Standing(MicroBatch):
    times: float = 0


def stands_for(batch: MicroBatch) -> float:
    """How many real micro-batches' work."""
    return batch.times if isinstance(batch, _Standing) else 1


def _few(batches: list[MicroBatch], fill_to: int) -> list[MicroBatch]:
    """The first, which makes the gradients, and then the largest for the model and for the head."""
    if fill_to and batches and batches[0].is_split:  # shorter sequences would be taken whole
        return [*_few(batches, 0), _cut(batches[0], batches[0].size)]
    if len(batches) < 2:
        return batches
    first, *rest = batches
    if first.is_split:  # two chunks make the same gradients
        first, rest = _cut(first, 2 * first.size), batches
    largest = _filled(max(rest, key=lambda batch: (batch.size, len(batch.targets))), fill_to)
    widest = max(rest, key=lambda batch: len(batch.targets))
    few = [first, _Standing(**vars(largest), times=sum(map(_tokens, rest)) / _tokens(largest))]
    return few + [_Standing(**vars(widest))] * (len(widest.targets) > len(largest.targets))


def _tokens(batch: MicroBatch) -> int:
    return len(batch.targets) + batch.places[0][0] if batch.is_split else batch.size


def _cut(batch: MicroBatch, tokens: int) -> MicroBatch:
    """Its first sequence, cut to so many tokens. It stands for no work."""
    ids = batch.inputs[0][:tokens]
    count = min(len(ids), len(batch.places[0]))
    places = list(range(len(ids) - count, len(ids)))
    taken = [ids], [places], batch.targets[:count], batch.tokens[:count]
    return _Standing(*taken, batch.size, is_split=len(ids) > batch.size)


def _filled(batch: MicroBatch, budget: int) -> MicroBatch:
    """With one more completion of its last prompt, which takes up the room that was left."""
    row, places = batch.inputs[-1], batch.places[-1]
    if (spare := min(budget - batch.size, len(places))) < 2:
        return batch
    own = [row[-1] + 1] * spare
    return MicroBatch(
        [*batch.inputs, row[: places[0] + 1] + own[1:]],
        [*batch.places, places[:spare]],
        batch.targets + own,
        torch.cat([batch.tokens, batch.tokens[:spare]]),
        batch.size + spare,
    )


def few_chunks(chunks: Sequence[Chunk], work: Work, layers: float) -> Sequence[Chunk]:
    """Of chunks that attend alike, only the one that attends furthest, and the last.

    The layer that takes them stands for so many `layers`.
    """
    *earlier, last = chunks
    earlier.sort(key=lambda chunk: len(chunk.ancestors))
    kinds = {(x.is_chain, len(x.ancestors) == x.rows.start): x for x in earlier}
    few = [*sorted(kinds.values(), key=lambda chunk: chunk.rows.start), last]

    def total(some: Sequence[Chunk], power: int) -> float:
        sizes = ((x.rows.stop - x.rows.start, len(x.ancestors)) for x in some)
        return sum(tokens * (above + tokens / 2) ** power for tokens, above in sizes)

    times, pairs = (total(chunks, power) / total(few, power) for power in (0, 1))
    return _CountedChunks(few, work, layers * times, pairs / times)


@dataclass(frozen=True)
class _CountedChunks(Sequence[Chunk]):
    """What is done with one of them in a loop counts so many times."""

    chunks: list[Chunk]
    work: Work
    times: float
    attention: float

    def __len__(self) -> int:
        return len(self.chunks)

    def __getitem__(self, part: Any) -> Any:
        return _CountedChunks(self.chunks[part], self.work, self.times, self.attention)

    def __iter__(self) -> Iterator[Chunk]:
        with self.work.times(self.times, self.attention):
            yield from self.chunks

    def __reversed__(self) -> Iterator[Chunk]:
        return iter(self[::-1])


class AbridgedStorage:
    """Of the spans of state that are about as large, only the first is given to be updated."""

    def __init__(
        self, storage: Storage, shapes: dict[str, torch.Size], work: Work, bytes_away: int
    ) -> None:
        self._storage, self._shapes, self._seen = storage, shapes, set[object]()
        self.resident, self.read, self.write = storage.resident, storage.read, storage.write
        self._work, self._traced, self._traced_elements = work, Counter[Operation](), 0
        self._moved = 2 * bytes_away / sum(shape.numel() for shape in shapes.values())  # a weight

    def windows(self, only: str | None = None) -> Iterator[list[Span]]:
        for window in self._storage.windows(only):
            if unseen := list(filter(self._is_first_of_its_kind, window)):
                with self._work.set_apart() as operations:
                    yield unseen
                self._traced.update(operations)
                self._traced_elements += sum(map(self._elements, unseen))
        elements = sum(self._shapes[name].numel() for name in ([only] if only else self._shapes))
        for operation, count in self._traced.items():
            self._work.add(operation, count * elements / self._traced_elements)
        self._work.add(Operation(FILE, sizes=(int(self._moved * elements),)))

    def _elements(self, span: Span) -> int:
        return len(range(self._shapes[span.parameter].numel())[span.elements])

    def _is_first_of_its_kind(self, span: Span) -> bool:
        shape, count = self._shapes[span.parameter], self._elements(span)
        kind = shape if count == shape.numel() else count.bit_length()
        is_first = kind not in self._seen
        self._seen.add(kind)
        return is_first
