"""Having the trainer take its routes for a given GPU, on the fake tensors that stand for one."""

import inspect
import weakref
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.attention.bias
from torch import Tensor

from grpo_frontier.ops.head import backend
from grpo_frontier.ops.head.rows import RowStats
from grpo_frontier.spec.cards import Card
from grpo_frontier.worker.engines.types import bytes_on
from grpo_frontier.worker.model import attention, tree_layout, varlen
from grpo_frontier.worker.predict.fake_tensors import GPU
from grpo_frontier.worker.predict.patching import Patches, nothing
from grpo_frontier.worker.predict.trace import CAPTURE_STREAM, GRAPH_POOL, Trace
from grpo_frontier.worker.rollout.samplers.native import kernels, sampler

_LARGEST_FLASH_HEAD = 256


def workspace_bytes(card: Card) -> int:
    """What cuBLAS takes for each handle and stream."""
    return 2**25 if card.capability >= (9, 0) else 2**23 + 2**17


def as_gpu(patches: Patches, trace: Trace, card: Card) -> None:
    """On a real GPU, kernels are chosen by trying them. Here their documented limits decide."""

    def takes_flash(dtype: torch.dtype, size: int, value_size: int) -> bool:
        return (
            card.has_bfloat16 and dtype.itemsize == 2 and value_size == size <= _LARGEST_FLASH_HEAD
        )

    def takes_varlen(dtype: torch.dtype, size: int, value_size: int) -> bool:
        """Under torch 2.11 the call lacks these arguments, and a real run passes it over."""
        has = {"enable_gqa", "seqused_k"} <= set(inspect.signature(varlen.kernel()).parameters)
        return has and takes_flash(dtype, size, value_size)

    def attends_by_flash(query: Tensor, key: Tensor, value: Tensor, mask: Any) -> bool:
        return type(mask) is not Tensor and takes_flash(query.dtype, key.shape[3], value.shape[3])

    def decode_kernel(
        _: Any, dtype: torch.dtype, heads: tuple[int, ...], value_size: int, windowed: bool
    ) -> kernels.Kernel:
        is_flash = not windowed and takes_varlen(dtype, heads[2], value_size)
        return kernels.flash if is_flash else kernels.memory_efficient

    patches.set(Tensor, "is_cuda", property(lambda tensor: tensor.device == GPU))
    patches.set(Tensor, "is_cpu", property(lambda tensor: tensor.device == torch.device("cpu")))
    patches.set(Tensor, "pin_memory", Tensor.clone)
    patches.set(Tensor, "__deepcopy__", lambda tensor, memo: tensor.detach().clone())
    patches.set(torch.cuda, "get_device_capability", lambda device=None: card.capability)
    patches.set(attention, "_takes_flash", attends_by_flash)
    patches.set(torch.nn.attention.bias, "causal_lower_right", _causal_bias)
    patches.set(tree_layout, "VARLEN_DEVICES", {GPU.type})
    patches.set(tree_layout, "_varlen_works", lambda _, dtype, n: takes_varlen(dtype, *n[2:]))
    patches.everywhere(kernels.kernel_for, decode_kernel)
    patches.everywhere(bytes_on, lambda _, held: bytes_on(GPU, (t for t in held if t.is_cuda)))
    patches.set(backend, "checked_triton", lambda *_: _TRITON_PASSES)
    patches.set(sampler, "CudaCapture", partial(_Capture, trace))


def as_gpu_for_deepspeed(patches: Patches, free_bytes: Callable[[], int]) -> None:
    from deepspeed.accelerator import get_accelerator

    accelerator = get_accelerator()
    patches.set(Tensor, "__repr__", lambda tensor: "tensor")  # it logs some, which reads them
    patches.set(accelerator, "current_device_name", lambda: str(GPU))
    patches.set(
        accelerator, "device_name", lambda index=None: str(GPU if index is not None else GPU.type)
    )
    patches.set(accelerator, "on_accelerator", lambda tensor: tensor.device == GPU)
    patches.set(accelerator, "available_memory", lambda index=None: free_bytes())


def _statistics(buffer: Tensor, *settings: Any) -> RowStats:
    return RowStats(*buffer.new_empty(3, len(buffer), dtype=torch.float32))


# Triton's two passes work in place, on logits in the weights' own type.
_TRITON_PASSES = SimpleNamespace(statistics=_statistics, gradient_=nothing)


def _causal_bias(queries: int, keys: int) -> Tensor:
    """CUDA's kernels take it as a flag, so it holds no memory. It is no plain tensor either."""
    return torch.nn.Parameter(torch.zeros((), device=GPU).expand(queries, keys), False)


class _Capture:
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
        return nothing
