"""From a command line to a plan. What can be known to be wrong is refused before a run starts."""

import itertools
import random
from collections.abc import Sequence
from dataclasses import replace

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.lab.config.inputs import fingerprints, identity, own_fingerprints
from grpo_frontier.lab.config.overrides import keys_of
from grpo_frontier.lab.config.space import Point, as_overrides, check_grid, split
from grpo_frontier.lab.report import hparams
from grpo_frontier.lab.results.constraints import Constraint
from grpo_frontier.lab.sweep import named, resolution, tuning
from grpo_frontier.lab.sweep.fit.plan import FitPlan
from grpo_frontier.lab.sweep.plan import Plan
from grpo_frontier.lab.sweep.settings import FEWEST_SEEDS, SweepSettings, check_seed_count
from grpo_frontier.spec import RunSpec


def make_plan(composer: Composer, settings: SweepSettings, arguments: Sequence[str]) -> Plan:
    overrides = [*settings.params, *arguments]
    for text in overrides:
        composer.check(text)
    fixed, dimensions = split(overrides, composer.loader)
    usual = composer.values(fixed)
    if usual["resume"]:
        raise BadInput("resume is for one run. To continue a sweep, run its command again.")
    has_seed = "seed" in keys_of(overrides)
    seeds = [] if has_seed else settings.seeds
    swept = next((item for item in dimensions if item.key == "seed"), None)
    is_averaged = settings.objectives or settings.resolution or settings.control
    if is_averaged and swept and swept.values:
        check_seed_count(len(swept.values))
        seeds = [RunSpec().with_values({"seed": seed}).seed for seed in swept.values]
        dimensions.remove(swept)
    if settings.resolution and (seeds or not has_seed):
        spare = [seed for seed in range(FEWEST_SEEDS) if seed not in seeds]
        seeds = [*seeds, *spare][: max(len(seeds), FEWEST_SEEDS)]
    if (settings.resolution or settings.control) and not seeds:
        raise BadInput(
            f"hydra.sweeper.{'resolution' if settings.resolution else 'control'} needs several "
            "seeds. Name them in hydra.sweeper.seeds, and leave out seed."
        )
    if settings.compare:
        dimensions.insert(0, named.dimension(settings.compare, composer, dimensions))
    own = itertools.chain.from_iterable(settings.compare.values())
    varied = {*(d.key for d in dimensions), *keys_of(own)}
    is_sampled = usual["task.eval_size"] != 0 and usual["eval.temperature"] != 0
    for key in ("temperature", "top_p") if is_sampled and not usual["eval.only"] else ():
        # How an evaluation samples alone moves its reward, so all settings get the same.
        if (
            f"rollout.{key}" in varied
            and f"eval.{key}" not in varied
            and usual[f"eval.{key}"] is None
        ):
            fixed.append(f"eval.{key}={usual[f'rollout.{key}']}")
    constraints = [Constraint.parse(text) for text in settings.constraints]
    plan = Plan(composer, settings, fixed, dimensions, seeds, constraints)
    plan = _with_grid(plan) if settings.sampler == "grid" else _reading(plan, _each_value(plan))
    tuning.check(plan)
    plan = _with_baseline(plan) if settings.resolution or settings.only else plan
    if settings.resolution:
        resolution.check(plan)
    return FitPlan.of(plan) if settings.sampler == "fit" else plan


def _with_grid(plan: Plan) -> Plan:
    check_grid(plan.dimensions)
    grid: dict[str, Point] = {}
    specs, skipped = [], []
    for point in plan.all_points():
        try:
            spec = plan.spec(point)
            key = identity(spec)
        except BadInput as error:
            reason = f"With {' '.join(as_overrides(point))}: {error}" if point else str(error)
            if not plan.settings.objectives:
                raise BadInput(f"{reason} No run was started.") from None
            skipped.append(reason)
            continue
        specs.append(spec)
        if key not in grid:
            grid[key] = plan.essential(point)
    if skipped:
        _each_value(plan)
    return _reading(replace(plan, grid=grid, skipped=skipped), specs)


def _with_baseline(plan: Plan) -> Plan:
    """With its baseline, and the part of the grid that `only` leaves beside it."""
    first, only = next(iter(plan.settings.compare), None), plan.settings.only

    def place(key: str) -> tuple[int, ...]:
        point = plan.grid[key]
        return hparams.as_baseline(plan.spec(point), point.get(named.SETTING) == first)

    baseline = min(plan.grid, key=place)
    grid = {
        key: point
        for key, point in plan.grid.items()
        if key == baseline or not only or point[named.SETTING] in only
    }
    return replace(plan, grid=grid, baseline=baseline, planned=len(plan.grid))


def _each_value(plan: Plan) -> list[RunSpec]:
    """A valid run with each swept value. A value that is valid in no combination is refused."""
    rng = random.Random(0)
    specs = []
    alone: list[Point] = [{d.key: v} for d in plan.dimensions for v in d.landmarks()]
    for part in alone or [{}]:
        plan.draft(part)
        company = (plan.random_point(rng) | part for _ in range(200))
        valid = next((p for p in itertools.chain([part], company) if plan.key_if_valid(p)), None)
        if valid is None:
            plan.key(plan.random_point(rng) | part)  # raises with the reason
        specs.append(plan.spec(valid or part))
    return specs


def _reading(plan: Plan, specs: Sequence[RunSpec]) -> Plan:
    """The plan with the digests of the files that these runs read."""
    data, own = (
        {name: digest for spec in specs for name, digest in of(spec).items()}
        for of in (fingerprints, own_fingerprints)
    )
    return replace(plan, data=data, own_data=own)
