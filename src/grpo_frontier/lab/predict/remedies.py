"""The fewest changes that would make a run fit."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.space import Point
from grpo_frontier.lab.predict import levers
from grpo_frontier.lab.predict.levers import Leaves, Lever, LossyRecipe
from grpo_frontier.prediction import (
    GRADIENTS,
    HOST_PEAK,
    PEAK,
    SLACK,
    STATE,
    WEIGHTS,
    CannotPredict,
    Prediction,
)
from grpo_frontier.spec import RunSpec

_MOST_LOSSY = 3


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
        self._predict, self._spec_of, self._given, self._pinned = predict, spec_of, given, pinned
        self.asked = predict(spec_of({}))
        self._on_gpu = self.asked.gpu is not None

    def exact(self) -> Remedy | None:
        return self._fewest({}, self.asked)

    def lossy(self) -> Iterator[Remedy]:
        """A few that give up different things, the mildest first."""
        own, found = self._spec_of({}), 0
        for recipe in levers.lossy_recipes(own, self._on_gpu, self._given):
            if found == _MOST_LOSSY:
                return
            if remedy := self._with_recipe(recipe, own):
                found += 1
                yield remedy

    def levers_of(self, point: Point) -> list[Lever]:
        longest = self.asked.effective["task.longest_prompt"]
        return levers.exact_levers(self._spec_of(point), longest, self._on_gpu, self._pinned)

    def at(self, point: Point) -> Prediction | None:
        """None for a point that cannot run, or cannot be predicted."""
        try:
            return self._predict(self._spec_of(point))
        except (BadInput, CannotPredict):
            return None

    def _with_recipe(self, recipe: LossyRecipe, own: RunSpec) -> Remedy | None:
        try:
            if not levers.adds_loss(self._spec_of(recipe.point), own):
                return None
        except BadInput:
            return None
        freed = _freed(self.levers_of(recipe.point))
        if is_hopeless(self.asked, {**recipe.leaves, **freed}):
            return None
        if (start := self.at(recipe.point)) is None:
            return None
        return (
            Remedy(recipe.point, start, True) if start.fits else self._fewest(recipe.point, start)
        )

    def _fewest(self, base: Point, start: Prediction) -> Remedy | None:
        """Sets of exact changes, the smallest first, and of equal ones the cheapest in time."""
        usable = [lever for lever in self.levers_of(base) if lever.leaner]
        usable = [*usable, *levers.head_lever(self._spec_of(base))][::-1]
        known: list[tuple[Point, Prediction]] = [({}, start)]
        for count in range(1, len(usable) + 1):
            sets = itertools.combinations(range(len(usable)), count)
            for chosen in (
                [usable[i] for i in some] for some in sorted(sets, key=lambda s: s[::-1])
            ):
                for point in _points(chosen):
                    if any(
                        is_hopeless(found, _freed([x for x in chosen if x.key not in fewer]))
                        for fewer, found in known
                        if fewer.items() <= point.items()
                    ):
                        continue
                    if prediction := self.at(base | point):
                        if prediction.fits:
                            return Remedy(base | point, prediction, bool(base))
                        known.append((point, prediction))
        return None


def is_hopeless(prediction: Prediction, leaves: Leaves) -> bool:
    """Whether a peak would still be too high with no more of its parts than these shares."""
    if prediction.gpu and prediction.over == [HOST_PEAK]:
        return not leaves.keys() & {STATE, GRADIENTS, WEIGHTS}
    hopeful = {SLACK: 0.0, **leaves}
    least = sum(mib * hopeful.get(part, 1.0) for part, mib in prediction.parts.items())
    held_to = [PEAK] if prediction.gpu else prediction.limits
    return least > min(prediction.limits[name] for name in held_to)


def _freed(chosen: Sequence[Lever]) -> Leaves:
    return {part: 0.0 for lever in chosen for part in lever.frees}


def _points(chosen: Sequence[Lever]) -> Iterator[Point]:
    """Each place of `offload`, with any other lever as far as it goes."""
    options = (lever.leaner if lever.key == "offload" else lever.leaner[-1:] for lever in chosen)
    for values in itertools.product(*options):
        yield {lever.key: value for lever, value in zip(chosen, values, strict=True)}
