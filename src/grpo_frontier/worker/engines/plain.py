"""One process, with the optimizer's state beside the weights, on the host or on disk."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from grpo_frontier.ops.objective import Objective
from grpo_frontier.spec import RunSpec
from grpo_frontier.worker.engines.loss_scale import LossScale
from grpo_frontier.worker.engines.sample import WeightSample
from grpo_frontier.worker.engines.types import (
    WEIGHT,
    bytes_on,
    gradient_bytes,
    layout_of,
    trained_parameters,
)
from grpo_frontier.worker.model import quantized
from grpo_frontier.worker.model.policy import Policy
from grpo_frontier.worker.optim.types import Gradients, Layout, Optimizer, Storage, runs_of
from grpo_frontier.worker.types import MicroBatch


class PlainEngine:
    """Each parameter has a master: a float32 copy, or else the parameter itself.

    The optimizer updates the master, and its `grad` is the gradient's sum.
    """

    lockstep = has_changed = keeps_gradients = False
    late_state_bytes = late_host_bytes = 0

    def __init__(
        self,
        policy: Policy,
        optimizer: Optimizer,
        spec: RunSpec,
        place: Callable[[Layout], Storage],
        sample: WeightSample,
    ) -> None:
        self._policy, self._max_norm = policy, spec.train.max_grad_norm
        self.optimizer, self.sample = optimizer, sample
        self._scale = LossScale.for_dtype(spec.model.dtype)
        self._trained = trained_parameters(policy)
        self.layout = layout_of(self._trained, optimizer, spec.model.master_weights)
        self._masters: dict[Tensor, Tensor] = {}
        for parameter in self._trained.values():
            parameter.data = parameter.data.contiguous()
            self._masters[parameter] = parameter
            if parameter.dtype != torch.float32 and spec.model.master_weights:
                self._masters[parameter] = parameter.detach().float()
                parameter.register_post_accumulate_grad_hook(self._widen_gradient)
        masters = {name: self._masters[parameter] for name, parameter in self._trained.items()}
        optimizer.attach(masters, place)
        self.gradient_bytes = gradient_bytes(self.layout)
        self._held_gradients = 0  # the most bytes of them that existed at once
        self.effective: dict[str, Any] = {
            "engine": "plain",
            "offload.moments_to_disk": spec.offload.moments_to_disk,
            **optimizer.effective,
        }

        # Tied to the head, the embeddings' few rows of gradient can go straight into the head's.
        embeddings, head = policy.model.get_input_embeddings(), policy.model.get_output_embeddings()
        if isinstance(embeddings, nn.Embedding) and embeddings.weight is getattr(
            head, "weight", None
        ):
            _with_sparse_gradient(embeddings)

    def attempts(self, lr: float, micro_batches: int) -> Iterator[None]:
        yield
        while self._scale.is_dynamic and not math.isfinite(self._norm()) and self._scale.lower():
            for master in self._masters.values():
                master.grad = None
            yield

    def accumulate(
        self, batch: MicroBatch, objective: Objective
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        # The loss scale goes into the objective, since the fused head's backward runs in forward.
        loss, logp, entropy = self._policy(batch, objective.scaled(self._scale.value), self._sum_of)
        loss.backward()
        return loss.detach() / self._scale.value, logp, entropy

    @torch.no_grad()
    def step(self, lr: float) -> float:
        scale = self._scale.value
        norm = self._norm() / scale
        gradients = {name: self._take_gradient(name) for name in self._trained}
        self._held_gradients = sum(gradient.nbytes for gradient in gradients.values())
        if math.isfinite(norm):
            self.has_changed = True
            for name, gradient in gradients.items():
                self.sample.add_gradient(name, gradient, 1 / scale)
            divisor = scale * clipping_divisor(norm, self._max_norm)
            self.optimizer.step(Gradients(gradients, divisor), lr)
            for name in self._trained:
                self._follow_master(name)
            self._scale.count_update()
        return norm

    def get_state(self, parameter: str, name: str) -> Tensor:
        if name == WEIGHT:
            return self._masters[self._trained[parameter]].detach()
        return self.optimizer.storage.read(parameter, name)

    @torch.no_grad()
    def set_state(self, parameter: str, name: str, value: Tensor) -> None:
        if name == WEIGHT:
            self._masters[self._trained[parameter]].copy_(value)
            self._follow_master(parameter)
        else:
            self.optimizer.storage.write(parameter, name, value)

    def set_updates(self, count: int) -> None:
        self.optimizer.updates = count

    def get_scalars(self) -> dict[str, float]:
        scalars = {"loss_scale": self._scale.value, "quiet_updates": self._scale.quiet_updates}
        return scalars if self._scale.is_dynamic else {}

    def set_scalars(self, scalars: Mapping[str, float]) -> None:
        # With model.dtype=auto, the checkpoint may come from a device that took another type.
        if self._scale.is_dynamic and "loss_scale" in scalars:
            self._scale.value = scalars["loss_scale"]
            self._scale.quiet_updates = int(scalars["quiet_updates"])

    def take_metrics(self) -> dict[str, float]:
        model = self._policy.model
        held = [
            *self._policy.placement.held(quantized.held_tensors(model)),
            *self._masters.values(),
            *self.optimizer.storage.resident,
        ]
        total = bytes_on(self._policy.device, held) + self._held_gradients
        count = quantized.parameter_count(model)
        metrics = self._scale.take_metrics() | self.optimizer.rounding.take_metrics()
        return metrics | {"memory/state_bytes_per_parameter": total / count}

    def _norm(self) -> float:
        """Of the sums as they are, with the loss scale in them."""
        sums = (master.grad for master in self._masters.values() if master.grad is not None)
        parts = [square for total in sums for square in squares_of(total)]
        return math.sqrt(float(torch.stack(parts).double().sum())) if parts else 0.0

    def _take_gradient(self, name: str) -> Tensor:
        """A gradient that was skipped is zero, and momentum still moves the weight."""
        master = self._masters[self._trained[name]]
        total, master.grad = master.grad, None
        return torch.zeros_like(master) if total is None else total.contiguous()

    def _follow_master(self, name: str) -> None:
        weight = self._trained[name]
        if self._masters[weight] is not weight:
            weight.copy_(self._masters[weight])

    def _sum_of(self, parameter: Any) -> Tensor | None:
        """In float32 even without master weights, since the head adds to it chunk by chunk."""
        if (master := self._masters.get(parameter)) is None:
            return None
        if master.grad is None:
            master.grad_dtype = torch.float32
            master.grad = torch.zeros_like(master, dtype=torch.float32)
        return master.grad

    def _widen_gradient(self, parameter: Any) -> None:
        if parameter.grad is not None and (total := self._sum_of(parameter)) is not None:
            total += parameter.grad.float() if parameter.grad.is_sparse else parameter.grad
        parameter.grad = None


def _with_sparse_gradient(embeddings: nn.Embedding) -> None:
    """torch would drop the padding token's rows from it, and wait for the device to count them."""
    embeddings.sparse = True
    if (padding := embeddings.padding_idx) is None:
        return

    def zero_at_padding(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if output.requires_grad:
            output.register_hook(lambda gradient: gradient * (inputs[0].ne(padding))[..., None])

    embeddings.padding_idx = None
    embeddings.register_forward_hook(zero_at_padding)


def clipping_divisor(norm: float, max_norm: float) -> float:
    return max(1.0, (norm + 1e-6) / max_norm) if max_norm else 1.0


def squares_of(gradient: Tensor) -> list[Tensor]:
    """Parts of its squared norm. A CPU's float32 sum of millions is off in the fourth digit."""
    if gradient.is_cuda:
        return [torch.linalg.vector_norm(gradient, dtype=torch.float32).square()]
    flat = gradient.reshape(-1)
    return [(part := flat[run].float()).dot(part) for run in runs_of(flat)]
