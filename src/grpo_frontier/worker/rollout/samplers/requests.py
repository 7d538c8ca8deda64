"""Requests in progress, and what ends them."""

import math
import random
import re
from dataclasses import dataclass, field
from typing import Any

from grpo_frontier.errors import Diverged
from grpo_frontier.spec import RolloutSpec
from grpo_frontier.worker.model.source import end_ids
from grpo_frontier.worker.rollout.samplers.types import Request
from grpo_frontier.worker.types import Completion

NOISE_BITS = 24  # as many as a float32 holds
_MAX_FACTOR = 1e30  # leaves weight only on the largest logit, and is still a float32

_TAG = re.compile(r"</?(?:think|answer)>")
# The ends of turns, which a base model's config does not list, and numbered spare tokens, whose
# digits would be read as the answer.
_NOT_TEXT = re.compile(r"im_end|end_?of_?(?:text|turn)|eo[tm]_id|\|end\||(?<![a-z])pad|\d")


class Stopping:
    """One stop set, for the sampler, the loss and the truncation metric."""

    def __init__(self, spec: RolloutSpec, tokenizer: Any, model: Any, fixed_length: bool) -> None:
        self.tokenizer, self._fixed_length = tokenizer, fixed_length
        self.end_ids = end_ids(tokenizer, model)
        self._silent_ids = _silent_ids(tokenizer, self.end_ids)
        self._strings = spec.stop
        # A token has at least one byte. Two more keep a decoder's tidying of the start away.
        self._tail = max((len(text.encode()) for text in spec.stop), default=0) + 2

    def is_finished(self, ids: list[int], max_new_tokens: int) -> bool:
        if self._fixed_length:
            return len(ids) == max_new_tokens
        if ids[-1] in self.end_ids:
            return True
        tail = self.tokenizer.decode(ids[-self._tail :]) if self._strings else ""
        return any(text in tail for text in self._strings)

    def text(self, ids: list[int]) -> str:
        """What rewards read. Special tokens that mark parts of it, as `<think>` does, are kept."""
        return str(self.tokenizer.decode([i for i in ids if i not in self._silent_ids]))


def _silent_ids(tokenizer: Any, end_ids: set[int]) -> set[int]:
    roles = ("bos", "eos", "pad", "unk", "sep", "cls", "mask")
    named = {getattr(tokenizer, f"{role}_token_id") for role in roles}
    special = {*tokenizer.all_special_ids}
    added = tokenizer.added_tokens_decoder
    special |= {i for i, token in added.items() if token.special or i in end_ids}
    texts = {i: tokenizer.convert_ids_to_tokens(i) or "" for i in special}
    return {
        i
        for i, text in texts.items()
        if (i in named or i in end_ids or _NOT_TEXT.search(text)) and not _TAG.fullmatch(text)
    }


@dataclass
class RequestState:
    """A request, and the tokens that it has so far."""

    request: Request
    stopping: Stopping
    ids: list[int] = field(default_factory=list)
    logps: list[float] = field(default_factory=list)
    kept_mass: float = 0.0  # summed over its tokens
    finished: bool = False

    def __post_init__(self) -> None:
        self._stream = random.Random(self.request.seed)

    @property
    def done(self) -> bool:
        return self.finished or len(self.ids) == self.request.max_new_tokens

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.ids)

    def noise(self) -> int:
        """A greedy request draws 0, which takes the first of several equally likely tokens."""
        return 0 if self.request.temperature == 0 else self._stream.getrandbits(NOISE_BITS)

    def inverse_temperature(self, spec: RolloutSpec) -> float:
        """The factor that takes logits from the run's temperature to the request's."""
        if self.request.temperature is None:
            return 1.0
        factor = spec.temperature / max(self.request.temperature, 1 / _MAX_FACTOR)
        return min(max(factor, 1 / _MAX_FACTOR), _MAX_FACTOR)

    def add(self, token: float, logp: float, kept_mass: float) -> None:
        if not math.isfinite(logp):
            raise Diverged("The model's logits are no longer finite. Lower train.lr.")
        self.ids.append(int(token))
        self.logps.append(logp)
        self.kept_mass += kept_mass
        self.finished = self.stopping.is_finished(self.ids, self.request.max_new_tokens)

    def completion(self) -> Completion:
        text = self.stopping.text(self.ids)
        return Completion(self.ids, self.logps, text, not self.finished, kept_mass=self.kept_mass)
