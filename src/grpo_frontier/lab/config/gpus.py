"""This machine's GPUs, seen without importing torch."""

import functools
import os
import subprocess


def gpus() -> list[str]:
    """Those that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return _installed() if visible is None else listed(visible)


def has_gpu() -> bool:
    """A shell may set that variable on a machine without any."""
    return bool(gpus() and _installed())


def listed(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip() not in ("", "-1")]


@functools.cache
def _installed() -> list[str]:
    command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return []
    return listing.stdout.split()
