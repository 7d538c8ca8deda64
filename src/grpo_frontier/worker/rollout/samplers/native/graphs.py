"""Capturing sampling steps as CUDA graphs, and replaying them."""

import time
from collections.abc import Callable, Sequence
from functools import partial

import torch

from grpo_frontier.worker.rollout.samplers.native.buckets import Bucket
from grpo_frontier.worker.rollout.samplers.native.step import Step

# Records what a function does to the device, and returns a function that does the same again.
Capture = Callable[[Callable[[], None]], Callable[[], None]]

_WARM_UPS = 2


class CannotGraph(Exception):
    """The steps must run eagerly; the message says why."""


class CudaCapture:
    """Real graphs, in one memory pool: they never overlap, and leave results only in buffers."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def __call__(self, run: Callable[[], None]) -> Callable[[], None]:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            for _ in range(_WARM_UPS):
                run()
            # Find a host sync here: inside a capture it would leave the stream unusable.
            mode = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("error")
            try:
                run()
            except RuntimeError as error:
                if "synchroniz" not in str(error):
                    raise
                raise CannotGraph("this model's forward pass waits for the host") from error
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        torch.cuda.current_stream().wait_stream(self._stream)
        graph = torch.cuda.CUDAGraph()
        # thread_local: NCCL's watchdog and the memory meter call CUDA from other threads.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            run()
        return graph.replay

    def pool_mib(self) -> float:
        segments = torch.cuda.memory_snapshot()
        ours = (s for s in segments if tuple(s["segment_pool_id"]) == tuple(self._pool))
        return sum(segment["total_size"] for segment in ours) / 2**20


class Graphs:
    """One graph per bucket. They stay valid while the step's memory and the weights do not move."""

    def __init__(self, step: Step, buckets: Sequence[Bucket], capture: Capture) -> None:
        start = time.perf_counter()
        self._step = step
        # Largest first, so that the smaller ones fit in the pool that it leaves.
        self._replays = {
            bucket: capture(partial(step.run_padded, bucket)) for bucket in buckets[::-1]
        }
        self._checked: set[Bucket] = set()
        self.seconds = time.perf_counter() - start
        self.pool_mib = capture.pool_mib() if isinstance(capture, CudaCapture) else None

    def __len__(self) -> int:
        return len(self._replays)

    def replay(self, bucket: Bucket) -> None:
        if bucket in self._checked:
            self._replays[bucket]()
            return
        # A step can be repeated: it writes the same values to the same places.
        self._step.outputs.zero_()
        self._step.run_padded(bucket)
        expected = self._step.outputs.clone()
        self._step.outputs.zero_()
        self._replays[bucket]()
        if not torch.allclose(self._step.outputs, expected, rtol=0, atol=1e-3, equal_nan=True):
            raise CannotGraph(f"the first replay of graph {bucket} differed from the eager step")
        self._checked.add(bucket)
