"""Putting stand-ins in the place of the trainer's own functions, for the length of a trace."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any
from unittest import mock


class Patches(ExitStack):
    """Each fails at once if its target is gone, so none can silently stop taking effect."""

    def set(self, owner: Any, name: str, value: Any) -> None:
        self.enter_context(mock.patch.object(owner, name, value))

    def everywhere(self, original: Any, value: Any) -> None:
        """Under every name that one of our modules has for it."""
        for module_name, module in list(sys.modules.items()):
            if module_name.startswith("grpo_frontier.") and not module_name.startswith(__package__):
                for name in [name for name, held in vars(module).items() if held is original]:
                    self.set(module, name, value)

    def around(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the original, and then the call's arguments."""
        original = getattr(owner, name)

        @wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        self.set(owner, name, wrapped)


def nothing(*args: Any, **kwargs: Any) -> None:
    """In place of reading, writing, or a kernel that works in place."""
