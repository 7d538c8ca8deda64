"""One process, with the optimizer's state in memory or on disk."""

import math
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from grpo_frontier.ops.objective import Objective
from grpo_frontier.spec import RunSpec
from grpo_frontier.worker.engines.types import WEIGHT, layout_of, trained_parameters
from grpo_frontier.worker.model.policy import Policy
from grpo_frontier.worker.optim.storage import DiskStorage, MemoryStorage
from grpo_frontier.worker.optim.types import Gradients, Layout, Optimizer, Storage
from grpo_frontier.worker.types import MicroBatch


class PlainEngine:
    lockstep = False

    def __init__(self, policy: Policy, optimizer: Optimizer, spec: RunSpec, scratch: Path) -> None:
        self._policy, self._max_norm, self.optimizer = policy, spec.train.max_grad_norm, optimizer
        self._trained = trained_parameters(policy)
        self.layout = layout_of(self._trained, optimizer)
        self._masters: dict[Tensor, Tensor] = {}
        for parameter in self._trained.values():
            parameter.data = parameter.data.contiguous()
            self._masters[parameter] = parameter
            if parameter.dtype != torch.float32:
                self._masters[parameter] = parameter.detach().float()
                parameter.register_post_accumulate_grad_hook(self._widen_gradient)

        on_disk, buffer_mib = spec.offload.moments_to_disk, spec.offload.disk_buffer_mib

        def place(state: Layout) -> Storage:
            if on_disk:
                return DiskStorage(state, policy.device, scratch, buffer_mib, optimizer.elementwise)
            return MemoryStorage(state, policy.device)

        optimizer.attach({name: self._masters[p] for name, p in self._trained.items()}, place)
        self.effective: dict[str, Any] = {"engine": "plain", "offload.moments_to_disk": on_disk}

        # Tied to the head, the embeddings' few rows of gradient can go straight into the head's.
        embeddings, head = policy.model.get_input_embeddings(), policy.model.get_output_embeddings()
        if isinstance(embeddings, nn.Embedding) and embeddings.weight is getattr(
            head, "weight", None
        ):
            embeddings.sparse = True

    def accumulate(
        self, batch: MicroBatch, objective: Objective
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        output = self._policy(batch, objective, self._sum_of)
        output[0].backward()
        return output

    @torch.no_grad()
    def step(self, lr: float) -> float:
        gradients = {}
        for name, parameter in self._trained.items():
            master = self._masters[parameter]
            # A gradient that was skipped is zero, and momentum still moves the weight.
            total = torch.zeros_like(master) if master.grad is None else master.grad.contiguous()
            gradients[name], master.grad = total, None
        norm = _norm([gradient.view(-1) for gradient in gradients.values()])
        if math.isfinite(norm):
            divisor = max(1.0, (norm + 1e-6) / self._max_norm) if self._max_norm else 1.0
            self.optimizer.step(Gradients(gradients, divisor), lr)
            for weight, master in self._masters.items():
                if master is not weight:
                    weight.copy_(master)
        return norm

    def whole_weights(self) -> AbstractContextManager[object]:
        return nullcontext()

    def get_state(self, parameter: str, name: str) -> Tensor:
        if name == WEIGHT:
            return self._masters[self._trained[parameter]].detach()
        return self.optimizer.storage.read(parameter, name)

    @torch.no_grad()
    def set_state(self, parameter: str, name: str, value: Tensor) -> None:
        if name == WEIGHT:
            weight = self._trained[parameter]
            weight.copy_(self._masters[weight].copy_(value))
        else:
            self.optimizer.storage.write(parameter, name, value)

    def set_updates(self, count: int) -> None:
        self.optimizer.updates = count

    def _sum_of(self, parameter: Any) -> Tensor | None:
        if (master := self._masters.get(parameter)) is None:
            return None
        if master.grad is None:
            master.grad = torch.zeros_like(master)
        return master.grad

    def _widen_gradient(self, parameter: Any) -> None:
        if parameter.grad is not None and (total := self._sum_of(parameter)) is not None:
            total += parameter.grad.float() if parameter.grad.is_sparse else parameter.grad
        parameter.grad = None


def _norm(gradients: list[Tensor]) -> float:
    # By pieces on a CPU, whose float32 norm of millions of values is off in the fourth digit.
    pieces = [p for g in gradients for p in ((g,) if g.is_cuda else g.split(2**18))]
    squares = torch.stack([piece.dot(piece) for piece in pieces])
    return math.sqrt(float(squares.double().sum()))
