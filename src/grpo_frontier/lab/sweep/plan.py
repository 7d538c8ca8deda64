"""What a sweep will try: its space, its aims, and the runs that each point stands for."""

import functools
import itertools
import random
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from omegaconf import OmegaConf

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config import unused
from grpo_frontier.lab.config.composer import BASE_CONFIG, Composer
from grpo_frontier.lab.config.inputs import (
    changed_files,
    fingerprints,
    identity,
    own_fingerprints,
    short_hash,
)
from grpo_frontier.lab.config.overrides import parse, slot
from grpo_frontier.lab.config.space import (
    Dimension,
    Point,
    as_overrides,
    check_grid,
    choice,
    grid_size,
    split,
)
from grpo_frontier.lab.results.constraints import Constraint
from grpo_frontier.lab.results.labels import name_from, slug
from grpo_frontier.lab.results.sweep import SweepRecord, Trial
from grpo_frontier.lab.sweep import named
from grpo_frontier.lab.sweep.fit.trials import budget_limits, longest_prompt, worst_case
from grpo_frontier.lab.sweep.settings import SweepSettings, check_seed_count
from grpo_frontier.records.metrics import REWARD, describe
from grpo_frontier.spec import RunSpec, distinguishing, limits
from grpo_frontier.spec.defaults import AUTOMATIC
from grpo_frontier.spec.levers import Lever, exact_levers, table
from grpo_frontier.spec.redact import expanded

DEFAULT_TRIALS = 20
_PLACES = ("output_dir", "task.path", "task.eval_path")  # moving files makes no new sweep
_KEEP = "train.keep_checkpoint"


@dataclass(frozen=True)
class Plan:
    composer: Composer
    settings: SweepSettings
    fixed: list[str]
    dimensions: list[Dimension]
    seeds: list[int]
    constraints: list[Constraint]
    worst_case: list[str] = field(default_factory=list)  # overrides for the trials of a fit
    levers: Sequence[Lever] = ()  # those of a fit that work on any device
    gpu_levers: Sequence[Lever] = ()
    grid: dict[str, Point] = field(default_factory=dict)  # the distinct points, by key
    skipped: list[str] = field(default_factory=list)  # why a search's grid leaves a point out
    data: dict[str, str] = field(default_factory=dict)  # a digest of each input file
    own_data: dict[str, str] = field(default_factory=dict)  # of those that the settings name

    @classmethod
    def make(cls, composer: Composer, settings: SweepSettings, arguments: Sequence[str]) -> Self:
        """Raises `BadInput` for whatever can be known to be wrong before a run starts."""
        overrides = [*settings.params, *arguments]
        for text in overrides:
            composer.check(text)
        fixed, dimensions = split(overrides, composer.loader)
        if composer.values(fixed)["resume"]:
            raise BadInput("resume is for one run. To continue a sweep, run its command again.")
        seeds = [] if any(parse(text).key_or_group == "seed" for text in fixed) else settings.seeds
        for dimension in [item for item in dimensions if item.key == "seed"]:
            seeds = []
            if settings.objectives and dimension.values:  # to be averaged, not searched
                check_seed_count(len(dimension.values))
                seeds = [RunSpec().with_values({"seed": seed}).seed for seed in dimension.values]
                dimensions.remove(dimension)
        if settings.compare:
            dimensions.insert(0, named.dimension(settings.compare, composer, dimensions))
        own = itertools.chain.from_iterable(settings.compare.values())
        varied = {*(d.key for d in dimensions), *(parse(text).key_or_group for text in own)}
        usual = composer.values(fixed)
        follows = usual["eval.temperature"] is None and "eval.temperature" not in varied
        is_scored = usual["task.eval_size"] != 0 and not usual["eval.only"]
        if "rollout.temperature" in varied and follows and is_scored:
            # The temperature of an evaluation alone moves its reward, so all get the same.
            fixed.append(f"eval.temperature={usual['rollout.temperature']}")
        constraints = [Constraint.parse(text) for text in settings.constraints]
        plan = cls(composer, settings, fixed, dimensions, seeds, constraints)
        if settings.sampler == "fit":
            return plan._for_fit()
        return plan._with_grid() if settings.sampler == "grid" else plan._with_checked_values()

    @functools.cached_property  # it may hold the time, as ${now:%H%M%S}
    def output_dir(self) -> Path:
        return Path(str(self.composer.values(self.fixed)["output_dir"])).expanduser()

    @property
    def pinned(self) -> frozenset[str]:
        """What a fit leaves alone: the keys and groups that the user has set, and the head."""
        return frozenset(parse(text).key_or_group for text in self.fixed) | {"head"}

    @property
    def prunes(self) -> bool:
        """A grid is asked to measure every setting, and the best may be one that learns late."""
        return self._may_prune and (self.settings.prune or self.settings.sampler != "grid")

    @property
    def _may_prune(self) -> bool:
        """A lagging reward curve says something only about an objective that is a reward."""
        aims = self.settings.maximize
        is_allowed = self.settings.prune is not False
        has_one_aim = len(self.settings.objectives) == len(aims) == 1
        return is_allowed and has_one_aim and describe(aims[0]).quantity is REWARD

    @property
    def judges_time(self) -> bool:
        names = (*self.settings.objectives, *(item.metric for item in self.constraints))
        return any(describe(name).unit == "s" for name in names)

    def overrides(self, point: Point, between: Sequence[str] = ()) -> list[str]:
        """The sweep's, then a named setting's, then the point's. The last for a key holds."""
        name, rest = self._split(point)
        own = self.settings.compare[name] if name else []
        given = [*self.fixed, *between, *own, *as_overrides(rest)]
        return list({slot(text): text for text in given}.values())

    def described(self, number: int, point: Point) -> Trial:
        """A trial with the point's name, and with the keys that its named setting stands for."""
        name, rest = self._split(point)
        if not name:
            return Trial(number, name=name_from(as_overrides(rest)), point=rest)
        own = named.as_point(self.settings.compare[name])
        own = {key: value for key, value in own.items() if key not in self.settings.tune}
        title = f"{name} {name_from(as_overrides(rest))}" if rest else name
        return Trial(number, name=title, point=own | rest, setting=name)

    def point_of(self, trial: Trial) -> Point:
        """The inverse of `described`."""
        if not trial.setting:
            return trial.point
        swept = {d.key: trial.point[d.key] for d in self.dimensions if d.key in trial.point}
        return {named.SETTING: trial.setting} | swept

    def notices(self) -> list[str]:
        """What was given for named settings or for tuning, and changes nothing."""
        notices = []
        for name, own in self.settings.compare.items():
            notices += [f"In {name}, {text}" for text in unused.overridden([*self.fixed, *own])]
            notices += [
                f"In {name}, {text}" for text in named.outweighed(own, self.fixed, self.composer)
            ]
            points = (point for point in self.grid.values() if point[named.SETTING] == name)
            specs = [self.spec(point) for point in points]
            notices += [f"In {name}, {text}" for text in unused.without_effect(own, specs)]
            if self.grid and not specs:
                notices.append(f"{name} is left out, since it is the same as an earlier setting.")
        if self.settings.tune_runs != SweepSettings().tune_runs and not self.settings.tune:
            notices.append("hydra.sweeper.tune_runs has no effect. It needs hydra.sweeper.tune.")
        return notices

    def runs(self, point: Point) -> list[list[str]]:
        """The overrides of each run that measures a point."""
        overrides = self.overrides(point, self.worst_case)
        return [[*overrides, f"seed={seed}"] for seed in self.seeds] or [overrides]

    def spec(self, point: Point) -> RunSpec:
        return self.composer.spec(self.runs(point)[0])

    def run_spec(self, overrides: Sequence[str]) -> RunSpec:
        """Unlike a single run, a sweep's keeps no last checkpoint unless the user asks for it."""
        spec = self.composer.spec(overrides)
        is_asked = self._file_sets_keep or any(parse(t).key_or_group == _KEEP for t in overrides)
        return spec if is_asked else spec.with_values({_KEEP: False})

    @functools.cached_property
    def _file_sets_keep(self) -> bool:
        name, sources = self.composer.name, self.composer.loader.get_sources()
        files = (source.load_config(name).config for source in sources if source.is_config(name))
        return name != BASE_CONFIG and OmegaConf.select(next(files), _KEEP) is not None

    def key(self, point: Point) -> str:
        return identity(self.spec(point))

    def key_if_valid(self, point: Point) -> str | None:
        try:
            return self.key(point)
        except BadInput:
            return None

    def is_lossier(self, point: Point) -> bool:
        """Whether a point is valid, and has a lossy setting that the user did not give."""
        return bool(self.key_if_valid(point)) and self.spec(point).is_lossier_than(self.spec({}))

    def matters(self, dimension: Dimension, point: Point) -> bool:
        """Whether the dimension can change the run, given the part of a point chosen so far."""
        if dimension.is_group or dimension.key in _PLACES:
            return True
        without = self._draft(point).hash()
        changed = (point | {dimension.key: value} for value in dimension.landmarks())
        return any(self._draft(other).hash() != without for other in changed)

    def essential(self, point: Point) -> Point:
        """A valid point without the keys that have no effect on it."""
        spec = self.spec(point)
        key, active = identity(spec), spec.active()
        for dimension in self.dimensions:
            idle = not (dimension.is_group or dimension.key in active or dimension.key in _PLACES)
            if idle and dimension.key in point:
                fewer = {name: value for name, value in point.items() if name != dimension.key}
                point = fewer if self.key_if_valid(fewer) == key else point
        order = [dimension.key for dimension in self.dimensions]
        return {name: point[name] for name in order if name in point} | point

    def command(self, point: Point) -> list[str]:
        """Overrides that run a point on its own."""
        return self.composer.on_base(self.overrides(point))

    def all_points(self) -> Iterator[Point]:
        """The first points of the space, as many as a grid may have."""
        keys = [dimension.key for dimension in self.dimensions]
        axes = ((item.values or ())[: limits.GRID] for item in self.dimensions)
        for values in itertools.islice(itertools.product(*axes), limits.GRID):
            yield dict(zip(keys, values, strict=True))

    @property
    def size(self) -> float:
        return grid_size(self.dimensions)

    @property
    def total(self) -> int | None:
        """The most settings that will be measured, where that is known."""
        if self.settings.sampler == "grid":
            return min(len(self.grid), self.settings.n_trials or limits.GRID)
        if self.settings.sampler == "fit":
            return self.settings.n_trials
        return int(min(self.settings.n_trials or DEFAULT_TRIALS, self.size))

    def random_point(self, rng: random.Random) -> Point:
        return {dimension.key: dimension.draw(rng) for dimension in self.dimensions}

    def examples(self) -> list[RunSpec]:
        """What the user asked for at each point of a grid, or at many points of a search."""
        rng = random.Random(0)
        points = list(self.grid.values()) or [self.random_point(rng) for _ in range(100)]
        specs = []
        for overrides in dict.fromkeys(tuple(self.overrides(point)) for point in points):
            with suppress(BadInput):
                specs.append(self.run_spec(overrides))
        return specs

    def record(self, commits: Mapping[str, str] | None = None) -> SweepRecord:
        """The sweep before any trial. Its name changes with whatever would change its results."""
        values, settings = self.composer.values(self.fixed), self._settings(self.fixed)
        default_title = "grid" if self.settings.sampler == "grid" else "search"
        from_file = self.composer.name != BASE_CONFIG
        title = self.settings.name or (self.composer.name if from_file else default_title)
        space = {dimension.key: dimension.text for dimension in self.dimensions}
        objectives, constraints = self.settings.objectives, list(map(str, self.constraints))
        sampler, digests = self.settings.sampler, list(self.own_data.values())
        chosen = distinguishing(expanded(settings))
        asked = [title, sampler, chosen, space, list(objectives.items()), constraints, self.seeds]
        how, options = [self.settings.sampler_seed, self._may_prune], self._option_digests()
        tune = self.settings.tune
        tuning = [tune, self.settings.tune_runs] if tune else []
        question = f"{slug(title)}-{short_hash([asked, how, digests, options, *tuning])[:8]}"
        indirect = [digest for name, digest in self.data.items() if name not in self.own_data]
        indirect += (commits or {}).values()
        return SweepRecord(
            name=f"{slug(title)}-{short_hash([question, indirect])[:8]}" if indirect else question,
            question=question,
            commits=dict(commits or {}),
            title=title,
            sampler=sampler,
            overrides=self.fixed,
            settings=settings,
            space=space,
            objectives=objectives,
            constraints=constraints,
            budget={k.removeprefix("budget."): v for k, v in values.items() if "budget." in k},
            seeds=self.seeds,
            data=self.data,
            started=time.time(),
            updated=time.time(),
            options=options,
            tune=tune,
            tune_runs=self.settings.tune_runs if tune else None,
        )

    def check_data(self) -> None:
        if changed := changed_files(self.data):
            raise BadInput(
                f"{changed[0]} changed while the sweep ran, so later runs would not compare with "
                "earlier ones. Put it back and run the command again to continue; or run it as it "
                "is, to start a new sweep."
            )

    def _option_digests(self) -> dict[str, str]:
        """What a swept value sets beside its own key, which may change under the same name.

        A group's option has a file that can be edited, and any key may move an `auto` default.
        """
        digests, usual = {}, self._settings(self.fixed)
        for dimension in self.dimensions:
            for point in ({dimension.key: value} for value in dimension.landmarks()):
                values = self._settings(self.overrides(point))
                moved = any(values[key] != usual[key] for key in AUTOMATIC if key not in point)
                if dimension.is_group or moved:
                    digests[as_overrides(point)[0]] = short_hash(distinguishing(expanded(values)))
        return digests

    def _split(self, point: Point) -> tuple[str | None, Point]:
        """The point's named setting, and the rest of it."""
        rest = dict(point)
        name = rest.pop(named.SETTING, None) if self.settings.compare else None
        return None if name is None else str(name), rest

    def _settings(self, overrides: Sequence[str]) -> dict[str, object]:
        values = self.composer.values(overrides)
        return {key: value for key, value in values.items() if key not in _PLACES}

    def _draft(self, point: Point) -> RunSpec:
        return self.composer.draft(self.runs(point)[0])

    def _with_grid(self) -> Self:
        check_grid(self.dimensions)
        grid: dict[str, Point] = {}
        specs, skipped = [], []
        for point in self.all_points():
            try:
                spec = self.spec(point)
                key = identity(spec)
            except BadInput as error:
                reason = f"With {' '.join(as_overrides(point))}: {error}" if point else str(error)
                if not self.settings.objectives:
                    raise BadInput(f"{reason} No run was started.") from None
                skipped.append(reason)
                continue
            specs.append(spec)
            if key not in grid:
                grid[key] = self.essential(point)
        if skipped:
            self._with_checked_values()
        return replace(self, grid=grid, skipped=skipped)._reading(specs)

    def _with_checked_values(self) -> Self:
        """A search steps around invalid combinations, but a value that is never valid is a slip."""
        rng = random.Random(0)
        specs = []
        alone: list[Point] = [{d.key: v} for d in self.dimensions for v in d.landmarks()]
        for part in alone or [{}]:
            self._draft(part)
            company = (self.random_point(rng) | part for _ in range(200))
            candidates = itertools.chain([part], company)
            valid = next((point for point in candidates if self.key_if_valid(point)), None)
            if valid is None:
                self.key(self.random_point(rng) | part)  # raises with the reason
            specs.append(self.spec(valid or part))
        return self._reading(specs)

    def _reading(self, specs: Sequence[RunSpec]) -> Self:
        data, own = (
            {name: digest for spec in specs for name, digest in of(spec).items()}
            for of in (fingerprints, own_fingerprints)
        )
        return replace(self, data=data, own_data=own)

    def _for_fit(self) -> Self:
        if self.dimensions:
            key = self.dimensions[0].key
            raise BadInput(f"fit chooses what to vary by itself. Give {key} one value.")
        spec = self.composer.spec(self.fixed)
        plan = self._reading([spec])
        try:
            longest = longest_prompt(spec)
        except BadInput as error:
            if not str(error).startswith("Cannot load model.name"):
                raise
            raise BadInput(
                f"{error} Without its files, `grpo-frontier predict` may still answer."
            ) from None
        anywhere, on_a_cpu = (
            exact_levers(table(spec, longest, gpu), self.pinned) for gpu in (True, False)
        )
        return replace(
            plan,
            dimensions=[choice(lever.key, [*lever.leaner, *lever.faster]) for lever in anywhere],
            constraints=[*self.constraints, *budget_limits(spec, self.settings.headroom)],
            worst_case=worst_case(spec, longest, self.settings.headroom),
            levers=on_a_cpu,
            gpu_levers=anywhere,
        )
