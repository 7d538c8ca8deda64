"""One process and torch's fused AdamW, with the moments in memory or on disk."""

import itertools
import math
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from grpo_frontier.ops.objective import Objective
from grpo_frontier.spec import RunSpec
from grpo_frontier.worker.engines.types import ADAM_EPSILON, StateKey, adam_betas
from grpo_frontier.worker.model.policy import Policy
from grpo_frontier.worker.optim.storage import DiskMoments, MemoryMoments
from grpo_frontier.worker.types import MicroBatch

_MOMENTS = ("exp_avg", "exp_avg_sq")


class PlainEngine:
    lockstep = False

    def __init__(self, policy: Policy, spec: RunSpec, scratch: Path) -> None:
        self._policy, self._train, self._updates = policy, spec.train, 0
        trained = [p for p in policy.parameters() if p.requires_grad]
        for parameter in trained:
            parameter.data = parameter.data.contiguous()
        self._masters = {p: p if p.dtype == torch.float32 else p.detach().float() for p in trained}
        for parameter, master in self._masters.items():
            if master is not parameter:
                parameter.register_post_accumulate_grad_hook(self._widen_gradient)
        *starts, size = itertools.accumulate((p.numel() for p in trained), initial=0)
        self._starts = dict(zip(trained, starts, strict=True))
        on_disk = spec.offload.moments_to_disk
        self._moments = (
            DiskMoments(size, policy.device, scratch, spec.offload.disk_buffer_mib)
            if on_disk
            else MemoryMoments(size, policy.device)
        )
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
        # A gradient that was skipped is zero, and Adam's momentum still moves the weight.
        gradients = [
            torch.zeros_like(m).view(-1) if m.grad is None else m.grad.reshape(-1)
            for m in self._masters.values()
        ]
        for master in self._masters.values():
            master.grad = None
        norm = _norm(gradients)
        if math.isfinite(norm):
            limit = self._train.max_grad_norm
            self._update(gradients, lr, max(1.0, (norm + 1e-6) / limit) if limit else 1.0)
        return norm

    def whole_weights(self) -> AbstractContextManager[object]:
        return nullcontext()

    def get_state(self, parameter: nn.Parameter, key: StateKey) -> Tensor:
        if key == "weight":
            return self._masters[parameter].detach()
        flat = self._moments.read(_MOMENTS.index(key), self._starts[parameter], parameter.numel())
        return flat.view(parameter.shape)

    @torch.no_grad()
    def set_state(self, parameter: nn.Parameter, key: StateKey, value: Tensor) -> None:
        if key == "weight":
            parameter.copy_(self._masters[parameter].copy_(value))
        else:
            self._moments.write(_MOMENTS.index(key), self._starts[parameter], value.view(-1))

    def set_updates(self, count: int) -> None:
        self._updates = count

    def _update(self, gradients: list[Tensor], lr: float, divisor: float) -> None:
        device, (beta1, beta2) = self._policy.device, adam_betas(self._train)
        weights = [master.view(-1) for master in self._masters.values()]
        for offset, moments in self._moments.windows():
            pieces = []
            for start, weight, gradient in zip(
                self._starts.values(), weights, gradients, strict=True
            ):
                low, high = max(start, offset), min(start + len(weight), offset + moments.shape[1])
                if low < high:
                    own = slice(low - start, high - start)
                    pieces.append(
                        (weight[own], gradient[own], *moments[:, low - offset : high - offset])
                    )
            params, grads, firsts, seconds = map(list, zip(*pieces, strict=True))
            adamw(
                params,
                grads,
                firsts,
                seconds,
                [],
                list(torch.full((len(pieces),), float(self._updates), device=device)),
                fused=True,
                grad_scale=torch.tensor(divisor, device=device) if divisor > 1 else None,
                amsgrad=False,
                beta1=beta1,
                beta2=beta2,
                lr=lr,
                weight_decay=self._train.weight_decay,
                eps=ADAM_EPSILON,
                maximize=False,
            )
        self._updates += 1
        for parameter, master in self._masters.items():
            if master is not parameter:
                parameter.copy_(master)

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
