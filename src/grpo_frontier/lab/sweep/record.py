"""The public home of `SweepRecord`, which the rest of the lab finds in `results`."""

from grpo_frontier.lab.results.sweep import MEASURED, SWEEP_FILE, SweepRecord, Trial

__all__ = ["MEASURED", "SWEEP_FILE", "SweepRecord", "Trial"]
