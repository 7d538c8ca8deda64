"""AdamW whose moments are stored in 8 bits, with a float32 scale for each block of 64.

A code stands for its square: value = scale · (code / largest code)². That gives small values finer
steps than large ones. The second moment is stored as its root, which halves its range in decades.

bitsandbytes' version rounds codes to the nearest, and on a CPU expands each whole tensor to
float32. torchao's needs `torch.compile`, and so a C++ compiler on a CPU.
"""

import functools
import math
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from grpo_frontier.ops import optional_kernel
from grpo_frontier.spec import TrainSpec
from grpo_frontier.worker.optim.adamw import EPSILON, AdamW, on_device
from grpo_frontier.worker.optim.rounding import PERIOD, Draws
from grpo_frontier.worker.optim.storage import MemoryStorage
from grpo_frontier.worker.optim.types import (
    Divisor,
    Gradients,
    Layout,
    Optimizer,
    ParameterChunk,
    Storage,
    TensorType,
)

_BLOCK = 64
Kernel = Callable[..., None]


class AdamW8bit(AdamW):
    granule = _BLOCK

    def __init__(self, train: TrainSpec, seed: int) -> None:
        super().__init__(train)
        self._draws = [Draws(f"{seed}/moment {n}", 16) for n in (1, 2)]
        self.choose_kernel: Callable[[torch.device], Kernel | None] = lambda device: (
            checked_kernel(device) if device.type == "cuda" else None
        )

    def attach(self, weights: Mapping[str, Tensor], place: Callable[[Layout], Storage]) -> None:
        self._kernel = self.choose_kernel(next(iter(weights.values())).device)
        self.effective = {"optimizer.kernel": "triton" if self._kernel else "torch"}
        super().attach(weights, place)

    def state_for(self, shape: tuple[int, ...]) -> dict[str, TensorType]:
        blocks = -(-math.prod(shape) // _BLOCK)
        return {
            "exp_avg_codes": TensorType((blocks, _BLOCK), torch.int8),
            "exp_avg_scales": TensorType((blocks,), torch.float32),
            "exp_avg_rms_codes": TensorType((blocks, _BLOCK), torch.uint8),
            "exp_avg_rms_scales": TensorType((blocks,), torch.float32),
        }

    def update(self, chunks: list[ParameterChunk], lr: float, divisor: Divisor) -> None:
        for chunk in chunks:
            if self._kernel and chunk.weight.dtype == torch.float32:
                self._step(chunk, slice(0, len(chunk.weight)), *chunk[:2], lr, divisor)
                continue
            for run, weights, gradient in self.in_float32(chunk, divisor, _BLOCK):
                self._step(chunk, run, weights, gradient, lr)

    def _step(
        self,
        chunk: ParameterChunk,
        run: slice,
        weights: Tensor,
        gradient: Tensor,
        lr: float,
        divisor: Divisor = 1.0,
    ) -> None:
        stored_mean, stored_root = (_at(chunk, name, run) for name in ("exp_avg", "exp_avg_rms"))
        first, (beta1, beta2), step = chunk.first + run.start, self._betas, self.updates + 1
        if self._kernel:
            tensors = weights, gradient, on_device(divisor, weights.device)
            draws = (each.table(self.updates, weights.device) for each in self._draws)
            rates = lr * self._weight_decay, lr / (1 - beta1**step), math.sqrt(1 - beta2**step)
            numbers = len(weights), first % PERIOD, 1 - beta1, 1 - beta2, *map(float, rates)
            self._kernel(*tensors, *stored_mean, *stored_root, *draws, *numbers)
            return
        mean = _decode(*stored_mean)[: len(weights)]
        square = _decode(*stored_root)[: len(weights)].square_()
        moments = {"exp_avg": mean, "exp_avg_sq": square}
        self._fused([ParameterChunk(weights, gradient, moments)], lr, divisor)
        # At β₂ = 0.999 a step moves the second moment by less than half a code, so rounding to the
        # nearest would freeze it.
        _encode(mean, *stored_mean, self._draws[0].like(mean, self.updates, first))
        _encode(square.sqrt_(), *stored_root, self._draws[1].like(square, self.updates, first))
        stored_root[0].clamp_(min=1)  # the mean is divided by it

    def for_deepspeed(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return Optimizer.for_deepspeed(self, parameters)


def launch(weights: Tensor, *more: Tensor | float) -> None:
    from grpo_frontier.worker.optim.adamw_8bit_kernel import BLOCKS, step_kernel

    programs = -(-len(weights) // (BLOCKS * _BLOCK))
    step_kernel[(programs,)](weights, *more, EPSILON, PERIOD, _BLOCK, BLOCKS)


@functools.cache
def checked_kernel(device: torch.device) -> Kernel | None:
    """The Triton kernel, if it builds and makes torch's update on this device."""

    def change(kernel: Kernel | None) -> Tensor:
        rule, weights = AdamW8bit(TrainSpec(), 0), torch.zeros(3000, device=device)
        rule.choose_kernel = lambda _: kernel
        rule.attach({"": weights}, functools.partial(MemoryStorage, device=device))
        for step in (1, 2, 3):
            rule.step(Gradients({"": (step * torch.arange(3000.0, device=device)).sin()}, 2.0), 1)
        return weights

    def check() -> None:
        expected = change(None)
        if not (gap := float((change(launch) - expected).norm() / expected.norm())) < 1e-3:
            raise ArithmeticError(f"it differs from torch by {gap:.1e}")

    return launch if optional_kernel.passes(check, "8-bit Adam's Triton kernel") else None


def _at(chunk: ParameterChunk, moment: str, run: slice) -> tuple[Tensor, Tensor]:
    """The codes [blocks, 64] and scales [blocks, 1] of a run of elements."""
    blocks = slice(run.start // _BLOCK, -(-run.stop // _BLOCK))
    codes, scales = chunk.state[f"{moment}_codes"], chunk.state[f"{moment}_scales"]
    return codes.view(-1, _BLOCK)[blocks], scales[blocks, None]


def _decode(codes: Tensor, scales: Tensor) -> Tensor:
    values = codes.float()
    values *= values.abs() if codes.is_signed() else values
    return values.mul_(scales / torch.iinfo(codes.dtype).max ** 2).view(-1)


def _encode(values: Tensor, codes: Tensor, scales: Tensor, draws: Tensor) -> None:
    if missing := codes.numel() - len(values):  # in a tensor's last block
        values, draws = F.pad(values, (0, missing)), F.pad(draws, (0, missing))
    values, top = values.view_as(codes), torch.iinfo(codes.dtype).max
    sizes = values.abs()
    scales.copy_(sizes.amax(1, keepdim=True))
    exact = sizes.div_(scales.clamp(min=torch.finfo(torch.float32).tiny)).sqrt_()
    rounded = torch.add(draws.view_as(codes), exact, alpha=top, out=exact).floor_()
    codes.copy_(rounded.copysign_(values) if codes.is_signed() else rounded)
