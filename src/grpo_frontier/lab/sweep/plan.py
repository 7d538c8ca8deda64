"""A sweep's space, and the runs that each point of it stands for."""

import functools
import itertools
import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from omegaconf import Container, OmegaConf

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.composer import BASE_CONFIG, Composer
from grpo_frontier.lab.config.inputs import changed_files, identity
from grpo_frontier.lab.config.overrides import keys_of, last_of_each
from grpo_frontier.lab.config.space import Dimension, Point, as_overrides, grid_size
from grpo_frontier.lab.results.constraints import Constraint
from grpo_frontier.lab.results.labels import name_from
from grpo_frontier.lab.results.sweep import CONTROL, Trial, is_measured
from grpo_frontier.lab.results.trials import judged
from grpo_frontier.lab.sweep import named
from grpo_frontier.lab.sweep.settings import SweepSettings
from grpo_frontier.records import RunResult
from grpo_frontier.spec import RECORD_KEYS, RunSpec, limits

DEFAULT_TRIALS = 20
PATHS = (*RECORD_KEYS, "task.path", "task.eval_path")  # moving files makes no new sweep
_KEEP = "train.keep_checkpoint"
_APART = 1000  # a control's seeds from the others

Settled = dict[str | None, Trial]  # by key, the trials that are done or in hand


def current(trials: Sequence[Trial], so_far: bool = False) -> list[Trial]:
    """For each setting that was given a worker, its latest trial. With `so_far`, its result stands
    while it is given another seed, and it keeps the place of its first trial."""
    latest: Settled = {}
    for trial in (t for t in trials if t.key and t.status not in ("invalid", "duplicate")):
        has_result = so_far and latest.get(trial.key, trial).status == "ok"
        if not (has_result and trial.status in ("running", "interrupted")):
            latest[trial.key] = trial
    return sorted(latest.values(), key=lambda trial: 0 if so_far else trial.number)


@dataclass(frozen=True)
class Plan:
    composer: Composer
    settings: SweepSettings
    fixed: list[str]
    dimensions: list[Dimension]
    seeds: list[int]
    constraints: list[Constraint]
    grid: dict[str, Point] = field(default_factory=dict)  # the distinct points, by key
    skipped: list[str] = field(default_factory=list)  # why a grid with objectives omits a point
    data: dict[str, str] = field(default_factory=dict)  # a digest of each input file
    own_data: dict[str, str] = field(default_factory=dict)  # of those that the settings name
    baseline: str | None = None  # its key, where a resolution or a part of the grid needs it
    planned: int = 0  # the grid's size then, before hydra.sweeper.only
    keeps_weights: ClassVar[bool] = True  # whether the runs' models and checkpoints are of use

    @functools.cached_property  # it may hold the time, as ${now:%H%M%S}
    def output_dir(self) -> Path:
        return Path(str(self.composer.values(self.fixed)["output_dir"])).expanduser()

    @property
    def size(self) -> float:
        return grid_size(self.dimensions)

    @property
    def total(self) -> int | None:
        """The most settings that will be measured, where that is known."""
        if self.settings.sampler == "grid":
            return min(len(self.grid), self.settings.n_trials or limits.GRID)
        if self.settings.is_search:
            return int(min(self.settings.n_trials or DEFAULT_TRIALS, self.size))
        return self.settings.n_trials

    @property
    def metrics(self) -> list[str]:
        """Those that the objectives and the constraints name."""
        return [*self.settings.objectives, *(item.metric for item in self.constraints)]

    def all_points(self) -> Iterator[Point]:
        """The first points of the space, as many as a grid may have."""
        keys = [dimension.key for dimension in self.dimensions]
        axes = ((item.values or ())[: limits.GRID] for item in self.dimensions)
        for values in itertools.islice(itertools.product(*axes), limits.GRID):
            yield dict(zip(keys, values, strict=True))

    def random_point(self, rng: random.Random) -> Point:
        return {dimension.key: dimension.draw(rng) for dimension in self.dimensions}

    @functools.cached_property
    def examples(self) -> list[RunSpec]:
        """What the user asked for at each point of a grid, or at many points of a search."""
        rng = random.Random(0)
        points = list(self.grid.values()) or [self.random_point(rng) for _ in range(100)]
        specs = []
        for overrides in dict.fromkeys(tuple(self.overrides(point)) for point in points):
            with suppress(BadInput):
                specs.append(self.run_spec(overrides))
        return specs

    def overrides(self, point: Point, between: Sequence[str] = ()) -> list[str]:
        """The sweep's, then a named setting's, then the point's. The last for a key holds."""
        _, own, rest = self._split(point)
        return last_of_each([*self.fixed, *between, *own, *as_overrides(rest)])

    def command(self, point: Point) -> list[str]:
        """Overrides that run a point on its own."""
        return self.composer.on_base(self.overrides(point))

    def seeds_of(self, point: Point, count: int | None = None) -> list[int]:
        """The sweep's own seeds, and after them the lowest others, up to `count`."""
        others = (seed for seed in itertools.count() if seed not in self.seeds)
        seeds = list(
            itertools.islice(itertools.chain(self.seeds, others), count or len(self.seeds))
        )
        if not self.is_control(point):
            return seeds
        highest = max(*self.seeds, self.settings.max_seeds - 1)
        return [seed + _APART * (1 + highest // _APART) for seed in seeds]

    def runs(
        self, point: Point, between: Sequence[str] = (), count: int | None = None
    ) -> list[list[str]]:
        """The overrides of each run that measures a point."""
        overrides = self.overrides(point, between)
        return [[*overrides, f"seed={s}"] for s in self.seeds_of(point, count)] or [overrides]

    def is_control(self, point: Point) -> bool:
        return self.settings.control and point.get(named.SETTING) == CONTROL

    def spec(self, point: Point) -> RunSpec:
        return self.composer.spec(self.runs(point)[0])

    def run_spec(self, overrides: Sequence[str]) -> RunSpec:
        """Unlike a single run, a sweep's keeps no last checkpoint unless the user asks for it."""
        spec = self.composer.spec(overrides)
        is_asked = self.file_sets(_KEEP) or _KEEP in keys_of(overrides)
        return spec if is_asked else spec.with_values({_KEEP: False})

    def file_sets(self, key: str) -> bool:
        return self.composer.name != BASE_CONFIG and OmegaConf.select(self._file, key) is not None

    def key(self, point: Point) -> str:
        return identity(self.spec(point))

    def key_if_valid(self, point: Point) -> str | None:
        try:
            return self.key(point)
        except BadInput:
            return None

    def draft(self, point: Point) -> RunSpec:
        return self.composer.draft(self.runs(point)[0])

    def matters(self, dimension: Dimension, point: Point) -> bool:
        """Whether the dimension can change the run, given the part of a point chosen so far."""
        if dimension.is_group or dimension.key in PATHS:
            return True
        without = self.draft(point).hash()
        changed = (point | {dimension.key: value} for value in dimension.landmarks())
        return any(self.draft(other).hash() != without for other in changed)

    def essential(self, point: Point) -> Point:
        """The point without the keys that have no effect on it. Raises `BadInput` if invalid."""
        spec = self.spec(point)
        key, active = identity(spec), spec.active()
        for dimension in self.dimensions:
            idle = not (dimension.is_group or dimension.key in active or dimension.key in PATHS)
            if idle and dimension.key in point:
                fewer = {name: value for name, value in point.items() if name != dimension.key}
                point = fewer if self.key_if_valid(fewer) == key else point
        order = [dimension.key for dimension in self.dimensions]
        return {name: point[name] for name in order if name in point} | point

    def described(self, number: int, point: Point) -> Trial:
        """A trial with the point's name, and with the keys that its named setting stands for."""
        name, own, rest = self._split(point)
        title = name_from(as_overrides(rest))
        if name:
            title = f"{name} {title}" if rest else name
        given = {k: v for k, v in named.as_point(own).items() if k not in self.settings.tune}
        return Trial(number, name=title, point=given | rest, setting=name)

    def point_of(self, trial: Trial) -> Point:
        """The inverse of `described`."""
        swept = {d.key: trial.point[d.key] for d in self.dimensions if d.key in trial.point}
        return {named.SETTING: trial.setting} | swept if trial.setting else swept

    def judged(self, trial: Trial, results: Sequence[RunResult]) -> Trial:
        return judged(trial, results, self.settings.objectives, self.constraints)

    def stands(self, trial: Trial) -> bool:
        """Whether the trial has a result that running the command again accepts."""
        return is_measured(trial) or (trial.pruned and self.settings.prunes)

    def check_data(self) -> None:
        if changed := changed_files(self.data):
            raise BadInput(
                f"{changed[0]} changed while the sweep ran, so later runs would not compare with "
                "earlier ones. Put it back and run the command again to continue; or run it as it "
                "is, to start a new sweep."
            )

    def _split(self, point: Point) -> tuple[str | None, list[str], Point]:
        """The point's named setting, that setting's overrides, and the rest of the point."""
        rest = dict(point)
        name = rest.pop(named.SETTING, None) if self.settings.compare else None
        if name is None:
            return None, [], rest
        return str(name), self.settings.compare[str(name)], rest

    @functools.cached_property
    def _file(self) -> Container:
        name, sources = self.composer.name, self.composer.loader.get_sources()
        return next(source.load_config(name).config for source in sources if source.is_config(name))
