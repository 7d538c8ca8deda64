"""Weights that ZeRO-3 has sharded among the processes, or moved to the host."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from grpo_frontier.worker.model.placement import Placement
from grpo_frontier.worker.model.policy import Policy
from grpo_frontier.worker.model.split import layers_of

_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_Hooks = list[tuple[nn.Module, str, Any]]


class Sharded(Placement):
    def __init__(self, policy: Policy, deepspeed: Any) -> None:
        """Make it before DeepSpeed adds its hooks."""
        self._policy, self._deepspeed = policy, deepspeed
        self._own_hooks = _hooks_of(policy)
        # Processes split their rows into different numbers of chunks, so a layer that can be split
        # is gathered once as a whole, and not part by part for each chunk.
        for layer in layers_of(policy.model) if policy.can_split else ():
            deepspeed.utils.set_z3_leaf_module(layer, True)
            layer.register_forward_pre_hook(_with_gradient)

    @contextmanager
    def model(self) -> Iterator[None]:
        # ZeRO-3's hooks communicate at every layer, and sampling takes a different number of steps
        # in each process. So the weights are gathered once, and the hooks are set aside.
        with self._deepspeed.zero.GatheredParameters(list(self._policy.parameters())):
            zero_hooks = _hooks_of(self._policy)
            _restore(self._own_hooks)
            try:
                yield
            finally:
                _restore(zero_hooks)


def _with_gradient(_: nn.Module, inputs: tuple[Any, ...]) -> None:
    """DeepSpeed takes a whole layer's gradients to be complete once that of its input is."""
    inputs[0].requires_grad_()


def _hooks_of(policy: nn.Module) -> _Hooks:
    return [(m, name, OrderedDict(getattr(m, name))) for m in policy.modules() for name in _HOOKS]


def _restore(hooks: _Hooks) -> None:
    for module, name, registered in hooks:
        getattr(module, name).clear()
        getattr(module, name).update(registered)
