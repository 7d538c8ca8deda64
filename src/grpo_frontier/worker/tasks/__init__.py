"""Prompts and their rewards."""

from grpo_frontier.worker.tasks.load import load_task
from grpo_frontier.worker.tasks.types import Task

__all__ = ["Task", "load_task"]
