"""The peaks and the cap of torch's CUDA allocator, less the memory that it only thinks it holds.

While vLLM sleeps, it gives its pools back to the driver behind the allocator, whose counters and
cap would go on including them.
"""

from dataclasses import dataclass

import torch


@dataclass
class _Gauge:
    unmapped: tuple[int, int] = (0, 0)  # bytes: reserved, and allocated
    earlier: tuple[int, int] = (0, 0)  # the peaks before that last changed
    cap: float | None = None  # as a share of the card, before any change


_GAUGE = _Gauge()


def peaks() -> tuple[int, int]:
    """Reserved and allocated bytes on this process's GPU, since `reset_peaks`."""
    reserved = torch.cuda.max_memory_reserved() - _GAUGE.unmapped[0]
    allocated = torch.cuda.max_memory_allocated() - _GAUGE.unmapped[1]
    return max(reserved, _GAUGE.earlier[0]), max(allocated, _GAUGE.earlier[1])


def reset_peaks() -> None:
    torch.cuda.reset_peak_memory_stats()
    _GAUGE.earlier = 0, 0


def set_unmapped(reserved: int, allocated: int) -> None:
    _GAUGE.earlier, _GAUGE.unmapped = peaks(), (reserved, allocated)
    torch.cuda.reset_peak_memory_stats()
    _GAUGE.cap = _GAUGE.cap or torch.cuda.get_per_process_memory_fraction()
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, _GAUGE.cap + reserved / total))


def checked_share() -> float:
    """The reserved peak over the cap, which the allocator cannot enforce while it is raised."""
    share = _GAUGE.cap or torch.cuda.get_per_process_memory_fraction()
    cap, reserved = share * torch.cuda.get_device_properties().total_memory, peaks()[0]
    if _GAUGE.cap and reserved > cap:
        raise torch.OutOfMemoryError(
            f"CUDA out of memory: {reserved / 2**20:,.0f} MiB were reserved, over "
            f"budget.device_gib={cap / 2**30:.4g}."
        )
    return reserved / cap
