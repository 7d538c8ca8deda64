"""AdamW with float32 moments, by torch's fused kernel."""

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from grpo_frontier.spec import TrainSpec
from grpo_frontier.worker.optim.types import Divisor, Optimizer, ParameterChunk, TensorType

EPSILON = 1e-8


def on_device(divisor: Divisor, device: torch.device) -> Tensor:
    """Copying a number there would make the host wait for a GPU."""
    return divisor if isinstance(divisor, Tensor) else torch.full((), float(divisor), device=device)


class AdamW(Optimizer):
    elementwise = True

    def __init__(self, train: TrainSpec) -> None:
        # Rounded to float32, as DeepSpeedCPUAdam takes them: that moves 1 − 0.999 by 1e-5.
        first, second = torch.tensor([train.adam_beta1, train.adam_beta2], dtype=torch.float32)
        self._betas, self._weight_decay = (float(first), float(second)), train.weight_decay

    def state_for(self, shape: tuple[int, ...]) -> dict[str, TensorType]:
        return dict.fromkeys(("exp_avg", "exp_avg_sq"), TensorType(shape, torch.float32))

    def update(self, chunks: list[ParameterChunk], lr: float, divisor: Divisor) -> None:
        if all(chunk.weight.dtype == torch.float32 for chunk in chunks):
            self._fused(chunks, lr, divisor)
            return
        for chunk in chunks:
            for run, weights, gradient in self.in_float32(chunk, divisor):
                moments = {name: values[run] for name, values in chunk.state.items()}
                self._fused([ParameterChunk(weights, gradient, moments)], lr)

    def _fused(self, chunks: list[ParameterChunk], lr: float, divisor: Divisor = 1.0) -> None:
        """For chunks that are float32 throughout."""
        device = chunks[0].weight.device
        divides = isinstance(divisor, Tensor) or divisor != 1
        adamw(
            [chunk.weight for chunk in chunks],
            [chunk.gradient for chunk in chunks],
            [chunk.state["exp_avg"] for chunk in chunks],
            [chunk.state["exp_avg_sq"] for chunk in chunks],
            [],
            list(torch.full((len(chunks),), float(self.updates), device=device)),
            fused=True,
            grad_scale=on_device(divisor, device) if divides else None,
            amsgrad=False,
            beta1=self._betas[0],
            beta2=self._betas[1],
            lr=lr,
            weight_decay=self._weight_decay,
            eps=EPSILON,
            maximize=False,
        )

    def for_deepspeed(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.AdamW(
            parameters, betas=self._betas, eps=EPSILON, weight_decay=self._weight_decay, fused=True
        )
