"""The allocations of a run, in order, each with the part of the run that it belongs to."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, TypeVar

from grpo_frontier.spec.prediction import ACTIVATIONS
from grpo_frontier.worker.predict.work import Work

T = TypeVar("T")

MAIN_STREAM, CAPTURE_STREAM, GRAPH_POOL = "main", "capture", "graph pool"


@dataclass(slots=True, eq=False)
class Block:
    nbytes: int
    on_gpu: bool
    part: str  # it may be corrected later, as when a product turns out to be a gradient
    stream: str = MAIN_STREAM  # CUDA reuses a block only on its own stream, or in its graph pool
    is_live: bool = True


class Kind(Enum):
    ALLOCATE = auto()  # a block
    FREE = auto()  # a block
    RELEASE = auto()  # the allocators give back what is free: of a stream, or with None of all
    PHASE = auto()  # a name


class Trace:
    def __init__(self) -> None:
        self.events: list[tuple[Kind, Any]] = []
        self.part, self.stream = ACTIVATIONS, MAIN_STREAM  # of the next blocks
        self.held = {False: 0, True: 0}  # bytes now, by whether they are on the GPU
        self.work = Work()

    def allocate(self, nbytes: int, on_gpu: bool, part: str | None = None) -> Block:
        block = Block(nbytes, on_gpu, part or self.part, self.stream)
        self.events.append((Kind.ALLOCATE, block))
        self.held[on_gpu] += nbytes
        if not on_gpu:
            self.work.add_allocation(nbytes, self.held[False])
        return block

    def free(self, block: Block) -> None:
        block.is_live = False
        self.events.append((Kind.FREE, block))
        self.held[block.on_gpu] -= block.nbytes

    def take_back_last(self) -> None:
        """The latest event is an allocation that the real run does not make."""
        _, block = self.events.pop()
        self.held[block.on_gpu] -= block.nbytes

    def release(self, stream: str | None = None) -> None:
        self.events.append((Kind.RELEASE, stream))

    def enter(self, phase: str) -> None:
        self.events.append((Kind.PHASE, phase))

    @contextmanager
    def labelled(self, part: str | None = None, stream: str | None = None) -> Iterator[None]:
        before = self.part, self.stream
        self.part, self.stream = part or self.part, stream or self.stream
        try:
            yield
        finally:
            self.part, self.stream = before

    def labelling(self, part: str, function: Callable[..., T]) -> Callable[..., T]:
        """The same function, whose allocations are that part."""

        def labelled(*args: Any, **kwargs: Any) -> T:
            with self.labelled(part):
                return function(*args, **kwargs)

        return labelled

    def __deepcopy__(self, memo: object) -> "Trace":
        return self  # a copy of a policy allocates in the same trace

    def so_far(self) -> "Trace":
        """A copy, to which the tensors that are still alive add nothing when they go."""
        copy = Trace()
        copy.events, copy.work = list(self.events), self.work
        return copy

    def live_since(self, start: int) -> list[Block]:
        """The blocks that were allocated from that event on, and are still in use."""
        return [b for kind, b in self.events[start:] if kind is Kind.ALLOCATE and b.is_live]

    def repeat_temporaries(self, start: int, stop: int, stream: str) -> None:
        """The blocks that came and went between those events do so again, on another stream."""
        twins: dict[Block, Block] = {}
        for kind, block in self.events[start:stop]:
            if kind is Kind.ALLOCATE and not block.is_live:
                twins[block] = Block(block.nbytes, block.on_gpu, block.part, stream, False)
            if block in twins:
                self.events.append((kind, twins[block]))

    def forget_temporaries(self, start: int) -> None:
        """Drop the blocks that have come and gone since that event."""
        tail = self.events[start:]
        gone = {block for kind, block in tail if kind is Kind.ALLOCATE and not block.is_live}
        self.events[start:] = [event for event in tail if event[1] not in gone]
