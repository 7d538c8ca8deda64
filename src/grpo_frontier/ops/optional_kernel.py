"""Triton's kernels are used only where they build, and agree with torch."""

import warnings
from collections.abc import Callable

import torch


def passes(check: Callable[[], None], name: str) -> bool:
    """Whether the check raises nothing. If it does, a warning gives the cause."""
    try:
        check()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # any failure of an optional compiler has the same remedy
        warnings.warn(
            f"{name} is not used; torch gives the same results more slowly. "
            f"Cause: {type(error).__name__}: {error}",
            RuntimeWarning,
            stacklevel=3,
        )
        return False
    return True
