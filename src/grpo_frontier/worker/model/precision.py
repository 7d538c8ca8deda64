"""The precision of float32 products while a model is checked."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def highest_precision() -> Iterator[None]:
    """Float32 products are not rounded to TF32 or bfloat16, whatever the process has allowed.

    That rounding is larger than what the checks at load allow between two routes through a model.
    """
    backends = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
    own = [backend.fp32_precision for backend in backends]
    try:
        overall = torch.get_float32_matmul_precision()
    except RuntimeError:  # only a backend's own switch was set, and torch will not sum those up
        overall = "highest"
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for backend, precision in zip(backends, own, strict=True):
            backend.fp32_precision = precision
