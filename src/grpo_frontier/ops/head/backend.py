"""What the fused head uses on a given device: which passes, and how many tokens to a chunk."""

import functools
from dataclasses import replace
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from grpo_frontier.ops import optional_kernel
from grpo_frontier.ops.entropy import Estimator
from grpo_frontier.ops.head import rows
from grpo_frontier.ops.head.chunk import Recipe
from grpo_frontier.ops.head.fused import one_pass_loss
from grpo_frontier.ops.logit_transform import LogitTransform, wide

FUSED = ("fused", "sparse")  # the heads that take these passes


def logit_bytes(weight: Tensor, head: str, passes: ModuleType | None) -> int:
    """Of one logit in that head's chunk. Without Triton, the fused passes hold float32."""
    is_widened = head in FUSED and passes is rows
    return (wide(weight.dtype) if is_widened else weight.dtype).itemsize


def chunk_tokens_for(weight: Tensor, logit_size: int | None = None) -> int:
    """The default for other trainers. A run passes its own size, from `spec.sizing`.

    `ops` may import only torch, so a test holds the two rules equal.
    """
    if weight.is_cuda:
        mib, most, multiple, size = 320, 4096, 128, logit_size or weight.element_size()
    else:
        mib, most, multiple, size = 180, 320, 16, wide(weight.dtype).itemsize
    fitting = mib * 2**20 // (len(weight) * size)
    return max(multiple, min(most, fitting // multiple * multiple))


def passes_for(weight: Tensor) -> ModuleType:
    if not weight.is_cuda or weight.dtype == torch.float64:
        return rows
    return checked_triton(weight.device, weight.dtype)


def check_capability(dtype: torch.dtype, capability: tuple[int, int]) -> None:
    """Older GPUs cannot sum bfloat16 products in float32, as the gradients need."""
    if dtype == torch.bfloat16 and capability < (8, 0):
        raise ValueError(
            "The fused and sparse heads need a GPU of compute capability 8.0 or more for "
            f"bfloat16, and this one has {capability[0]}.{capability[1]}. Use float16 or float32."
        )


@functools.cache
def checked_triton(device: torch.device, dtype: torch.dtype) -> ModuleType:
    """The Triton passes if they build and agree with torch's on this device; else torch's."""
    if device.type == "cuda":  # not `is_bf16_supported`, which counts emulation
        check_capability(dtype, torch.cuda.get_device_capability(device))
    name = "grpo_frontier.ops.head.triton_rows"  # it imports Triton, which may be missing

    def check() -> None:
        with torch.inference_mode(False), torch.enable_grad():
            _compare(import_module(name), device, dtype)

    works = optional_kernel.passes(check, f"On {device}, the head's Triton kernel")
    return import_module(name) if works else rows


def _compare(candidate: ModuleType, device: torch.device, dtype: torch.dtype) -> None:
    generator = torch.Generator().manual_seed(0)
    vocab = 9001  # more than one block of the kernel, and not a whole number of them
    # Small dyadic numbers: their products are exact in every type, so only the passes can differ.
    inputs = [
        (torch.randint(-4, 5, (count, 8), generator=generator) / 4).to(device, dtype)
        for count in (6, vocab)
    ]
    targets = torch.randint(vocab, (6,), generator=generator).to(device)

    def outcome(recipe: Recipe, bonus: float) -> list[Tensor]:
        hidden, weight = (tensor.clone().requires_grad_() for tensor in inputs)
        loss, stats = one_pass_loss(
            recipe, hidden, weight, None, targets, lambda p, h, _: p + bonus * h if bonus else p
        )
        assert stats.entropy is not None
        return [stats.logp, stats.entropy, *torch.autograd.grad(loss, (hidden, weight))]

    rounding = max(1e-4, 2 * torch.finfo(dtype).eps)
    for transform, bonus in ((LogitTransform(), 0.0), (LogitTransform(2.0, 5.0, 0.7), 0.5)):
        recipe = Recipe(transform, Estimator("exact", 0, vocab), chunk_tokens=4)
        pairs = zip(
            outcome(replace(recipe, passes=candidate), bonus), outcome(recipe, bonus), strict=True
        )
        for (got, expected), limit in zip(pairs, (1e-5, 1e-5, rounding, rounding), strict=True):
            error = float((got - expected).float().norm() / expected.float().norm())
            if not error <= limit:
                raise ArithmeticError(f"it differs from torch by {error:.1e}")
