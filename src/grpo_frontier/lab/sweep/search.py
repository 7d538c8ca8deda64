"""Choosing the next trial, so that no worker is spent on an invalid or a repeated setting."""

import random
from collections.abc import Callable, Iterator
from dataclasses import replace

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
from grpo_frontier.lab.results.sweep import Trial
from grpo_frontier.lab.sweep.plan import DEFAULT_TRIALS, Plan, Settled, current
from grpo_frontier.lab.sweep.resolution import Resolution, finished
from grpo_frontier.lab.sweep.study import Study
from grpo_frontier.spec import limits

Claim = tuple[Trial, Point]


class Search:
    def __init__(
        self, plan: Plan, study: Study, choose: Callable[[Settled], Point | None] | None = None
    ) -> None:
        """`choose` gives each next point in place of the grid or the sampler."""
        self._plan, self._study, self._choose = plan, study, choose
        self._most = plan.total or limits.GRID
        # Running the command again tries each of these once more.
        self._without_result = {
            t.number for t in study.trials() if t.status != "running" and not plan.stands(t)
        }
        self.resolution = Resolution(plan) if plan.settings.resolution else None
        self._is_exhausted = False
        self.is_waiting = False  # whether any process had a trial in hand when `next` last looked

    def settled(self, trials: list[Trial]) -> Settled:
        """Without those that are to run again, or to get another seed."""
        wanted, is_part = self._wanted(trials), bool(self._plan.settings.only)
        return {
            trial.key: trial
            for trial in current(trials)
            if not self._is_owed(trial)
            and not (trial.status == "ok" and len(trial.runs) < wanted.get(trial.key, 0))
            and not (is_part and trial.key not in self._plan.grid)
        }

    def next(self) -> Claim | None:
        """A trial for this process to run. None if there is none, or none until others finish."""
        while True:
            trials = self._study.trials()
            settled = self.settled(trials)
            self.is_waiting = any(trial.status == "running" for trial in settled.values())
            if len(settled) >= self._most:
                return None
            if (point := self._determined(trials, settled)) is not None:
                claim = self._claim_given(point)
            elif self._plan.settings.is_search and not self._is_exhausted:
                claim = self._claim_sampled(len(trials))
            else:
                return None
            if claim:
                return claim

    def _wanted(self, trials: list[Trial]) -> dict[str | None, int]:
        return self.resolution.wanted(trials) if self.resolution else {}

    def _is_owed(self, trial: Trial) -> bool:
        is_open = trial.status == "interrupted" or trial.number in self._without_result
        return is_open and trial.number not in self._study.mine

    def _determined(self, trials: list[Trial], settled: Settled) -> Point | None:
        """The next point, where it is not the sampler's to choose."""
        plan = self._plan
        if self._choose:
            return self._choose(settled)
        if plan.settings.sampler == "grid":
            # The control takes over the baseline's tuning runs, so it waits until they are made.
            first, wanted = next(iter(plan.settings.compare), None), self._wanted(trials)
            waits = any(t.status == "running" and t.setting == first and not t.runs for t in trials)
            left = (key for key in plan.grid if key not in settled)
            ready = (key for key in left if not (waits and plan.is_control(plan.grid[key])))
            key = min(ready, key=lambda key: wanted.get(key, 0), default=None)
            return plan.grid[key] if key else None
        owed = ((plan.point_of(t), t.key) for t in current(trials) if self._is_owed(t))
        return next((point for point, key in owed if plan.key_if_valid(point) == key), None)

    def _claim_given(self, point: Point) -> Claim | None:
        handle = self._study.ask(PartialFixedSampler(point, RandomSampler()))
        for dimension in self._plan.dimensions:
            # A fit's levers depend on the device and on each other, so it may take other values.
            if dimension.key in point and not (
                self._choose and point[dimension.key] not in dimension.landmarks()
            ):
                self._study.database.patiently(_suggest, handle, dimension)
        return self._claim(handle.number, point)

    def _claim_sampled(self, position: int) -> Claim | None:
        """Ask the sampler for groups first, and then for each key that those leave an effect."""
        plan, handle = self._plan, self._study.ask(self._sampler(position))
        point: Point = {}
        left = sorted(plan.dimensions, key=lambda dimension: not dimension.is_group)
        while dimension := next((item for item in left if plan.matters(item, point)), None):
            point[dimension.key] = self._study.database.patiently(_suggest, handle, dimension)
            left.remove(dimension)
        if claim := self._claim(handle.number, point):
            return claim
        # Left alone, a sampler that has converged would go on suggesting the same point.
        tried = {*self.settled(self._study.trials()), None}
        for other in self._near(point, random.Random(handle.number)):
            if plan.key_if_valid(other) not in tried:
                return self._claim_given(plan.essential(other))
        self._is_exhausted = True
        return None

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

    def _claim(self, number: int, point: Point) -> Claim | None:
        """Write the trial's setting into the study, and only then read the other trials.

        Of two processes that choose the same setting at once, at least one then sees the other, and
        gives way. If both do, the setting is free again.
        """
        plan, study = self._plan, self._study
        try:
            point = plan.essential(point)
        except BadInput as error:
            invalid = replace(plan.described(number, point), status="invalid", message=str(error))
            study.tell(invalid, {})
            return None
        trial = plan.described(number, point)
        trial = replace(trial, key=plan.key(point), overrides=plan.command(point))
        study.note(trial)
        trials = [other for other in study.trials() if other.number != number]
        others = self.settled(trials)
        if trial.key in others or len(others) >= self._most:
            study.tell(replace(trial, status="duplicate"), {})
            return None
        if self.resolution and (done := finished(trials).get(trial.key)):
            trial = replace(trial, tuned=done.tuned, tuning=done.tuning, at_edge=done.at_edge)
        return replace(
            trial, seeds=plan.seeds_of(point, self._wanted(trials).get(trial.key))
        ), point

    def _near(self, point: Point, rng: random.Random) -> Iterator[Point]:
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
