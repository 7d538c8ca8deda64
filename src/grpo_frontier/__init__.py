"""Measure what each GRPO setting costs in memory, time and accuracy."""

__version__ = "0.1.0"
