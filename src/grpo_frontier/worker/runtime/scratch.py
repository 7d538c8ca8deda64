"""Tensors in files, read and written in place."""

import os
import tempfile
from pathlib import Path
from typing import IO

import psutil
import torch
from torch import Tensor

from grpo_frontier.errors import BadInput


def scratch_file(folder: Path, size: int) -> IO[bytes]:
    """`size` zero bytes in a file without a name, which the system removes however we exit."""
    if _is_in_memory(folder):
        raise BadInput(
            f"{folder} is a file system in memory, so offloading to it saves nothing. "
            "Set offload.disk_dir to a folder on a disk."
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        if size and hasattr(os, "posix_fallocate"):  # a full disk shows now, and not mid-step
            os.posix_fallocate(file.fileno(), 0, size)
        file.truncate(size)
    except OSError as error:
        raise BadInput(
            f"Cannot reserve {size / 2**20:,.1f} MiB in {folder}: {error.strerror}. "
            "Free some space, or set offload.disk_dir to another folder."
        ) from error
    return file


def write_tensor(file: IO[bytes], tensor: Tensor, offset: int) -> None:
    data = _bytes_of(tensor.detach().cpu().contiguous())
    while data:
        written = os.pwrite(file.fileno(), data, offset)
        data, offset = data[written:], offset + written


def read_tensor(file: IO[bytes], into: Tensor, offset: int) -> Tensor:
    """Fill a contiguous CPU tensor."""
    data = _bytes_of(into)
    while data:
        if not (count := os.preadv(file.fileno(), [data], offset)):
            raise EOFError(f"{file.name} ends at byte {offset}")
        data, offset = data[count:], offset + count
    return into


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


def _is_in_memory(folder: Path) -> bool:
    path = folder.resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if path.is_relative_to(m.mountpoint)]
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return nearest is not None and nearest.fstype in ("tmpfs", "ramfs")
