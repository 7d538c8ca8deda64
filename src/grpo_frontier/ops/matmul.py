"""Matrix products outside autograd, by the fastest of torch's kernels for a CPU's float32.

torch multiplies float32 with MKL, which leaves AVX-512 unused on AMD's processors. oneDNN, which
torch also ships, is twice as fast there. Its operators are private, so their absence is allowed.
"""

import os
from functools import cache

import torch
from torch import Tensor

_SMALLEST = 2**16  # elements; below it, building a kernel for a shape costs more than it saves
# For these row counts MKL computes W·xᵀ up to 1.7 times as fast as x·Wᵀ; outside them, no faster.
_NARROW_ROWS = range(4, 57)

_chosen = False


def use_onednn() -> None:
    """Allow it, and limit its caches. Call this before the process first uses oneDNN in any way.

    oneDNN keeps a kernel for each shape, and nearly every micro-batch has new shapes. At its
    default of 1,024 kernels the process grows by some 30 MiB a step. One pass needs about a dozen.
    torch's own 16-bit products fill the same caches.
    """
    global _chosen
    for capacity in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(capacity, "32")
    _chosen = True


def times_transposed(rows: Tensor, weight: Tensor) -> Tensor:
    """rows · weightᵀ, for a plain or `packed` weight. The result may be a transposed view."""
    if weight.is_mkldnn or prefers_onednn(weight):
        return by_onednn(rows, weight)
    is_narrow = len(rows) in _NARROW_ROWS and weight.is_cpu and weight.dtype == torch.float32
    if is_narrow and torch.backends.mkl.is_available():
        return torch.mm(weight, rows.T).T
    return torch.mm(rows, weight.T)


def product(a: Tensor, b: Tensor) -> Tensor:
    return by_onednn(a, b.T) if prefers_onednn(a, b) else torch.mm(a, b)


def product_into(out: Tensor, a: Tensor, b: Tensor) -> None:
    if prefers_onednn(b):
        out.copy_(by_onednn(a, b.T))
    else:
        torch.mm(a, b, out=out)


def add_product_(total: Tensor, a: Tensor, b: Tensor, alpha: float = 1.0) -> None:
    # With few terms to a sum, oneDNN's temporary result costs more than its speed gains.
    if len(b) >= 64 and prefers_onednn(a, b):
        total.add_(by_onednn(a, b.T), alpha=alpha)
    else:
        total.addmm_(a, b, alpha=alpha)


def can_pack(weight: Tensor) -> bool:
    is_native = weight.dtype == torch.bfloat16 and torch.cpu.get_capabilities().get("avx512_bf16")
    is_large = weight.is_cpu and weight.numel() >= _SMALLEST
    return bool(is_large and (is_native or weight.dtype == torch.float32) and _has_onednn())


def packed(weight: Tensor, rows: int) -> Tensor:
    """A copy in the order in which oneDNN reads it for about that many rows."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, rows)


def prefers_onednn(*factors: Tensor) -> bool:
    return _chosen and any(map(_suits_onednn, factors)) and _mkl_is_slow()


def mkl_is_slow(like: Tensor) -> bool:
    return like.is_cpu and _mkl_is_slow()


def _suits_onednn(factor: Tensor) -> bool:
    return factor.is_cpu and factor.dtype == torch.float32 and factor.numel() >= _SMALLEST


@cache
def _has_onednn() -> bool:
    operators = ("_linear_pointwise", "_reorder_linear_weight")
    on_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return on_x86 and all(hasattr(torch.ops.mkldnn, name) for name in operators)


@cache
def _mkl_is_slow() -> bool:
    on_amd = torch.cpu.get_capabilities().get("sse4a", False)  # only AMD's processors have it
    return bool(on_amd) and torch.backends.cpu.get_cpu_capability() == "AVX512" and _has_onednn()


def by_onednn(rows: Tensor, weight: Tensor) -> Tensor:
    if not rows.numel():
        return rows.new_zeros(len(rows), weight.shape[0])
    if not (weight.is_mkldnn or weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")
