"""Completions in progress, and what ends them."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from grpo_frontier.errors import Diverged
from grpo_frontier.spec import RolloutSpec
from grpo_frontier.worker.tasks.types import Completion

NOISE_BITS = 24  # as many as a float32 holds


class Stopping:
    """One stop set, for the sampler, the loss and the truncation metric."""

    def __init__(self, spec: RolloutSpec, tokenizer: Any, model: Any, fixed_length: bool) -> None:
        self.tokenizer, self.max_new_tokens = tokenizer, spec.max_new_tokens
        self.fixed_length = fixed_length
        owners = (tokenizer, model.generation_config, model.config.get_text_config())
        listed = [getattr(owner, "eos_token_id", None) for owner in owners]
        self.end_ids = {
            i for x in listed if x is not None for i in (x if isinstance(x, list) else [x])
        }
        self._strings = spec.stop
        # A token has at least one byte. Two more keep a decoder's tidying of the start away.
        self._tail = max((len(text.encode()) for text in spec.stop), default=0) + 2

    def is_finished(self, ids: list[int]) -> bool:
        if self.fixed_length:
            return len(ids) == self.max_new_tokens
        if ids[-1] in self.end_ids:
            return True
        tail = self.tokenizer.decode(ids[-self._tail :]) if self._strings else ""
        return any(text in tail for text in self._strings)


@dataclass
class Draft:
    """It has its own random stream, so batching, padding and process count cannot change it."""

    prompt: list[int]
    stopping: Stopping
    stream: random.Random
    ids: list[int] = field(default_factory=list)
    logps: list[float] = field(default_factory=list)
    kept_mass: float = 0.0  # summed over its tokens
    finished: bool = False

    @property
    def done(self) -> bool:
        return self.finished or len(self.ids) == self.stopping.max_new_tokens

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.ids)

    def noise(self) -> int:
        return self.stream.getrandbits(NOISE_BITS)

    def add(self, token: float, logp: float, kept_mass: float) -> None:
        if not math.isfinite(logp):
            raise Diverged("The model's logits are no longer finite. Lower train.lr.")
        self.ids.append(int(token))
        self.logps.append(logp)
        self.kept_mass += kept_mass
        self.finished = self.stopping.is_finished(self.ids)

    def completion(self) -> Completion:
        text = self.stopping.tokenizer.decode(self.ids, skip_special_tokens=True)
        return Completion(self.ids, self.logps, text, truncated=not self.finished)


class Sampler(Protocol):
    def complete(self, groups: Sequence[list[Draft]]) -> None:
        """Extend every draft until it is done. The drafts of a group have the same prompt."""

    def release(self) -> None:
        """Free what is not to be kept through the update."""

    def take_metrics(self) -> dict[str, float]:
        """What it did since the last call."""

    @property
    def effective(self) -> dict[str, Any]: ...
