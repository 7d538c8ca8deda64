"""Weights that ZeRO-3 has sharded among the processes, or moved to the host."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from grpo_frontier.worker.model.placement import OnDemand
from grpo_frontier.worker.model.policy import Policy
from grpo_frontier.worker.model.split import layers_of
from grpo_frontier.worker.model.streaming import StreamedModel

_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_Hooks = list[tuple[nn.Module, str, Any]]


class Sharded(OnDemand):
    """Where the whole model does not fit, its layers go to the store and are streamed from there.

    Gathering each when it is needed would not do, as processes take different numbers of steps.
    """

    def __init__(self, policy: Policy, deepspeed: Any, pin_memory: bool) -> None:
        """Make it before DeepSpeed has the weights."""
        self._store, self._stored = policy.origin.store, dict[Tensor, Tensor]()
        super().__init__(StreamedModel(policy.model, self._store, policy.device, pin_memory))
        self._policy, self._gathered = policy, deepspeed.zero.GatheredParameters
        self._own_hooks = _hooks_of(policy)
        # Processes cut their rows into different numbers of chunks, or of a recurrent layer's
        # batches. So a layer is gathered once as a whole, and not part by part for each of those.
        runs_in_parts = policy.can_split or (policy.packed and policy.is_hybrid)
        for layer in layers_of(policy.model) if runs_in_parts else ():
            deepspeed.utils.set_z3_leaf_module(layer, True)
            layer.register_forward_pre_hook(_with_gradient)

    @contextmanager
    def model(self) -> Iterator[None]:
        with super().model() if self.streams else self.weights():
            yield

    @contextmanager
    def weights(self) -> Iterator[None]:
        # ZeRO-3's hooks communicate at every layer, and sampling takes a different number of steps
        # in each process. So the weights are gathered once, and the hooks are set aside.
        absent = self._streamed.absent(self._resident) if self.streams else set()
        with ExitStack() as undo:
            for weight in (weight for weight in self._policy.parameters() if weight in absent):
                self._bring_up_to_date(weight)
                undo.callback(setattr, weight, "data", weight.data)
                weight.data = self._stored[weight]
            undo.enter_context(
                self._gathered([w for w in self._policy.parameters() if w not in absent])
            )
            undo.callback(_restore, _hooks_of(self._policy))
            _restore(self._own_hooks)
            yield

    def _bring_up_to_date(self, weight: Tensor) -> None:
        if weight.requires_grad or weight not in self._stored:
            with self._gathered([weight]):
                if weight not in self._stored:
                    self._stored[weight] = self._store.copy_of(weight)
                else:
                    self._stored[weight].copy_(weight.data)
            self._store.page_out()


def _with_gradient(_: nn.Module, inputs: tuple[Any, ...]) -> None:
    """DeepSpeed takes a whole layer's gradients to be complete once that of its input is."""
    inputs[0].requires_grad_()


def _hooks_of(policy: nn.Module) -> _Hooks:
    return [(m, name, OrderedDict(getattr(m, name))) for m in policy.modules() for name in _HOOKS]


def _restore(hooks: _Hooks) -> None:
    for module, name, registered in hooks:
        getattr(module, name).clear()
        getattr(module, name).update(registered)
