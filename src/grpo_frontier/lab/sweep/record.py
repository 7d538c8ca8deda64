"""Where the manual tells users to import `SweepRecord` from. The lab takes it from `results`."""

from grpo_frontier.lab.results.sweep import SweepRecord

__all__ = ["SweepRecord"]
