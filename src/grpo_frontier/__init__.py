"""Measure what each GRPO setting costs in memory, time and accuracy."""

from typing import TYPE_CHECKING

from grpo_frontier import errors

if TYPE_CHECKING:
    from grpo_frontier.api import predict, run, sweep
else:

    def __getattr__(name: str) -> object:
        """These load on first use, so that `ops` and `rewards` load nothing else of ours."""
        if name not in ("predict", "run", "sweep"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from grpo_frontier import api

        return getattr(api, name)


__all__ = ["errors", "predict", "run", "sweep"]
__version__ = "0.2.0"
