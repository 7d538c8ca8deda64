"""The fewest changes that would make a run fit."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.presets import names_in
from grpo_frontier.lab.config.space import Point
from grpo_frontier.spec import RunSpec
from grpo_frontier.spec.levers import RECIPES, Lever, exact_levers, layer_inputs_mib, table
from grpo_frontier.spec.prediction import (
    ACTIVATIONS,
    HOST_PEAK,
    PEAK,
    SLACK,
    CannotPredict,
    Prediction,
)

_MOST_MISSES = 2
_CACHE = "rollout.cache_tokens"
_STEP_BY_STEP = ("offload", _CACHE)  # their leanest values cost far more time
_TO_DISK = ("disk", "layers")


@dataclass(frozen=True)
class Remedy:
    point: Point
    prediction: Prediction
    is_lossy: bool


class Remedies:
    """`spec_of` gives the user's run with a point's changes, and may raise `BadInput`."""

    def __init__(
        self,
        predict: Callable[[RunSpec], Prediction],
        spec_of: Callable[[Point], RunSpec],
        given: Sequence[str],
        pinned: frozenset[str] = frozenset(),
    ) -> None:
        self._predict, self._pinned = predict, pinned
        self._composed = cache(lambda changes: spec_of(dict(changes)))
        self.asked = predict(self._spec_of({}))
        presets = [name for text in given for name in names_in(text)][-2:]
        self.levers = self._table({}, presets)

    def exact(self) -> Remedy | None:
        return self._fewest({}, self.asked)

    def lossy(self) -> Iterator[Remedy]:
        """They give up different things, the mildest first. Each takes some seconds to find."""
        recipes = (tuple((k, v) for k in keys for v in self.levers[k].leaner) for keys in RECIPES)
        for recipe in dict.fromkeys(recipes):
            if remedy := self._with_recipe(dict(recipe)):
                yield remedy

    def at(self, point: Point) -> Prediction | None:
        """None for a point that cannot run, or cannot be predicted."""
        try:
            return self._predict(self._spec_of(point))
        except (BadInput, CannotPredict):
            return None

    def _spec_of(self, point: Point) -> RunSpec:
        return self._composed(tuple(point.items()))

    def _table(self, point: Point, presets: Sequence[str] = ()) -> dict[str, Lever]:
        longest = self.asked.effective["task.longest_prompt"]
        return table(self._spec_of(point), longest, self.asked.gpu is not None, presets)

    def _with_recipe(self, recipe: Point) -> Remedy | None:
        try:
            if not self._spec_of(recipe).is_lossier_than(self._spec_of({})):
                return None
        except BadInput:
            return None
        leanest = {lever.key: lever.leaner[-1] for lever in self._leaner(recipe)}
        if self.is_hopeless({}, self.asked, recipe | leanest):
            return None
        if (start := self.at(recipe)) is None:
            return None
        if start.fits:
            return Remedy(recipe, start, True)
        return self._fewest(recipe, start)

    def _leaner(self, base: Point) -> list[Lever]:
        """The cheapest in time first. Though `fit` tries no other head, one may be advised."""
        usable = exact_levers(self._table(base), self._pinned - {"head"})
        return [lever for lever in reversed(usable) if lever.leaner]

    def _fewest(self, base: Point, start: Prediction) -> Remedy | None:
        """After a few misses, it only adds further changes to the miss that came nearest."""
        known: list[tuple[Point, Prediction]] = [(base, start)]
        for point in (base | changes for changes in _fewest_first(self._leaner(base))):
            nearest, _ = min(reversed(known), key=lambda pair: pair[1].summary[PEAK])
            if len(known) > _MOST_MISSES and not nearest.keys() <= point.keys():
                continue
            earlier = (pair for pair in known if _leads_to(pair[0], point))
            if any(self.is_hopeless(*pair, point) for pair in earlier):
                continue
            if prediction := self.at(point):
                if prediction.fits:
                    return Remedy(point, prediction, bool(base))
                known.append((point, prediction))
        return None

    def is_hopeless(self, base: Point, before: Prediction, point: Point) -> bool:
        """Whether some phase would still not fit, if the further changes did all that they can."""
        changes = {key: value for key, value in point.items() if base.get(key) != value}
        spec, levers = self._spec_of(base), self.levers
        if before.gpu and HOST_PEAK in before.over:  # most changes only add to the host's share
            is_lossy = not all(levers[key].is_exact for key in changes)
            return not (is_lossy or spec.offload.activations or changes.get("offload") in _TO_DISK)
        limit = before.limits[PEAK] if before.gpu else min(before.limits.values())
        for phase, parts in before.parts_by_phase.items():
            shares = [levers[k].left(value, spec, before, phase) for k, value in changes.items()]
            shares += [{SLACK: 0.0} if before.gpu else {}]
            left = {x: mib * math.prod(s.get(x, 1) for s in shares) for x, mib in parts.items()}
            if phase == "update" and not (
                spec.offload.activations or "offload.activations" in point
            ):
                left[ACTIVATIONS] = max(left[ACTIVATIONS], layer_inputs_mib(spec, before))
            if sum(left.values()) > limit:
                return True
        return False


def _leads_to(earlier: Point, point: Point) -> bool:
    """Whether the point has all of those changes, though perhaps with a cache of another size."""
    return all(key in point and (point[key] == x or key == _CACHE) for key, x in earlier.items())


def _fewest_first(usable: Sequence[Lever]) -> Iterator[Point]:
    """Of equally many changes, the cheaper first. Most levers go all the way."""
    for count in range(1, len(usable) + 1):
        sets = itertools.combinations(range(len(usable)), count)
        for chosen in ([usable[i] for i in some] for some in sorted(sets, key=lambda s: s[::-1])):
            options = (x.leaner if x.key in _STEP_BY_STEP else x.leaner[-1:] for x in chosen)
            for values in itertools.product(*options):
                yield {lever.key: value for lever, value in zip(chosen, values, strict=True)}
