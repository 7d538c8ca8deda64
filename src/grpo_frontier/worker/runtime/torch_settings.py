"""Settings of torch that hold for the whole process: its allocators, and its choice of kernels."""

import torch

_MOST_CACHED_PINNED_MIB = 256


def cap_allocator(index: int, gib: float) -> None:
    total = torch.cuda.get_device_properties(index).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, gib * 2**30 / total), index)


def pin_exact_sizes() -> None:
    """Large blocks of pinned memory are then not rounded up to a power of two, nor kept once free.

    Small ones stay cached, since activations come and go with every micro-batch. The threshold for
    rounding is left alone: torch finds a cached block by its power of two, so only rounded ones
    should be cached. A user's own limits hold.
    """
    if torch.__version__ < (2, 13):  # type: ignore[operator]
        return
    current = torch._C._accelerator_getAllocatorSettings()
    if "pinned_max_" not in current:
        ours = f"pinned_max_cached_size_mb:{_MOST_CACHED_PINNED_MIB}"
        torch._C._accelerator_setAllocatorSettings(f"{current},{ours}" if current else ours)


def use_deterministic_kernels() -> None:
    """Not `warn_only`, under which attention's backward pass would keep its atomic sums."""
    torch.use_deterministic_algorithms(True)
    # Filling new buffers would cost time, and on a CPU make untouched pages resident.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
