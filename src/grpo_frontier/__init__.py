"""Measure what each GRPO setting costs in memory, time and accuracy."""

from typing import TYPE_CHECKING

from grpo_frontier import errors

if TYPE_CHECKING:
    from grpo_frontier.api import run
else:

    def __getattr__(name: str) -> object:
        """`run` is imported on first use, so that `ops` and `rewards` load nothing else of ours."""
        if name != "run":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from grpo_frontier.api import run

        return run


__all__ = ["errors", "run"]
__version__ = "0.2.0"
