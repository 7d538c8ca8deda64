"""The kernels that a GPU would take. A real run tries them; here their documented limits decide."""

import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from grpo_frontier.ops.head.rows import RowStats
from grpo_frontier.spec.cards import Card
from grpo_frontier.worker.model import varlen
from grpo_frontier.worker.predict.trace import CAPTURE_STREAM, GRAPH_POOL, Trace
from grpo_frontier.worker.rollout.samplers.native import kernels

_LARGEST_FLASH_HEAD = 256


def workspace_bytes(card: Card) -> int:
    """What cuBLAS takes for each handle and stream."""
    return 2**25 if card.capability >= (9, 0) else 2**23 + 2**17


@dataclass(frozen=True)
class GpuKernels:
    card: Card

    def has_flash(self, dtype: torch.dtype, size: int, value_size: int) -> bool:
        fits = value_size == size <= _LARGEST_FLASH_HEAD
        return self.card.has_bfloat16 and dtype.itemsize == 2 and fits

    def has_varlen(self, device: torch.device, dtype: torch.dtype, sizes: tuple[int, ...]) -> bool:
        """Under torch 2.11 the call lacks these arguments, and a real run passes it over."""
        has = {"enable_gqa", "seqused_k"} <= set(inspect.signature(varlen.kernel()).parameters)
        return has and self.has_flash(dtype, *sizes[-2:])

    def for_decoding(
        self,
        device: torch.device,
        dtype: torch.dtype,
        heads: tuple[int, ...],
        value_size: int,
        windowed: bool,
    ) -> kernels.Kernel:
        is_flash = not windowed and self.has_varlen(device, dtype, (*heads, value_size))
        return kernels.flash if is_flash else kernels.memory_efficient


def _statistics(buffer: Tensor, *settings: Any) -> RowStats:
    buffer.neg_()  # it stands for the kernel's pass over the logits
    return RowStats(*buffer.new_empty(3, len(buffer), dtype=torch.float32))


# Triton's two passes work in place, on logits in the weights' own type.
TRITON_PASSES: Any = SimpleNamespace(
    statistics=_statistics, gradient_=lambda x, *_, **__: x.mul_(x)
)


class TracedCapture:
    """A warm-up on the capturing stream, and then the same allocations in the graphs' pool."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        weakref.finalize(self, trace.release, GRAPH_POOL)

    def __call__(self, run: Callable[[], None]) -> Callable[[], None]:
        trace, start = self._trace, len(self._trace.events)
        with trace.labelled(stream=CAPTURE_STREAM):
            run()
        stop = len(trace.events)
        trace.release()  # as `torch.cuda.graph` does
        trace.repeat_temporaries(start, stop, GRAPH_POOL)
        return lambda: None
