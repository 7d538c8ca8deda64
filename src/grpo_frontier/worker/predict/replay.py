"""A trace through an allocator's rules: each phase's peak, and what it is made of."""

from collections import Counter
from dataclasses import dataclass, field

from grpo_frontier.prediction import GRAPHS, SLACK
from grpo_frontier.worker.predict.cuda_allocator import CudaAllocator
from grpo_frontier.worker.predict.trace import GRAPH_POOL, Block, Kind, Trace
from grpo_frontier.worker.runtime.machine import MIB
from grpo_frontier.worker.runtime.trimmer import SLACK_MIB


class Heap:
    """The host's allocator, whose holes a run keeps within a fixed allowance."""

    def __init__(self) -> None:
        self.used = 0

    @property
    def held(self) -> int:
        return self.used + SLACK_MIB * MIB

    def allocate(self, block: Block) -> None:
        self.used += block.nbytes

    def free(self, block: Block) -> None:
        self.used -= block.nbytes

    def release(self, only: str | None) -> None:
        """It leaves the allowance as it is."""


@dataclass
class Peak:
    """In bytes."""

    held: int = 0  # by the allocator: reserved on a GPU, and resident on the host
    used: int = 0  # in tensors
    tensors: dict[str, int] = field(default_factory=dict)  # by part, when they took the most

    @property
    def parts(self) -> dict[str, int]:
        return self.tensors | {SLACK: self.held - sum(self.tensors.values())}


def replay(trace: Trace, allocator: CudaAllocator | Heap) -> dict[str, Peak]:
    """By phase. A `CudaAllocator` takes the GPU's blocks, and may raise `OutOfMemory`."""
    peaks: dict[str, Peak] = {}
    peak, most = Peak(), Counter[str]()
    parts, phase = Counter[str](), ""
    on_gpu = isinstance(allocator, CudaAllocator)
    for kind, item in trace.events:
        if kind is Kind.RELEASE:
            allocator.release(item)
            continue
        if kind is Kind.PHASE:
            peak, phase = peaks.setdefault(item, Peak()), item
        elif item.on_gpu != on_gpu:
            continue
        else:
            (allocator.allocate if kind is Kind.ALLOCATE else allocator.free)(item)
            if not (on_gpu and item.stream == GRAPH_POOL):  # the pool counts as a whole
                parts[item.part] += item.nbytes if kind is Kind.ALLOCATE else -item.nbytes
        if isinstance(allocator, CudaAllocator):
            parts[GRAPHS] = allocator.in_graphs
        peak.held, peak.used = max(peak.held, allocator.held), max(peak.used, allocator.used)
        if kind is not Kind.FREE and (total := parts.total()) > most[phase]:
            most[phase], peak.tensors = total, dict(parts)
    return peaks
