"""Where weights wait while they are not on the device: in the host's memory, or in mapped files.

A mapped weight is always valid. Its pages count as resident memory from when they are touched until
they are paged out, so paging decides only how much memory and time a run takes.
"""

import mmap
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import psutil
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from grpo_frontier.worker.model import quantized
from grpo_frontier.worker.runtime.machine import MIB
from grpo_frontier.worker.runtime.scratch import scratch_file, write_tensor

SHARD_BYTES = 2**28  # of a model that is saved from files; a shard is resident while it is written


class WeightStore:
    """The first `host_bytes` stay in memory. The rest go to files without a name in `folder`."""

    def __init__(self, folder: Path, host_bytes: int) -> None:
        self._folder, self._host_bytes = folder, host_bytes
        self._file: IO[bytes]  # the last one, which has `_left` bytes free
        self._maps: list[mmap.mmap] = []
        self._left = self.file_bytes = 0
        self._places: dict[int, tuple[mmap.mmap, int]] = {}  # by a tensor's address
        self._thread = ThreadPoolExecutor(1)
        self.streamed_bytes, self.wait_s = 0, 0.0  # of all who stream from it

    def copy_of(self, tensor: Tensor) -> Tensor:
        if tensor.nbytes <= max(self._host_bytes, mmap.PAGESIZE // 4):
            self._host_bytes -= tensor.nbytes
            return tensor.data.to("cpu", copy=True, memory_format=torch.contiguous_format)
        self.file_bytes += tensor.nbytes
        return self.write(tensor.data)

    def keep(self, weight: Tensor) -> None:
        """Move a weight here, with its scales if it is quantised."""
        for tensor in quantized.with_states([weight]):
            if not (tensor.is_meta or self.is_in_file(tensor)):
                tensor.data = self.copy_of(tensor)
        if hasattr(weight, "CB"):  # an int8 weight's alias, which would hold its old memory
            weight.CB = None

    @contextmanager
    def keeping_new_weights(self) -> Iterator[None]:
        """Each weight moves here as soon as a module is given it."""

        def keep(module: nn.Module, name: str, weight: Tensor | None) -> None:
            if weight is not None:
                self.keep(weight)

        with register_module_parameter_registration_hook(keep):
            yield

    def is_in_file(self, tensor: Tensor) -> bool:
        return tensor.data_ptr() in self._places

    def page_in(self, tensors: Iterable[Tensor]) -> None:
        """By touching each page, which unlike `madvise` lets other threads run meanwhile."""
        for mapped, offset, size in self.extents(tensors):
            np.frombuffer(mapped, np.uint8, size, offset)[:: mmap.PAGESIZE].max()

    def page_out(self, tensors: Iterable[Tensor] | None = None) -> None:
        """Those, or all. The system still caches them for as long as it has memory to spare."""
        everything = ((mapped, 0, len(mapped)) for mapped in self._maps)
        for mapped, offset, size in everything if tensors is None else self.extents(tensors):
            mapped.madvise(mmap.MADV_DONTNEED, offset, size)

    def paged_out(self) -> AbstractContextManager[object]:
        """For work that goes through all weights in its own order, such as saving them."""
        return _BeforeEachOperator(self.page_out) if self.file_bytes else nullcontext()

    def in_background(self, job: Callable[[], None]) -> Future[None]:
        return self._thread.submit(job)

    def totals(self) -> dict[str, float]:
        """Metrics since the process began. Only Linux counts what was read from a disk."""
        totals = {"offload/streamed_mib": self.streamed_bytes / MIB, "offload/wait_s": self.wait_s}
        with suppress(AttributeError, OSError, NotImplementedError):
            totals["offload/disk_read_mib"] = psutil.Process().io_counters().read_bytes / MIB
        return totals

    def write(self, tensor: Tensor) -> Tensor:
        """Gives the mapped copy."""
        size = tensor.nbytes + -tensor.nbytes % mmap.PAGESIZE
        if size > self._left:  # Files grow with the total, so there are few and little is wasted.
            self._left = max(size, self.file_bytes // 8 // mmap.PAGESIZE * mmap.PAGESIZE)
            self._add_file()
        mapped = self._maps[-1]
        offset, self._left = len(mapped) - self._left, self._left - size
        write_tensor(self._file, tensor, offset)
        view = torch.frombuffer(mapped, dtype=tensor.dtype, count=tensor.numel(), offset=offset)
        self._places[view.data_ptr()] = mapped, offset
        return view.view(tensor.shape)

    def _add_file(self) -> None:
        if self._maps:
            self._file.close()  # its map keeps it
        self._file = scratch_file(self._folder, self._left)
        self._maps.append(mmap.mmap(self._file.fileno(), 0))
        with suppress(AttributeError, OSError):  # Linux then reads a disk several times as fast
            self._maps[-1].madvise(mmap.MADV_HUGEPAGE)

    def extents(self, tensors: Iterable[Tensor]) -> Iterator[tuple[mmap.mmap, int, int]]:
        for tensor in tensors:
            if place := self._places.get(tensor.data_ptr()):
                yield *place, tensor.nbytes


class _BeforeEachOperator(TorchFunctionMode):
    def __init__(self, action: Callable[[], None]) -> None:
        super().__init__()
        self._action = action

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._action()
        return func(*args, **(kwargs or {}))
