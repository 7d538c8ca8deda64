"""`hydra.sweeper.tune`: finding a setting's best values, in runs that are never reported."""

import itertools
from collections.abc import Callable, Generator

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config import unused
from grpo_frontier.lab.config.overrides import KEYS, written
from grpo_frontier.lab.config.space import Point
from grpo_frontier.lab.results.sweep import CONTROL
from grpo_frontier.lab.sweep import ladder, named
from grpo_frontier.lab.sweep.ladder import Outcome
from grpo_frontier.lab.sweep.plan import Plan
from grpo_frontier.spec import RunSpec, flatten

SCORE = "reward/area"
_FIRST_SEED = 10_000  # apart from the usual ones, so that adding a seed repeats no tuning run
_NOT_NEEDED = {
    "task.eval_size": 0,
    "probe.every": 0,
    "train.save_model": False,
    "train.checkpoint_every": 0,
    "train.keep_checkpoint": False,
}


def tune(
    plan: Plan, point: Point, run: Callable[[Point], Generator[None, None, Outcome]]
) -> Generator[None, None, tuple[Point, list[str]]]:
    """Each tuned key's chosen value, and the keys for which it is the best and at an edge.

    Each step follows from the results before it. So a sweep that is continued takes the same steps
    again, and finds their runs finished.
    """
    spec = plan.spec(point)
    flat = flatten(spec.to_dict())
    values = {key: flat[key] for key in _keys(plan, point) if not _obstacle(key, spec)}
    tried: dict[int, Outcome] = {}
    at_edge = []
    for key, start in list(values.items()):
        tried = {0: tried[ladder.chosen(tried)]} if tried else {}  # as the last key chose
        runs = 0
        while runs < plan.settings.tune_runs and (rung := ladder.next_rung(tried)) is not None:
            tried[rung] = yield from run(values | {key: ladder.value_at(start, rung)})
            runs += tried[rung].status != "invalid"
        values[key] = ladder.value_at(start, chosen := ladder.chosen(tried))
        if chosen == ladder.best(tried) and chosen in (min(tried), max(tried)):
            at_edge.append(key)
    return values, at_edge


def overrides(plan: Plan, point: Point, values: Point, seed: int) -> list[str]:
    """Of a run that tries these values. It is spared everything but its training."""
    spec = plan.spec(point)
    usual = {k: v for k, v in flatten(RunSpec().to_dict()).items() if k.startswith("eval.")}
    wanted = usual | _NOT_NEEDED
    if not spec.task.reserves_held_out:  # it would train on them, and so choose by them
        del wanted["task.eval_size"]
    flat = flatten(spec.to_dict())
    changes = {key: value for key, value in wanted.items() if flat[key] != value}
    return plan.overrides(point | values | changes | {"seed": seed})


def check(plan: Plan) -> None:
    """Refuse a key that can be tuned in none of the settings, or that one of them starts at 0."""
    specs = plan.examples if plan.settings.tune else []
    if plan.grid and plan.settings.untuned:
        specs = [plan.spec(point) for point in plan.grid.values() if _keys(plan, point)]
    if any(spec.eval.only for spec in specs):
        raise BadInput(
            "hydra.sweeper.tune chooses by training reward, and eval.only=true does not train. "
            "Sweep the key instead."
        )
    for key in plan.settings.tune:
        refusal = f"hydra.sweeper.tune names {key}"
        if key not in KEYS:
            raise BadInput(f"{refusal}, which is not a key. {plan.composer.key_hint(key)}")
        if any(dimension.key == key for dimension in plan.dimensions):
            raise BadInput(f"{refusal}, which is also swept. Either sweep it or tune it.")
        if key == "seed" or key.startswith(("budget.", "probe.", "eval.")) or key in _NOT_NEEDED:
            raise BadInput(f"{refusal}, which is no setting of the training. Leave it out.")
        used = [spec for spec in specs if not unused.without_effect([f"{key}=1"], [spec])]
        for spec in used or specs[:1]:
            if obstacle := _obstacle(key, spec):
                raise BadInput(f"{refusal}, but {obstacle}")


def seeds(plan: Plan) -> list[int]:
    """They are the same for every setting, and the sweep reports none of them."""
    swept = next((item.values or () for item in plan.dimensions if item.key == "seed"), ())
    control = plan.seeds_of({named.SETTING: CONTROL}, plan.settings.max_seeds)
    taken = {*plan.seeds, *control, plan.composer.values(plan.fixed)["seed"]}
    free = (n for n in itertools.count(_FIRST_SEED) if n not in taken and n not in swept)
    return list(itertools.islice(free, plan.settings.tune_seeds))


def _keys(plan: Plan, point: Point) -> list[str]:
    name = next(iter(plan.settings.compare)) if plan.is_control(point) else point.get(named.SETTING)
    return [] if name in plan.settings.untuned else plan.settings.tune


def _obstacle(key: str, spec: RunSpec) -> str | None:
    """Why this run's value of the key cannot be tuned."""
    value = flatten(spec.to_dict())[key]
    if idle := unused.without_effect([written(key, value)], [spec]):
        return idle[0]
    if type(value) not in (int, float) or value <= 0:
        return (
            f"{written(key, value)} is not a positive number. Tuning multiplies and divides the "
            "value that a setting has, so give it one to start from, or sweep the key instead."
        )
    return None
