"""Weights that ZeRO-3 has sharded among the processes, or moved to the host."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from grpo_frontier.worker.model.placement import Placement

_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_Hooks = list[tuple[nn.Module, str, Any]]


class Sharded(Placement):
    def __init__(self, policy: nn.Module, deepspeed: Any) -> None:
        """Make it before DeepSpeed adds its hooks."""
        self._policy, self._deepspeed = policy, deepspeed
        self._own_hooks = _hooks_of(policy)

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


def _hooks_of(policy: nn.Module) -> _Hooks:
    return [(m, name, OrderedDict(getattr(m, name))) for m in policy.modules() for name in _HOOKS]


def _restore(hooks: _Hooks) -> None:
    for module, name, registered in hooks:
        getattr(module, name).clear()
        getattr(module, name).update(registered)
