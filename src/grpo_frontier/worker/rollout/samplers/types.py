"""What the collector needs from a sampler. Only plain values cross this seam."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from grpo_frontier.spec import RolloutSpec
from grpo_frontier.worker.types import Completion


@dataclass(frozen=True)
class Request:
    """One completion to be sampled."""

    prompt: list[int]
    seed: str  # of its own random stream, so batching, padding and process count cannot change it
    max_new_tokens: int
    group: int  # neighbours with the same number have the same prompt, and may share its prefill
    temperature: float | None = None  # in place of the run's, and alike in a group; 0 is greedy
    # To be rounded as in any run of the model, and so by no route that depends on spare memory.
    repeatable: bool = False
    top_p: float | None = None  # in place of the run's, and alike in one call of `generate`

    def top_p_under(self, rollout: RolloutSpec) -> float:
        return self.top_p or rollout.top_p


class Sampler(Protocol):
    def sync_weights(self) -> None:
        """Sample from the policy's weights as they are now. They are whole until `release`."""

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        """A completion for each request, in their order."""

    def release(self) -> None:
        """Free what is not to be kept through the update."""

    def take_metrics(self) -> dict[str, float]:
        """What it did since the last call."""

    @property
    def effective(self) -> dict[str, Any]:
        """For the run's effective settings."""
