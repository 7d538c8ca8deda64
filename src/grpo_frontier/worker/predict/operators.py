"""What happens inside an operator, where a dispatch mode cannot see it."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

PRODUCTS = {aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.baddbmm}  # those that cuBLAS takes
_ELEMENTWISE = {aten.add, aten.add_, aten.sub, aten.sub_, aten.mul, aten.mul_, aten.div, aten.div_}
_MOST_MULTIPROCESSORS = 192  # of any GPU


def is_opened(func: Any, on_gpu: bool) -> bool:
    """Whether its CPU kernel only calls other operators, which can be traced in their turn."""
    name = func.name()
    return (
        func.namespace == "c10d"
        or name == "bitsandbytes::gemm_4bit"  # on a GPU too, it expands the weight for many rows
        or (name == "bitsandbytes::quantize_4bit" and not on_gpu)
    )


def is_fused_on_a_gpu(func: Any, args: Any) -> bool:
    """bitsandbytes multiplies a few rows without expanding the weight. How few varies by card."""
    return func.name() == "bitsandbytes::gemm_4bit" and args[0].numel() <= 32 * args[0].shape[-1]


def on_meta(func: Any, args: Any, kwargs: Any) -> Any:
    if func is aten._grouped_mm.default:  # the meta kernel takes fewer types than the real ones
        return func(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs).to(args[0].dtype)
    if func is aten.equal.default:  # transformers ties two loaded weights only if they are equal
        return True
    if func.name() == "mkldnn::_reorder_linear_weight":
        return torch.empty_like(args[0])
    return func(*args, **kwargs)


def temporaries(
    func: Any, args: Any, on_gpu: bool, is_dense: Callable[[Tensor], Any], deterministic: bool
) -> Iterator[int]:
    """The bytes that it holds only while it runs."""
    if func.overloadpacket in _ELEMENTWISE and not on_gpu:
        # A CPU's kernel converts whole operands to their common type. A GPU's does so as it reads.
        operands = [x for x in args[:2] if isinstance(x, Tensor) and x.ndim and is_dense(x)]
        if len(operands) == 2 and operands[0].dtype != operands[1].dtype:
            common = torch.promote_types(operands[0].dtype, operands[1].dtype)
            yield from (x.numel() * common.itemsize for x in operands if x.dtype != common)
    elif func.name() == "torch_attn::_varlen_attn_backward":
        query, key, sequences = args[1], args[2], len(args[6]) - 1
        yield from _flash_backward(
            query, key, sequences, len(query) + 128 * sequences, deterministic
        )
    elif on_gpu and func is aten._scaled_dot_product_flash_attention_for_cpu_backward.default:
        query, key = (states.transpose(1, 2) for states in args[1:3])
        rows = query.shape[1] + -query.shape[1] % 128
        yield from _flash_backward(query, key, len(query), len(query) * rows, deterministic)


def _flash_backward(
    query: Tensor, key: Tensor, sequences: int, rows: int, deterministic: bool
) -> Iterator[int]:
    """As in torch's `flash_api.cpp`, for states [..., heads, size] and padded `rows` of queries.

    The memory-efficient kernel sums the queries' gradient in about as much.
    """
    (heads, size), kv_heads = query.shape[-2:], key.shape[-2]
    # For repeatable sums, each block of threads adds into its own copy.
    copies = -(-_MOST_MULTIPROCESSORS // (sequences * heads)) if deterministic else 1
    yield 4 * rows * heads
    yield 4 * rows * heads * (size + -size % (32 if size <= 128 else 64)) * copies
    if heads != kv_heads:  # the gradients of keys and of values, for each head of queries
        yield from [key.nbytes * heads // kv_heads] * 2
