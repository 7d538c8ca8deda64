"""Choosing the next trial, so that no worker is spent on an invalid or a repeated setting."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace

import optuna
from optuna.distributions import CategoricalDistribution, IntDistribution
from optuna.samplers import (
    BaseSampler,
    NSGAIISampler,
    PartialFixedSampler,
    RandomSampler,
    TPESampler,
)

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.inputs import short_hash
from grpo_frontier.lab.config.space import Dimension, Point, Value
from grpo_frontier.lab.results.sweep import JOB_TIMEOUT, PREDICTED, Trial
from grpo_frontier.lab.sweep.fit.strategy import MOST_TRIALS
from grpo_frontier.lab.sweep.plan import DEFAULT_TRIALS, Plan
from grpo_frontier.lab.sweep.predictions import TrialPredictions
from grpo_frontier.lab.sweep.study import Study
from grpo_frontier.spec import limits

_NO_RUN = ("invalid", "duplicate")


@dataclass(frozen=True)
class Claim:
    handle: optuna.Trial
    trial: Trial
    point: Point


def current(trials: list[Trial]) -> list[Trial]:
    """For each setting that was given a worker, its latest trial."""
    latest = {t.key: t for t in trials if t.key and t.status not in _NO_RUN}
    return sorted(latest.values(), key=lambda trial: trial.number)


class Search:
    def __init__(
        self, plan: Plan, study: Study, predictions: TrialPredictions | None = None
    ) -> None:
        self._plan, self._study = plan, study
        self._predictions = predictions or TrialPredictions(plan, True, lambda note: None)
        self._mine: set[int] = set()
        # These lack a result. Running the command again tries them again, once.
        self._unmeasured = {
            trial.number
            for trial in study.trials()
            if trial.status in ("crashed", PREDICTED)
            or trial.message == JOB_TIMEOUT
            or (trial.pruned and not plan.prunes)
        }
        self._exhausted = False

    def settled(self, trials: list[Trial]) -> dict[str | None, Trial]:
        """The trials, by key, that are done or in hand and must not be run again."""
        return {trial.key: trial for trial in current(trials) if not self._is_owed(trial)}

    def next(self) -> Claim | None:
        """A trial for this process to run. None if there is none, or none until others finish."""
        while True:
            trials = self._study.trials()
            settled = self.settled(trials)
            if len(settled) >= (self._plan.total or limits.GRID):
                return None
            point = self._determined(trials, settled)
            if point is None:
                if self._plan.settings.sampler in ("grid", "fit") or self._exhausted:
                    return None
                handle, point = self._sample(trials)
                if claim := self._claim(handle, point):
                    return claim
                # Left alone, a sampler that has converged would go on suggesting the same point.
                point = self._untried_near(point, random.Random(handle.number))
                if point is None:
                    self._exhausted = True
                    return None
            if claim := self._claim(self._ask_for(point), point):
                return claim

    def _is_owed(self, trial: Trial) -> bool:
        if trial.number in self._mine:
            return False
        return trial.status == "interrupted" or trial.number in self._unmeasured

    def _determined(self, trials: list[Trial], settled: dict[str | None, Trial]) -> Point | None:
        """The next point, where it is not the sampler's to choose."""
        plan = self._plan
        if plan.settings.sampler == "grid":
            return next((point for key, point in plan.grid.items() if key not in settled), None)
        if plan.settings.sampler == "fit":
            return self._predictions.next_of_fit(settled) if len(settled) < MOST_TRIALS else None
        owed = (trial for trial in current(trials) if self._is_owed(trial))
        points = ((plan.point_of(trial), trial.key) for trial in owed)
        return next((point for point, key in points if plan.key_if_valid(point) == key), None)

    def _sample(self, trials: list[Trial]) -> tuple[optuna.Trial, Point]:
        """Ask the sampler for groups first, and then for each key that those leave an effect."""
        self._study.optuna.sampler = self._sampler(len(trials))
        handle = self._study.optuna.ask()
        point: Point = {}
        left = sorted(self._plan.dimensions, key=lambda dimension: not dimension.is_group)
        while dimension := next((item for item in left if self._plan.matters(item, point)), None):
            point[dimension.key] = _suggest(handle, dimension)
            left.remove(dimension)
        return handle, point

    def _sampler(self, position: int) -> BaseSampler:
        """Seeded by the study's length, so that a restart or a second process draws afresh."""
        settings = self._plan.settings
        total = settings.n_trials or DEFAULT_TRIALS
        seed = int(short_hash([settings.sampler_seed, position])[:8], 16)
        if settings.sampler == "tpe":
            return TPESampler(seed=seed, n_startup_trials=min(10, max(3, total // 3)))
        if settings.sampler == "nsga2":
            return NSGAIISampler(seed=seed, population_size=min(50, max(4, total // 5)))
        return RandomSampler(seed=seed)

    def _ask_for(self, point: Point) -> optuna.Trial:
        self._study.optuna.sampler = PartialFixedSampler(point, RandomSampler())
        dimensions = [item for item in self._plan.dimensions if item.key in point]
        return self._study.optuna.ask({item.key: item.distribution for item in dimensions})

    def _claim(self, handle: optuna.Trial, point: Point) -> Claim | None:
        trial = self._plan.described(handle.number, point)
        try:
            point = self._plan.essential(point)
            key, command = self._plan.key(point), self._plan.command(point)
            trial = replace(self._plan.described(handle.number, point), key=key, overrides=command)
        except BadInput as error:
            self._study.tell(handle, replace(trial, status="invalid", message=str(error)), {})
            return None
        earlier = self._study.claim(handle, trial)
        if earlier is None:
            return None
        settled = self.settled(earlier)
        if trial.key in settled or len(settled) >= (self._plan.total or limits.GRID):
            self._study.tell(handle, replace(trial, status="duplicate"), {})
            return None
        self._mine.add(trial.number)
        return Claim(handle, trial, point)

    def _untried_near(self, point: Point, rng: random.Random) -> Point | None:
        tried = {*self.settled(self._study.trials()), None}
        for candidate in self._candidates(point, rng):
            if self._plan.key_if_valid(candidate) not in tried:
                return self._plan.essential(candidate)
        return None

    def _candidates(self, point: Point, rng: random.Random) -> Iterator[Point]:
        """One key changed; then anything; then, in a space small enough, everything."""
        plan = self._plan
        for dimension in rng.choices(plan.dimensions, k=20) if plan.dimensions else ():
            yield plan.random_point(rng) | point | {dimension.key: dimension.draw(rng)}
        yield from (plan.random_point(rng) for _ in range(200 if plan.size > 200 else 20))
        yield from plan.all_points()


def _suggest(handle: optuna.Trial, dimension: Dimension) -> Value:
    key, shape = dimension.key, dimension.distribution
    if isinstance(shape, CategoricalDistribution):
        return handle.suggest_categorical(key, shape.choices)
    if isinstance(shape, IntDistribution):
        return handle.suggest_int(key, shape.low, shape.high, step=shape.step, log=shape.log)
    return handle.suggest_float(key, shape.low, shape.high, log=shape.log)
