"""The settings with which a run would fit, from the fastest on.

A prediction takes seconds, so most settings get none: each one that did not fit rules out all
those whose further changes could not save enough.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.overrides import preset_names
from grpo_frontier.lab.config.space import Point
from grpo_frontier.spec import RunSpec
from grpo_frontier.spec.levers import RECIPES, Lever, exact_levers, layer_inputs_mib, table
from grpo_frontier.spec.prediction import (
    ACTIVATIONS,
    CACHE,
    HOST_PEAK,
    PEAK,
    SLACK,
    STEP,
    CannotPredict,
    Prediction,
)

SpecOf = Callable[[Point], RunSpec]  # the user's run with those changes; may raise `BadInput`

# Of its limit, what the next setting to be predicted may seem to take, after each that missed.
_MARGINS = (1, 1, 1, 0.97, 0.9, 0.8)
_TO_THE_HOST = ("offload", "offload.activations")
_TO_DISK = ("disk", "layers")
# These free enough to let several cheaper levers go back.
_WORTH_TRADING = ("train.activation_checkpointing", "offload")
_CACHE_TOKENS = "rollout.cache_tokens"
SLACK_SHARE = 0.06  # what a full GPU typically loses; it only guides the next guess
_NOTICEABLE = 1.05  # as a ratio of two predicted times


@dataclass(frozen=True)
class Remedy:
    point: Point
    prediction: Prediction
    lossy: Mapping[str, object] = field(default_factory=dict)  # each such setting that it changes


@dataclass
class Remedies:
    predict: Callable[[RunSpec], Prediction]
    spec_of: SpecOf
    given: Sequence[str]  # the user's overrides
    pinned: frozenset[str] = frozenset()  # keys and groups that must stay
    like: Prediction | None = None  # of the same task and device, which saves predicting `asked`
    most: float = 1  # the share of its limits that a setting may take
    caps: Mapping[str, float] = field(default_factory=dict)  # further limits, by phase
    may_speed_up: bool = False  # whether levers may also go to faster values than the user's

    def __post_init__(self) -> None:
        self._known: list[tuple[Point, RunSpec, Prediction]] = []
        self._failed: list[Point] = []  # that cannot run, or cannot be predicted
        if self.like is None:
            self.like = self.asked

    @cached_property
    def asked(self) -> Prediction:
        """Raises `BadInput` and `CannotPredict`."""
        self._known.append(({}, spec := self.spec_of({}), prediction := self.predict(spec)))
        return prediction

    @cached_property
    def table(self) -> dict[str, Lever]:
        assert self.like
        presets = [name for text in self.given for name in preset_names(text)][-2:]
        longest, on_gpu = self.like.effective["task.longest_prompt"], self.like.gpu is not None
        return table(self.spec_of({}), longest, on_gpu, presets)

    @cached_property
    def levers(self) -> list[Lever]:
        """The exact ones that may move, the costliest in time first."""
        usable = exact_levers(self.table, self.pinned)
        return usable if self.may_speed_up else [replace(lever, faster=()) for lever in usable]

    def exact(self) -> list[Remedy]:
        """The fastest first. Beside the least use of costly levers, it tries using them more."""
        if (best := self._cheapest({})) is None:
            return []
        found = [best]
        is_fast = [x for x in self.levers if best.point.get(x.key) in x.faster]
        found += filter(None, (self._fitting(best.point | {x.key: None}) for x in is_fast))
        for lever in (x for key in _WORTH_TRADING for x in self.levers if x.key == key):
            cheaper = self.levers[self.levers.index(lever) + 1 :]
            further = lever.values[lever.values.index(best.point.get(lever.key)) + 1 :]
            if further and self._is_slowed(min(found, key=self._seconds), cheaper):
                kept = {x.key: best.point.get(x.key) for x in self.levers if x not in cheaper}
                found += filter(None, [self._cheapest(kept | {lever.key: further[0]})])
        if best.point.get("offload") == "layers":  # it is slow enough to try all else first
            whole = self._leanest_points({"offload": None})[0]
            found += [] if self._is_ruled_out(whole, 1) else filter(None, [self._fitting(whole)])
        fastest, *others = self._in_order(found)
        roomier = self._with_larger_cache(fastest) or fastest
        return self._in_order([min(roomier, fastest, key=self._seconds), *others])

    def _in_order(self, found: Sequence[Remedy]) -> list[Remedy]:
        """Beside a GPU, of those that are about as fast, the first takes the least of the host."""
        alike = _NOTICEABLE * min(map(self._seconds, found))

        def rank(remedy: Remedy) -> tuple[float, ...]:
            prediction, seconds = remedy.prediction, self._seconds(remedy)
            host_gib = round(prediction.summary[HOST_PEAK] / 1024) if prediction.gpu else 0
            return max(seconds, alike), host_gib, seconds

        return sorted({str(x.point): x for x in found}.values(), key=rank)

    def _with_larger_cache(self, remedy: Remedy) -> Remedy | None:
        """The lever's steps are coarse, and sampling is about as fast as its cache is large."""
        prediction, tokens = remedy.prediction, remedy.point.get(_CACHE_TOKENS)
        if not (isinstance(tokens, int) and prediction.parts_by_phase["rollout"][CACHE]):
            return None
        growth = min(
            (self._limit(prediction, phase) * (1 - SLACK_SHARE) - sum(parts.values()))
            / parts[CACHE]
            for phase, parts in prediction.parts_by_phase.items()
            if parts.get(CACHE)
        )
        # The lever's next size did not fit.
        larger = {_CACHE_TOKENS: rounded(tokens * min(1 + growth, 2.9))}
        # A search of its own, since a miss at a size that the lever lacks rules nothing out.
        return replace(self)._fitting(remedy.point | larger) if growth > 0.2 else None

    def leanest(self) -> Remedy | None:
        """It may not fit. None if no setting can be predicted."""
        first = None
        for found in filter(None, map(self.at, self._leanest_points({}))):
            if found.prediction.fits:
                return found
            first = first or found
            if not found.prediction.gpu or PEAK in found.prediction.over:
                break
        return first

    def _leanest_points(self, fixed: Point) -> list[Point]:
        """For the device, and then with less on the host, which may be too small or be refused."""
        leanest = {lever.key: lever.values[-1] for lever in self.levers} | fixed
        moving = [x for x in self.levers if x.key in _TO_THE_HOST and x.key not in fixed]
        others = itertools.product(*([(x.key, v) for v in reversed(x.values)] for x in moving))
        return [leanest | dict(other) for other in others]

    def lossy(self) -> Iterator[Remedy]:
        """They give up different things, the mildest first. Each takes some seconds to find."""
        for recipe, changes in self.recipes():
            if not self.is_ruled_out_with(recipe):
                with suppress(BadInput, CannotPredict):
                    if found := self.with_recipe(recipe, like=None)._cheapest({}):
                        yield Remedy(recipe | found.point, found.prediction, changes)

    def recipes(self) -> Iterator[tuple[Point, dict[str, object]]]:
        """Each lossy choice that is open to this run, and all that it gives up."""
        before = self.spec_of({}).lossy()
        recipes = (tuple((k, v) for k in keys for v in self.table[k].leaner) for keys in RECIPES)
        for recipe in map(dict, dict.fromkeys(recipes)):
            with suppress(BadInput):
                after = self.spec_of(recipe).lossy()
                if changes := {key: x for key, x in after.items() if before.get(key) != x}:
                    yield recipe, changes

    def with_recipe(self, recipe: Point, like: Prediction | None) -> "Remedies":
        return replace(self, spec_of=lambda point: self.spec_of(recipe | point), like=like)

    def is_ruled_out_with(self, recipe: Point) -> bool:
        """Whether the predictions so far show that no exact change makes that lossy one fit."""
        points = self.with_recipe(recipe, self.like)._leanest_points({})
        return all(self._is_ruled_out(recipe | point, 1) for point in points)

    def at(self, point: Point) -> Remedy | None:
        """None for a point that cannot run, or cannot be predicted. Idle changes are left out."""
        point = {key: value for key, value in point.items() if value is not None}
        try:
            spec = self.spec_of(point)
            self._known.append((point, spec, prediction := self.predict(spec)))
        except (BadInput, CannotPredict):
            self._failed.append(point)
            return None
        for key in reversed(list(point)):
            fewer = {name: value for name, value in point.items() if name != key}
            with suppress(BadInput):
                point = fewer if self.spec_of(fewer).active() == spec.active() else point
        return Remedy(point, prediction)

    def _fitting(self, point: Point) -> Remedy | None:
        found = self.at(point)
        return found if found and self._fits(found.prediction) else None

    def _fits(self, prediction: Prediction) -> bool:
        peaks = {phase: sum(parts.values()) for phase, parts in prediction.parts_by_phase.items()}
        return prediction.load <= self.most and all(peaks[x] <= self.caps[x] for x in self.caps)

    def _seconds(self, remedy: Remedy) -> float:
        """A faster value than the user's takes more memory, and must be noticeably faster."""
        is_greedy = any(remedy.point.get(lever.key) in lever.faster for lever in self.levers)
        return remedy.prediction.summary[STEP] * (_NOTICEABLE if is_greedy else 1)

    def _is_slowed(self, remedy: Remedy, by: Sequence[Lever]) -> bool:
        fastest = min(prediction.summary[STEP] for *_, prediction in self._known)
        has_moved = any(remedy.point.get(lever.key) != lever.values[0] for lever in by)
        return has_moved and remedy.prediction.summary[STEP] > _NOTICEABLE * fastest

    def _cheapest(self, fixed: Point) -> Remedy | None:
        """Each lever stays as fast as it may, given that those after it can go all the way."""
        leanest, kept = self._leanest_points(fixed), fixed
        for margin in _MARGINS:
            firsts = (self._first_open(x | kept, kept, m) for m in (margin, 1) for x in leanest)
            if (point := next((first for first in firsts if first is not None), None)) is None:
                break
            if (found := self.at(point)) and self._fits(found.prediction):
                return found
            kept = (self._settled(point, found.prediction) if found else {}) | fixed
        # A margin may have ruled out what fits.
        still_open = (point for point in reversed(leanest) if not self._is_ruled_out(point, 1))
        return next(filter(None, map(self._fitting, still_open)), None)

    def _settled(self, point: Point, missed: Prediction) -> Point:
        """The levers of the phases that did fit, which the next try leaves as they are."""
        over = {
            x
            for x, parts in missed.parts_by_phase.items()
            if sum(parts.values()) > self._limit(missed, x)
        }
        done = (x for x in self.levers if over and x.phases and over.isdisjoint(x.phases))
        is_the_host = missed.gpu and HOST_PEAK in missed.over
        return {} if is_the_host else {lever.key: point[lever.key] for lever in done}

    def _limit(self, like: Prediction, phase: str) -> float:
        limit = self.most * like.limit
        return min(limit, self.caps.get(phase, limit))

    def _first_open(self, leanest: Point, fixed: Point, margin: float) -> Point | None:
        point, is_ruled_out = dict(leanest), partial(self._is_ruled_out, margin=margin)
        for lever in (lever for lever in self.levers if lever.key not in fixed):
            open_values = (x for x in lever.values if not is_ruled_out(point | {lever.key: x}))
            if not (values := list(itertools.islice(open_values, 1))):
                return None
            point[lever.key] = values[0]
        return None if is_ruled_out(point) else point

    def _is_ruled_out(self, point: Point, margin: float) -> bool:
        changes = {key: value for key, value in point.items() if value is not None}
        places = [failed["offload"] for failed in self._failed if "offload" in failed]
        if changes in self._failed or point.get("offload") in places:  # as without DeepSpeed
            return True
        misses = (known for known in self._known if not self._fits(known[2]))
        return any(self._would_miss_too(point, margin, *known) for known in misses)

    def _would_miss_too(
        self, point: Point, margin: float, missed: Point, spec: RunSpec, before: Prediction
    ) -> bool:
        """Whether some phase would not fit, even if the further changes did all that they can."""
        if self.table["offload"].is_leaner(missed.get("offload"), point.get("offload")):
            return False  # its automatic sizes took up the room that it made
        further = {k: x for k, x in point.items() if self.table[k].is_leaner(x, missed.get(k))}
        if before.gpu and HOST_PEAK in before.over:
            takes_less = any(
                point.get(key) != missed.get(key) for key in missed if "offload" in key
            )
            is_lossy = not all(self.table[key].is_exact for key in further)
            may_help = further and (spec.offload.activations or further.get("offload") in _TO_DISK)
            return not (takes_less or is_lossy or may_help)
        if not further:
            return True
        for phase, parts in before.parts_by_phase.items():
            shares = [self.table[k].left(x, spec, before, phase) for k, x in further.items()]
            shares += [{SLACK: 0.0} if before.gpu else {}]
            left = {x: mib * math.prod(s.get(x, 1) for s in shares) for x, mib in parts.items()}
            if phase == "update" and not (
                spec.offload.activations or "offload.activations" in further
            ):
                left[ACTIVATIONS] = max(left[ACTIVATIONS], layer_inputs_mib(spec, before))
            most = self._limit(before, phase)
            if sum(left.values()) > most * (margin if sum(parts.values()) > most else 1):
                return True
        return False


def rounded(value: float) -> int:
    """Down, to three digits."""
    step = 10 ** max(0, len(str(abs(int(value)))) - 3)
    return int(value // step * step)
