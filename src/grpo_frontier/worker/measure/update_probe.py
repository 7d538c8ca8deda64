"""How far the weights' change is from that of float32 AdamW, given the same gradients.

The reference trains a copy of a fixed sample of the weights, on the host. It sees the gradients
that the run saw, so the comparison holds however far the run has gone its own way.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from grpo_frontier.spec import RunSpec, TrainSpec
from grpo_frontier.worker.engines.plain import clipping_divisor
from grpo_frontier.worker.engines.sample import WeightSample
from grpo_frontier.worker.optim.adamw import AdamW
from grpo_frontier.worker.optim.storage import MemoryStorage
from grpo_frontier.worker.optim.types import Gradients
from grpo_frontier.worker.runtime.world import World

_SAMPLE = 2**17
_NAME = "sample"


class UpdateProbe:
    def __init__(self, spec: RunSpec, trained: Mapping[str, Tensor], world: World) -> None:
        """Make it before the weights change, and before an engine shards them."""
        self._train, self._world = spec.train, world
        if not spec.optimizer.is_adam:  # then the run's rate is on another scale
            usual = {key: getattr(TrainSpec, key) for key in ("lr", "adam_beta1", "adam_beta2")}
            self._train = replace(spec.train, **usual)
        self.sample = WeightSample(trained, _SAMPLE if spec.probe.every else 0, world.device)
        self._start = self.sample.of(trained.__getitem__)
        self._reference, self._adamw = self._start.clone(), AdamW(self._train)
        cpu = torch.device("cpu")
        self._adamw.attach({_NAME: self._reference}, lambda state: MemoryStorage(state, cpu))
        self._is_on = bool(spec.probe.every)

    def follow(self, lr_share: float, norm: float) -> None:
        """Take the optimizer step that the run has just taken, whose gradient had that norm."""
        if self._is_on:
            gradient = torch.stack(self._world.gather([self.sample.take_gradient()])).sum(0)
            divisor = clipping_divisor(norm, self._train.max_grad_norm)
            self._adamw.step(Gradients({_NAME: gradient}, divisor), self._train.lr * lr_share)

    def compare(self, weight_of: Callable[[str], Tensor]) -> dict[str, float]:
        """Nothing is measured until the reference has moved."""
        if not self._is_on:
            return {}
        roots, start = self.sample.counts.double().sqrt(), self._start.double()
        made, meant = ((x - start) * roots for x in (self.sample.of(weight_of), self._reference))
        if not (size := float(meant.norm())):
            return {}
        along = float(made.dot(meant)) / size
        metrics = {"update/error": float((made - meant).norm()) / size, "update/kept": along / size}
        return metrics | ({"update/cosine": along / float(made.norm())} if made.any() else {})

    def state(self) -> dict[str, Tensor]:
        """For a checkpoint."""
        if not self._is_on:
            return {}
        moments = {
            name: self._adamw.storage.read(_NAME, name) for name in self._adamw.layout[_NAME]
        }
        updates = torch.tensor(self._adamw.updates)
        return moments | {"start": self._start, "reference": self._reference, "updates": updates}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Without its state the reference cannot catch up, and so the probe stays off."""
        self._is_on = self._is_on and "start" in state and state["start"].shape == self._start.shape
        if self._is_on:
            self._adamw.updates = int(state["updates"])
            for name, own in self.state().items():
                own.copy_(state[name])
