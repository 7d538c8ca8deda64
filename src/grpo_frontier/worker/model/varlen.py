"""torch's flash attention over sequences of different lengths, which needs no mask."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from grpo_frontier.errors import is_out_of_memory


def kernel() -> Callable[..., Any]:
    from torch.nn.attention.varlen import varlen_attn

    return varlen_attn


def agrees(run: Callable[[], list[Tensor]], expected: list[Tensor]) -> bool:
    """Whether a kernel runs here, and gives a reference's results but for 16-bit rounding.

    Which kernels exist depends on the card, the type, the head's size and torch's version.
    torch 2.11's variable-length call lacks arguments that are needed here.
    """
    try:
        results = run()
    except (ImportError, RuntimeError, TypeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        return False
    return all(
        got.shape == right.shape and torch.allclose(got.float(), right.float(), 0.03, 0.03)
        for got, right in zip(results, expected, strict=True)
    )


def some_states(*shape: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Random values to try a kernel on, which leave the run's random stream alone."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(device, dtype)
