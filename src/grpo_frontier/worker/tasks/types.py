"""What the train loop needs from a task."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol


@dataclass(frozen=True)
class Prompt:
    ids: list[int]  # exactly what the model sees
    content: str | list[dict[str, Any]]  # text or chat messages, as reward functions get it
    columns: Mapping[str, Any] = field(default_factory=dict)  # the row's other columns


@dataclass(frozen=True)
class Completion:
    ids: list[int]  # with the end token, if one was sampled
    logps: list[float]  # of each id, as the sampler computed it
    text: str
    truncated: bool  # ran into rollout.max_new_tokens


@dataclass(frozen=True)
class Scores:
    total: list[float | None]  # the weighted sum; None where no reward function gave a number
    parts: dict[str, list[float | None]]  # by reward function


class Task(Protocol):
    @property
    def held_out(self) -> Sequence[Prompt]:
        """Evaluation prompts, none of which is trained on."""

    @property
    def longest_prompt(self) -> int:
        """No prompt has more tokens than this."""

    @property
    def fixed_length(self) -> bool:
        """Whether completions ignore end tokens and run to the maximum length."""

    @property
    def facts(self) -> Mapping[str, Any]:
        """For the run's effective settings: row counts, and `task.data_hash`."""

    @property
    def notices(self) -> Sequence[str]:
        """What the user should know, such as rows left out."""

    def batch(self, step: int, size: int) -> list[Prompt]:
        """The prompts of a step (from 1). The same arguments and seed give the same prompts."""

    def score(self, prompts: Sequence[Prompt], completions: Sequence[Completion]) -> Scores:
        """Rewards for pairs of prompt and completion."""
