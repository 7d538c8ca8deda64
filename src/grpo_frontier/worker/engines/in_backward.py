"""The optimizer inside the backward pass: each gradient is applied and freed once it is complete.

The whole gradient never exists, which has four consequences.

- Each of an update's k micro-batches is a step of the rule, on k times its gradient and at 1/k of
  the rate. Later micro-batches see the weights that earlier ones left.
- The norm is not known in time to clip by it. A gradient is clipped by the larger of the last
  update's norm and the norm of what this update has seen so far.
- A weight that is used twice, as tied embeddings are, is updated once, when both parts are summed.
- From the first gradient that is not finite, the rest of the update counts as zero. What came
  before it stays applied.
"""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from grpo_frontier.ops.objective import Objective
from grpo_frontier.worker.engines.plain import PlainEngine, squares_of
from grpo_frontier.worker.optim.types import Gradients
from grpo_frontier.worker.types import MicroBatch


class InBackwardEngine(PlainEngine):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.gradient_bytes = 0
        self._size = sum(parameter.numel() for parameter in self._trained.values())
        self._last_norm = 0.0  # of the last update that had a gradient
        # The head's gradient may be summed in the forward pass, so it coexists with each other one.
        head: Any = getattr(self._policy.model.get_output_embeddings(), "weight", None)
        self._head = self._masters.get(head)
        self._waiting: dict[str, None] = {}  # parameters that this micro-batch has not updated
        for name, parameter in self._trained.items():
            parameter.register_post_accumulate_grad_hook(partial(self._apply, name))

    def attempts(self, lr: float, micro_batches: int) -> Iterator[None]:
        self._parts = max(1, micro_batches)
        self._lr, self._seen_weights = lr / self._parts, 0
        # Squared norms, kept on the device: of all that was seen, and of all that was applied.
        self._seen = self._applied = torch.zeros((), device=self._policy.device).double()
        yield
        if not micro_batches:
            self._waiting = dict.fromkeys(self._trained)
            self._finish_pass()

    def accumulate(
        self, batch: MicroBatch, objective: Objective
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        self._waiting = dict.fromkeys(self._trained)
        output = super().accumulate(batch, objective)
        self._finish_pass()
        return output

    def step(self, lr: float) -> float:
        """The weights have changed already."""
        seen, applied = (math.sqrt(square) for square in (self._seen, self._applied))
        if math.isfinite(seen):
            self._last_norm = seen or self._last_norm
            self._scale.count_update()
            return seen
        return applied if self._scale.lower() else seen

    def get_scalars(self) -> dict[str, float]:
        return super().get_scalars() | {"last_norm": self._last_norm}

    def set_scalars(self, scalars: Mapping[str, float]) -> None:
        super().set_scalars(scalars)
        self._last_norm = scalars.get("last_norm", 0.0)

    def _finish_pass(self) -> None:
        """Autograd does not announce an untied head's sum, nor a weight that went unused."""
        for name in list(self._waiting):
            self._apply(name)
        self.optimizer.updates += 1

    @torch.no_grad()
    def _apply(self, name: str, _: Tensor | None = None) -> None:
        self.has_changed = True
        del self._waiting[name]
        gradient, scale = self._take_gradient(name), self._scale.value
        held = [gradient, None if self._head is None else self._head.grad]
        nbytes = sum(total.nbytes for total in held if total is not None)
        self._held_gradients = max(self._held_gradients, nbytes)

        self._seen = self._seen + torch.stack(squares_of(gradient)).double().sum() / scale**2
        self._seen_weights += gradient.numel()
        finite = self._seen.isfinite()
        self._applied = self._seen.where(finite, self._applied)
        gradient.nan_to_num_(0.0, 0.0, 0.0)
        self.sample.add_gradient(name, gradient, finite / scale)

        divisor = (self._clipping() * (scale / self._parts)).where(finite, math.inf).float()
        self.optimizer.apply(Gradients({name: gradient}, divisor), self._lr, only=name)
        self._follow_master(name)

    def _clipping(self) -> Tensor:
        if not self._max_norm:
            return torch.ones_like(self._seen)
        if self._last_norm:
            norm = self._seen.sqrt().clamp(min=self._last_norm)
        else:  # the first update takes the rest of its gradient to be like what it has seen
            norm = (self._seen * (self._parts * self._size / max(1, self._seen_weights))).sqrt()
        return ((norm + 1e-6) / self._max_norm).clamp(min=1)
