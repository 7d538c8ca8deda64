"""AdamW whose moments are stored in 8 bits, with a float32 scale for each block of 64.

A code stands for its square: value = scale · (code / largest code)². That gives small values finer
steps than large ones. The second moment is stored as its root, which halves its range in decades.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from grpo_frontier.spec import TrainSpec
from grpo_frontier.worker.optim.adamw import AdamW
from grpo_frontier.worker.optim.rounding import Draws
from grpo_frontier.worker.optim.types import Divisor, Optimizer, ParameterChunk, TensorType

_BLOCK = 64


class AdamW8bit(AdamW):
    granule = _BLOCK

    def __init__(self, train: TrainSpec, seed: int) -> None:
        super().__init__(train)
        self._mean_draws, self._root_draws = (Draws(f"{seed}/moment {n}", 16) for n in (1, 2))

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
            for run, weights, gradient in self.in_float32(chunk, divisor, _BLOCK):
                stored_mean, stored_root = (_at(chunk, n, run) for n in ("exp_avg", "exp_avg_rms"))
                mean = _decode(*stored_mean)[: len(weights)]
                square = _decode(*stored_root)[: len(weights)].square_()
                self._fused(
                    [ParameterChunk(weights, gradient, {"exp_avg": mean, "exp_avg_sq": square})], lr
                )
                # At β₂ = 0.999 a step moves the second moment by less than half a code, so rounding
                # to the nearest would freeze it.
                where = self.updates, chunk.first + run.start
                _encode(mean, *stored_mean, self._mean_draws.like(mean, *where))
                _encode(square.sqrt_(), *stored_root, self._root_draws.like(square, *where))
                stored_root[0].clamp_(min=1)  # the mean is divided by it

    def for_deepspeed(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return Optimizer.for_deepspeed(self, parameters)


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
