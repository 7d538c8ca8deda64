"""How a command ended, for a shell and for a script."""

from typing import Any, NamedTuple


class Outcome(NamedTuple):
    code: int  # the exit code
    document: dict[str, Any]  # what --json prints
