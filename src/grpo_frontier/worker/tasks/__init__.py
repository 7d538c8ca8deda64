"""Prompts and their rewards."""

from grpo_frontier.worker.tasks.load import load_task
from grpo_frontier.worker.tasks.types import Completion, Prompt, Scores, Task

__all__ = ["Completion", "Prompt", "Scores", "Task", "load_task"]
