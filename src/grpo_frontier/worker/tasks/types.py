"""What the train loop needs from a task."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from grpo_frontier.worker.types import Completion, Prompt, Scores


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

    def prompts(self, cursor: int, count: int) -> list[Prompt]:
        """The next `count` training prompts after the first `cursor`, in the seed's order."""

    def score(
        self, prompts: Sequence[Prompt], completions: Sequence[Completion], steps_done: int = 0
    ) -> Scores:
        """Rewards for pairs of prompt and completion."""
