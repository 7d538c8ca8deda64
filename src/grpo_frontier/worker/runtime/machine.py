"""The machine that a run is measured on. Importing this module does not import torch."""

import contextlib
import ctypes
import functools
import os
import platform
import sys
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

import grpo_frontier

if TYPE_CHECKING:
    import torch


MIB = 2**20
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None


def resident_mib() -> float:
    return psutil.Process().memory_info().rss / MIB


def resident_peak_mib() -> float:
    """The most resident memory since the last reset; where there is no reset, since the start."""
    with contextlib.suppress(OSError, IndexError):  # macOS has no such file, gVisor no such line
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / MIB


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def tune_allocator() -> None:
    """Have torch ask for huge pages for large CPU tensors, which are then far cheaper to map.

    Takes effect in child processes, and in this one if torch is not yet imported.
    """
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def prepare_libraries() -> None:
    """Call it before torch and transformers are imported."""
    tune_allocator()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ["USE_HUB_KERNELS"] = "NO"
    keep_out("kernels")  # some models fetch and run code from the hub whatever that switch says
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def keep_out(package: str) -> None:
    """Have other libraries find that it is not installed."""
    sys.modules[package] = None  # type: ignore[assignment]


def describe_hardware(device: "torch.device") -> dict[str, Any]:
    """Equal for two runs whose metrics can be compared."""
    import torch

    cpu = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, IndexError):
        cpu = Path("/proc/cpuinfo").read_text().split("model name")[1].split("\n")[0].strip("\t :")
    hardware = {"device": device.type, "cpu": cpu, "cores": usable_cores()}
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        hardware |= {"gpu": gpu.name, "gpu_gib": round(gpu.total_memory / 2**30)}
    return hardware


@functools.cache
def describe_versions() -> dict[str, str]:
    versions = {"grpo-frontier": grpo_frontier.__version__, "python": platform.python_version()}
    for package in ("torch", "transformers", "deepspeed", "peft", "triton"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def trim_heap() -> None:
    """Give the pages of freed host memory back to the system."""
    if trim := getattr(_LIBC, "malloc_trim", None):
        trim(0)
