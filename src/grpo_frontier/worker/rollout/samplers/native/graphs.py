"""Capturing sampling steps as CUDA graphs, and replaying them."""

import contextlib
import time
from collections.abc import Callable
from functools import cache, partial

import torch

from grpo_frontier.errors import first_line, is_out_of_memory
from grpo_frontier.worker.rollout.samplers.native.step import Shape, Step

# Records what a function does to the device, and returns a function that does the same again.
Capture = Callable[[Callable[[], None]], Callable[[], None]]


class CannotGraph(Exception):
    """The steps must run eagerly; the message says why."""


@cache
def _capture_stream() -> torch.cuda.Stream:
    """One for the process, since each stream keeps a cuBLAS workspace of its own."""
    return torch.cuda.Stream()


class CudaCapture:
    """Real graphs, in one memory pool: they never overlap, and leave results only in buffers."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, run: Callable[[], None]) -> Callable[[], None]:
        stream, graph = _capture_stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        try:
            # A failed capture leaves its own stream current, so this restores the earlier one.
            with torch.cuda.stream(stream):
                _warm_up(run)
                # thread_local: NCCL's watchdog and the memory meter call CUDA from other threads.
                with torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
                    run()
        except RuntimeError:
            with contextlib.suppress(RuntimeError):  # unless the allocator has left the pool
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._pool)
            raise
        finally:
            torch.cuda.current_stream().wait_stream(stream)
        return graph.replay

    def pool_mib(self) -> float:
        segments = torch.cuda.memory_snapshot()
        ours = (s for s in segments if tuple(s["segment_pool_id"]) == tuple(self._pool))
        return sum(segment["total_size"] for segment in ours) / 2**20


def _warm_up(run: Callable[[], None]) -> None:
    """Most host syncs are found here, where they do not spoil a capture."""
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    finally:
        torch.cuda.set_sync_debug_mode(mode)


class Graphs:
    """A graph for each shape, captured when it is first needed.

    They stay valid while the step's memory and the weights do not move.
    """

    def __init__(self, step: Step, capture: Capture) -> None:
        self._step, self._capture = step, capture
        self._replays: dict[Shape, Callable[[], None]] = {}

    def __len__(self) -> int:
        return len(self._replays)

    def pool_mib(self) -> float | None:
        return self._capture.pool_mib() if isinstance(self._capture, CudaCapture) else None

    def run(self, shape: Shape) -> float:
        """Returns the seconds that went into capturing."""
        if shape in self._replays:
            self._replays[shape]()
            return 0.0
        # A step can be repeated, but for recurrent states: it writes the same to the same places.
        start, step = time.perf_counter(), self._step
        rewind = step.states.saved()
        logits = step.some_logits[: shape.bucket.decodes + shape.bucket.prefills]
        step.run_padded(shape)
        expected = logits.clone()
        try:
            replay = self._capture(partial(step.run_padded, shape))
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            cause = first_line(error)
            raise CannotGraph(f"this model's forward pass cannot be captured ({cause})") from error
        finally:
            rewind()
        logits.zero_()
        replay()
        # Sampled tokens are not compared, because rounding alone can change one.
        if (logits - expected).norm() > 0.02 * expected.norm():
            rewind()
            raise CannotGraph(f"graph {shape.bucket} differed from the eager step")
        self._replays[shape] = replay
        return time.perf_counter() - start
