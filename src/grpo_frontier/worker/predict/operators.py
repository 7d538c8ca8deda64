"""What happens inside an operator, where a dispatch mode cannot see it."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

PRODUCTS = {aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.baddbmm}  # those that cuBLAS takes
_ELEMENTWISE = {aten.add, aten.add_, aten.sub, aten.sub_, aten.mul, aten.mul_, aten.div, aten.div_}


def is_opened(func: Any, on_gpu: bool) -> bool:
    """Whether its CPU kernel only calls other operators, which can be traced in their turn."""
    name = func.name()
    return (
        func.namespace == "c10d"
        or name == "bitsandbytes::gemm_4bit"  # on a GPU too, it expands the weight for many rows
        or (name == "bitsandbytes::quantize_4bit" and not on_gpu)
    )


def on_meta(func: Any, args: Any, kwargs: Any) -> Any:
    if func is aten._grouped_mm.default:  # the meta kernel takes fewer types than the real ones
        return func(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs).to(args[0].dtype)
    if func is aten.equal.default:  # transformers ties two loaded weights only if they are equal
        return True
    if func.name() == "mkldnn::_reorder_linear_weight":
        return torch.empty_like(args[0])
    return func(*args, **kwargs)


def temporaries(
    func: Any, args: Any, on_gpu: bool, is_dense: Callable[[Tensor], Any]
) -> Iterator[int]:
    """The bytes that it holds only while it runs."""
    if func.overloadpacket in _ELEMENTWISE and not on_gpu:
        # A CPU's kernel converts whole operands to their common type. A GPU's does so as it reads.
        operands = [x for x in args[:2] if isinstance(x, Tensor) and x.ndim and is_dense(x)]
        if len(operands) == 2 and operands[0].dtype != operands[1].dtype:
            common = torch.promote_types(operands[0].dtype, operands[1].dtype)
            yield from (x.numel() * common.itemsize for x in operands if x.dtype != common)
