"""`predict --max KEY`: the largest value with which a run fits, under every exact lever."""

import bisect
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.overrides import keys_of
from grpo_frontier.lab.config.space import Point, Value
from grpo_frontier.lab.predict.client import Predictor
from grpo_frontier.lab.predict.remedies import SLACK_SHARE, Remedies, Remedy, SpecOf, rounded
from grpo_frontier.spec import RunSpec, sizing
from grpo_frontier.spec.prediction import ACTIVATIONS, CACHE, HOST_PEAK, SLACK, Prediction

TOKENS, MODEL = "rollout.max_new_tokens", "model"
KEYS = (TOKENS, "train.prompts", "train.group_size", MODEL)
MODELS = ("qwen3_0_6b", "qwen3_4b", "qwen3_8b", "qwen3_14b", "qwen3_30b_a3b", "qwen3_32b")
_MORE = 1.05  # the search ends when so much more is known not to fit
_MOST_COMPLETIONS = 1024  # of a step; with every lever free, their number takes no device memory
_MOST_TOKENS = 2**17  # for a model that names no context
_END = "the end of the search"

# A lossy choice: its overrides and all that it gives up, and about how far it would reach.
Reach = tuple[Point, dict[str, object], Value]


@dataclass(frozen=True)
class Largest:
    value: Value = None  # None if not even the least fits
    remedy: Remedy | None = None  # the fastest exact changes that were found for it
    bound: str = "memory"  # what keeps it from being larger
    over: Value = None  # the least that is known not to fit
    most: Value = None  # the end of the search


class Search:
    """The keys that the user has `given` stay as they are."""

    def __init__(self, predictor: Predictor, spec_of: SpecOf, given: Sequence[str], key: str):
        self._predictor, self._spec_of, self._given, self._key = predictor, spec_of, given, key
        self._pinned = keys_of(given)
        self._at = cache(self._remedies)

    def largest(self, models: Sequence[Value] = MODELS) -> Largest:
        """`models` go from the smallest to the largest."""
        if self._key == MODEL:
            (value, over), bound = self._bisect(models), _END
            most: Value = models[-1]
        else:
            most, bound = self._most()
            value, over = self._between(most)
        remedy = None
        if value is not None:
            remedies = self._at(value)
            remedy = next(iter(remedies.exact()), None) or remedies.leanest()
        return Largest(value, remedy, bound if over is None else "memory", over, most)

    def _remedies(self, value: Value) -> Remedies:
        def spec_of(point: Point) -> RunSpec:
            return self._spec_of({self._key: value} | point)

        like = self._predictor.outline(spec_of({}))
        return Remedies(self._predictor, spec_of, self._given, self._pinned, like)

    def _leanest(self, value: Value) -> Prediction:
        remedies = self._at(value)
        found = remedies.leanest()
        return found.prediction if found else remedies.asked  # which says why there is none

    def _most(self) -> tuple[int, str]:
        spec = self._spec_of({})
        if self._key != TOKENS:
            other = spec.train.group_size if self._key == "train.prompts" else spec.train.prompts
            return max(2, _MOST_COMPLETIONS // other), _END
        facts = self._predictor.outline(spec).effective
        if not (context := facts.get("model.context")):
            return _MOST_TOKENS, _END
        most = context - (prompt := facts["task.longest_prompt"])

        def needs(tokens: int) -> int:
            rollout = replace(spec.rollout, max_new_tokens=tokens)
            return sizing.least_cache_tokens(rollout, prompt, spec.is_multi_turn)

        if 0 < spec.rollout.cache_tokens < needs(most):
            held = bisect.bisect(range(1, most), spec.rollout.cache_tokens, key=needs)
            return max(1, held), "rollout.cache_tokens"
        return most, "the model's context"

    def _bisect(self, models: Sequence[Value]) -> tuple[Value, Value]:
        """The largest that fits, and the next."""
        low, high, middle = -1, len(models), len(models) - 1
        while high - low > 1:
            low, high = (middle, high) if self._leanest(models[middle]).fits else (low, middle)
            middle = (low + high + 1) // 2
        return [None, *models][low + 1], [*models, None][high]

    def _between(self, most: int) -> tuple[int | None, int | None]:
        """A value that fits and one that is little larger and does not, where there are such."""
        low, high, guess, clamped = 0, most + 1, most, 0
        known: dict[int, Prediction] = {}
        while high > max(low + 1, low * _MORE) and low < most:
            try:
                known[guess] = self._leanest(guess)
            except BadInput:  # the value is too small for the other settings
                if guess == most:
                    raise
            low, high = (low, guess) if guess in known and not known[guess].fits else (guess, high)
            if low < most:
                # The first is the largest that fits, if any does, since its slack is real.
                nearest = sorted(x for x in known if x >= low)[:2]
                reach = _reach(*((x, known[x]) for x in nearest))
                reach = reach if guess in known else math.sqrt(low * high)
                stride = _stride(clamped, low, high)
                guess = min(rounded(max(0.99 * reach, low * stride)), -rounded(-high / stride))
                clamped = 0 if guess == rounded(0.99 * reach) else clamped + 1
                guess = min(max(guess, low + 1), high - 1)
        return low if low in known else None, high if high <= most else None

    def lossy(self, largest: Largest) -> Iterator[Reach]:
        """From one prediction each, at the least value that is known not to fit without it."""
        value, over, most = largest.value, largest.over, largest.most
        if over is None:
            return
        remedies = self._at(over)
        for recipe, changes in remedies.recipes():
            reach = value
            if not remedies.is_ruled_out_with(recipe):
                found = remedies.with_recipe(recipe, remedies.like).leanest()
                reach = over if found and found.prediction.fits else value
                if found and reach == over and isinstance(over, int) and isinstance(most, int):
                    further = rounded(min(_reach((over, found.prediction)), 2 * most))
                    reach = max(over, min(most, further))
            yield recipe, changes, reach


def _stride(clamped: int, low: int, high: int) -> float:
    """The factor by which a guess keeps away from both bounds, after so many in a row had to.

    At first it is `_MORE`, so that one more prediction can end the search. If the estimates go on
    missing, it is squared each time, until the guess lies halfway between the bounds.
    """
    if clamped < 2:
        return _MORE
    return min(_MORE**2 ** min(clamped - 1, 8), math.sqrt(high / max(low, 1)))


def _reach(known: tuple[int, Prediction], other: tuple[int, Prediction] | None = None) -> float:
    """The value at which the first phase would meet its limit, by a line through both predictions.

    With only one, the cache and the activations are taken to grow in proportion.
    """
    (value, prediction), found = known, []
    limit = prediction.limit

    def tensors(parts: Mapping[str, float]) -> float:
        return sum(mib for part, mib in parts.items() if part != SLACK)

    for phase, parts in prediction.parts_by_phase.items():
        slope = (parts.get(ACTIVATIONS, 0) + parts.get(CACHE, 0)) / value
        if other:
            slope = (tensors(parts) - tensors(other[1].parts_by_phase[phase])) / (value - other[0])
        # A GPU's allocator keeps far less slack once it is at its limit.
        free = limit - tensors(parts) - min(parts.get(SLACK, 0), SLACK_SHARE * limit)
        found.append(value + free / slope if slope > 0 else (free >= 0) * 2.0**62)
    if prediction.gpu and HOST_PEAK in prediction.over:  # of whose parts nothing is known
        found.append(math.sqrt(value))
    elif prediction.gpu and other and HOST_PEAK in other[1].over:
        found.append(math.sqrt(value * other[0]))
    return min(found)
