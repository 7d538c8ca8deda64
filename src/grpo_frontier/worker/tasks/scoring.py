"""Calling reward functions as TRL does, and checking what they return."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from grpo_frontier import rewards
from grpo_frontier.spec import RunSpec
from grpo_frontier.spec.task import ANSWER_REWARDS
from grpo_frontier.worker.tasks.types import Completion, Prompt, Scores


@dataclass(frozen=True)
class _Reward:
    entry: str  # as task.rewards gives it
    function: Callable[..., Any]
    weight: float


class Scorer:
    def __init__(self, spec: RunSpec) -> None:
        self._require_finished = spec.task.require_finished
        weights = spec.task.reward_weights or [1.0] * len(spec.task.rewards)
        self._rewards = {
            entry: _Reward(entry, getattr(rewards, entry), weight)
            for entry, weight in zip(spec.task.rewards, weights, strict=True)
        }

    def score(self, prompts: Sequence[Prompt], completions: Sequence[Completion]) -> Scores:
        parts = {}
        for name, reward in self._rewards.items():
            values = reward.function(
                completions=[c.text for c in completions],
                answer=[p.columns.get("answer") for p in prompts],
            )
            if self._require_finished and reward.entry in ANSWER_REWARDS:
                values = [v and float(not c.truncated) for v, c in zip(values, completions)]
            parts[name] = values
        weights = [reward.weight for reward in self._rewards.values()]
        total = []
        for values in zip(*parts.values(), strict=True):
            terms = [w * v for w, v in zip(weights, values, strict=True) if v is not None]
            total.append(math.fsum(terms) if terms else None)
        return Scores(total, parts)
