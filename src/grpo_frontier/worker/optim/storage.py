"""Where Adam's two moments are kept: in memory, or in files that pass through a small buffer."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from grpo_frontier.worker.runtime.scratch import read_tensor, scratch_file, write_tensor


class MemoryMoments:
    """Each moment is one float32 vector over all the trained parameters."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._moments = torch.zeros(2, size, device=device)

    def windows(self) -> Iterator[tuple[int, Tensor]]:
        """The moments [2, n] from each offset on, to be updated in place."""
        yield 0, self._moments

    def read(self, moment: int, start: int, size: int) -> Tensor:
        return self._moments[moment, start : start + size]

    def write(self, moment: int, start: int, values: Tensor) -> None:
        self._moments[moment, start : start + len(values)] = values


class DiskMoments:
    def __init__(self, size: int, device: torch.device, folder: Path, buffer_mib: int) -> None:
        self._size, self._device = size, device
        self._files = [scratch_file(folder, 4 * size) for _ in range(2)]
        self._buffer = torch.empty(
            2, min(size, buffer_mib * 2**20 // 8), pin_memory=device.type == "cuda"
        )

    def windows(self) -> Iterator[tuple[int, Tensor]]:
        # A file and a thread for each moment, since writers of one file wait for each other.
        with ThreadPoolExecutor(2) as threads:
            for start in range(0, self._size, self._buffer.shape[1]):
                host, offsets = self._buffer[:, : self._size - start], [4 * start] * 2
                list(threads.map(read_tensor, self._files, host, offsets))
                window = host.to(self._device)
                yield start, window
                if window is not host:
                    host.copy_(window)
                list(threads.map(write_tensor, self._files, host, offsets))

    def read(self, moment: int, start: int, size: int) -> Tensor:
        return read_tensor(self._files[moment], torch.empty(size), 4 * start)

    def write(self, moment: int, start: int, values: Tensor) -> None:
        write_tensor(self._files[moment], values, 4 * start)
