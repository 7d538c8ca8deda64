"""For `fit`: ranking the candidates by prediction, and choosing at most three to run."""

import bisect
from collections.abc import Callable, Generator, Sequence
from functools import partial
from itertools import islice

from grpo_frontier.lab.config.space import Point, Value
from grpo_frontier.lab.predict.remedies import Remedies
from grpo_frontier.lab.results.sweep import Trial
from grpo_frontier.spec.levers import Lever

MOST_TRIALS = 3
_LEANER = 0.95  # after a trial that did not fit, the next must be predicted this far below it
_NEAR = 1.08  # a prediction that is up to this much too high may yet be wrong
# These free enough to let several cheaper levers go back.
_WORTH_TRADING = ("offload", "train.activation_checkpointing")

Reasoning = Generator[Point, Trial, None]


def next_trial(reasoning: Reasoning, outcome: Callable[[Point], Trial | None]) -> Point | None:
    """The first point that the reasoning needs and that has no outcome yet.

    It replays from the start each time, so a restarted or a second process reaches the same place.
    """
    try:
        point = next(reasoning)
        while (trial := outcome(point)) is not None:
            if trial.status not in ("ok", "oom"):  # it is still going, or memory is not the trouble
                return None
            point = reasoning.send(trial)
    except StopIteration:
        return None
    return point


def by_prediction(remedies: Remedies, levers: Sequence[Lever]) -> Reasoning:
    """The cheapest setting that should fit, then others that may be faster, or else leaner ones."""
    ranking, most = Ranking(remedies, levers), 1.0
    while (best := ranking.cheapest(most)) is not None:
        if (yield best).feasible:
            for other in ranking.alternatives(best, most):  # noqa: UP028 (it is sent to)
                yield other
            return
        most = _LEANER * ranking.load(best)
    near = ranking.cheapest(_NEAR) if most == 1 else None
    if near is not None and (yield near | ranking.leanest(but="offload")).feasible:
        return
    for remedy in remedies.lossy():
        yield remedy.point


def without_prediction(levers_on: Callable[[bool], Sequence[Lever]]) -> Reasoning:
    """The user's own settings, and then the leanest. The first trial shows whether it has a GPU."""
    if not (first := (yield {})).feasible:
        levers = levers_on(bool(first.hardware.get("gpu")))
        yield {lever.key: lever.leaner[-1] for lever in levers if lever.leaner}


class Ranking:
    """Settings are ordered by their costliest lever first, as words are by their first letter.

    No lever takes more memory for going further, so most settings need no trace of their own.
    """

    def __init__(self, remedies: Remedies, levers: Sequence[Lever]) -> None:
        self._remedies, self._levers = remedies, levers

    def load(self, point: Point) -> float:
        prediction = self._remedies.at(_without_own(point))
        return prediction.load if prediction else float("inf")

    def leanest(self, but: str = "") -> Point:
        return _without_own({x.key: x.values[-1] for x in self._levers if x.key != but})

    def cheapest(self, most: float, fixed: Point | None = None) -> Point | None:
        """Each lever stays as fast as it can, given that those after it may go all the way."""
        point = self.leanest() | (fixed or {})
        free = [lever for lever in self._levers if lever.key not in (fixed or {})]
        for index, lever in enumerate(free):
            fastest = point | {later.key: later.values[0] for later in free[index:]}
            if self._fits(fastest, most):
                return _without_own(fastest)
            fits = partial(self._fits_with, point, lever.key, most)
            if lever.key == "offload":  # one place may fit the device, and only another the host
                fitting = list(islice(filter(fits, lever.values), 1))
            else:
                fitting = lever.values[bisect.bisect_left(lever.values, True, key=fits) :]
            if not fitting:
                return None
            point[lever.key] = fitting[0]
        return _without_own(point) if self._fits(point, most) else None

    def alternatives(self, best: Point, most: float) -> list[Point]:
        """Settings that fit too, and that the order of cost may have misjudged."""
        found: list[Point | None] = []
        for index, lever in reversed(list(enumerate(self._levers))):
            if best.get(lever.key) in lever.faster:  # it may not be faster on this machine
                found.append(_without_own(best | {lever.key: None}))
            elif (
                lever.key in _WORTH_TRADING
                and best.get(lever.key) != lever.values[-1]
                and any(best.get(x.key) != x.values[0] for x in self._levers[index + 1 :])
            ):
                value = lever.values[lever.values.index(best.get(lever.key)) + 1]
                before = {x.key: best.get(x.key) for x in self._levers[:index]}
                found.append(self.cheapest(most, before | {lever.key: value}))
        return [point for point in found if point is not None and self._fits(point, most)]

    def _fits_with(self, point: Point, key: str, most: float, value: Value) -> bool:
        return self._fits(point | {key: value}, most)

    def _fits(self, point: Point, most: float) -> bool:
        point, remedies = _without_own(point), self._remedies
        is_known = most <= 1 and remedies.is_hopeless({}, remedies.asked, self._leaner(point))
        return not is_known and self.load(point) <= most

    def _leaner(self, point: Point) -> Point:
        leaner = {lever.key: lever.leaner for lever in self._levers}
        return {key: value for key, value in point.items() if value in leaner[key]}


def _without_own(point: Point) -> dict[str, Value]:
    return {key: value for key, value in point.items() if value is not None}
