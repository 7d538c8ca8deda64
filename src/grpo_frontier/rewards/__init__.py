"""The built-in rewards: text in, numbers out, with TRL's signature."""

from grpo_frontier.rewards.functions import (
    characters,
    choice,
    exact,
    length_penalty,
    math,
    number,
    r1_format,
)

__all__ = ["characters", "choice", "exact", "length_penalty", "math", "number", "r1_format"]
