"""A trace through an allocator's rules: each phase's peak, and what it is made of."""

from collections import Counter
from dataclasses import dataclass, field

from grpo_frontier.spec.prediction import GRAPHS, SLACK
from grpo_frontier.worker.predict.cuda_allocator import CudaAllocator
from grpo_frontier.worker.predict.trace import GRAPH_POOL, Block, Kind, Trace
from grpo_frontier.worker.runtime.machine import MIB
from grpo_frontier.worker.runtime.trimmer import SLACK_MIB


class Heap:
    """The host's allocator, whose holes a run keeps within a fixed allowance."""

    def __init__(self) -> None:
        self.used = self.in_graphs = 0

    @property
    def held(self) -> int:
        return self.used + 2 * SLACK_MIB * MIB  # as much again may be allocated before a trim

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
    most: int = 0  # the same, but with the graphs' whole pool
    tensors: dict[str, int] = field(default_factory=dict)  # by part, when they took the most

    @property
    def parts(self) -> dict[str, int]:
        return self.tensors | {SLACK: self.held - self.most}


def replay(trace: Trace, allocator: CudaAllocator | Heap) -> dict[str, Peak]:
    """By phase. A `CudaAllocator` takes the GPU's blocks, and may raise `OutOfMemory`."""
    peaks: dict[str, Peak] = {}
    peak, parts, total = Peak(), Counter[str](), 0
    on_gpu = isinstance(allocator, CudaAllocator)
    for kind, item in trace.events:
        if kind is Kind.RELEASE:
            allocator.release(item)
            continue
        if kind is Kind.PHASE:
            peak = peaks.setdefault(item, Peak())
        elif item.on_gpu != on_gpu:
            continue
        else:
            (allocator.allocate if kind is Kind.ALLOCATE else allocator.free)(item)
            if not (on_gpu and item.stream == GRAPH_POOL):  # the pool counts as a whole
                change = item.nbytes if kind is Kind.ALLOCATE else -item.nbytes
                parts[item.part], total = parts[item.part] + change, total + change
            if kind is Kind.FREE:
                continue
        peak.held, peak.used = max(peak.held, allocator.held), max(peak.used, allocator.used)
        if total + allocator.in_graphs > peak.most:
            peak.most = total + allocator.in_graphs
            peak.tensors = {**parts, GRAPHS: allocator.in_graphs}
    return peaks
