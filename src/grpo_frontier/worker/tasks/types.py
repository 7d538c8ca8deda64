"""What the train loop needs from a task."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from grpo_frontier.worker.types import Completion, Prompt, Scores


@dataclass(frozen=True)
class Turn:
    """What the model has just written in one episode."""

    episode: int
    context: list[int]  # the tokens before it
    completion: Completion
    tokens_left: int  # the tokens left after it, for a reply and all later turns


class Episodes(Protocol):
    """The other side of a batch of multi-turn rollouts."""

    @property
    def prompts(self) -> Sequence[Prompt]:
        """One for each rollout, with whatever its environment added."""

    @property
    def environments(self) -> Sequence[Any]:
        """One for each rollout, or none."""

    def allowance(self, number: int, tokens_left: int) -> int:
        """How many of the tokens that are left the turn with this number, from 1, may take."""

    def reply(self, number: int, turns: Sequence[Turn]) -> list[list[int] | None]:
        """The tokens that follow each turn, fewer than it has left. None ends the episode."""

    def finish(self, episode: int, joined: Completion) -> Completion:
        """An episode's joined turns, with what is known of them here."""


class Task(Protocol):
    held_out: list[Prompt]  # for evaluation; none of them is trained on
    longest_prompt: int  # no prompt has more tokens than this
    fixed_length: bool  # whether completions ignore end tokens and run to the maximum length
    facts: Mapping[str, Any]  # for the run's effective settings: row counts, and `task.data_hash`
    notices: list[str]  # what the user should know, such as rows left out

    def prompts(self, cursor: int, count: int) -> list[Prompt]:
        """The next `count` training prompts after the first `cursor`, in the seed's order."""

    def begin(self, prompts: Sequence[Prompt], seeds: Sequence[str]) -> Episodes:
        """For a multi-turn run: an episode for each prompt. Those of a group have the same seed."""

    def score(
        self,
        prompts: Sequence[Prompt],
        completions: Sequence[Completion],
        steps_done: int = 0,
        environments: Sequence[Any] = (),
    ) -> Scores:
        """Rewards for pairs of prompt and completion."""
