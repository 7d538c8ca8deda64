"""What a sweep says as it starts: what it will do, and what it was given in vain."""

from collections.abc import Iterator

from grpo_frontier.lab.config import unused
from grpo_frontier.lab.console.terminal import note, say
from grpo_frontier.lab.report.wording import count
from grpo_frontier.lab.sweep import named, tuning
from grpo_frontier.lab.sweep.archive import Archive
from grpo_frontier.lab.sweep.fit.strategy import MOST_TRIALS
from grpo_frontier.lab.sweep.plan import Plan
from grpo_frontier.lab.sweep.settings import SweepSettings


def show(plan: Plan, archive: Archive, done: int, forecast: str | None) -> None:
    for notice in (*archive.changes, *_without_effect(plan), *in_named_settings(plan)):
        note(notice)
    if plan.skipped:
        note(f"{len(plan.skipped)} invalid combinations are left out. {plan.skipped[0]}")
    what = f"{plan.total} setting{'' if plan.total == 1 else 's'}"
    what = what if plan.total else f"up to {MOST_TRIALS} worst-case trials, chosen by prediction,"
    seeds = f" × {len(plan.seeds)} seeds" if plan.seeds[1:] and not plan.settings.resolution else ""
    say(f"Sweeping {what}{seeds} in {archive.path}")
    if repeats := plan.grid and int(plan.size) - (plan.planned or len(plan.grid)) - len(
        plan.skipped
    ):
        say(f"{repeats} more would only repeat one of them.")
    if done:
        say(f"{done} already done. To measure afresh, add hydra.sweeper.name=<a new name>.")
    if keys := plan.settings.tune:
        tuned_on = tuning.seeds(plan)
        say(
            f"Each setting is first tuned for {tuning.SCORE}, over at most "
            f"{plan.settings.tune_runs} values of {' and as many of '.join(keys)}. Each value runs "
            f"on {count(len(tuned_on), 'seed')} of its own, from {tuned_on[0]}."
        )
    if resolution := plan.settings.resolution:
        fewest, most, settings = len(plan.seeds), plan.settings.max_seeds, len(plan.grid)
        say(
            f"Each setting gets seeds until its reward against the baseline is known to "
            f"± {resolution:g} or is clearly worse. hydra.sweeper.max_seeds allows {most}, so this "
            f"takes {fewest * settings} to {most * settings} runs{', besides tuning' * bool(keys)}."
        )
        if not any(spec.eval.every for spec in plan.examples):
            note("Set eval.every to compare the whole held-out curves too.")
    if forecast:
        note(forecast)


def _without_effect(plan: Plan) -> Iterator[str]:
    settings, is_fit = plan.settings, plan.settings.sampler == "fit"
    swept = [] if is_fit else [f"{d.key}={d.text}" for d in plan.dimensions]
    yield from unused.without_effect([*plan.composer.on_base(plan.fixed), *swept], plan.examples)
    has_budget = any(spec.budget.device_gib or spec.budget.host_gib for spec in plan.examples)
    needs = {
        "prune": (settings.prunes or not settings.prune, "one objective, to maximize a reward"),
        "seeds": (
            plan.seeds[: len(settings.seeds)] == settings.seeds,
            "a sweep that does not set seed as well",
        ),
        "headroom": (is_fit, "-cn fit"),
        "skip_predicted": (
            has_budget and not is_fit,
            "a memory budget, and a sweep other than fit",
        ),
        "sampler_seed": (settings.is_search, "a sampler that draws. For the runs' seed, set seed"),
        "max_seeds": (settings.resolution, "hydra.sweeper.resolution"),
    } | dict.fromkeys(("tune_runs", "tune_seeds", "untuned"), (settings.tune, "hydra.sweeper.tune"))
    for key, (is_met, need) in needs.items():
        if not is_met and getattr(settings, key) != getattr(SweepSettings(), key):
            yield f"hydra.sweeper.{key} has no effect. It needs {need}."


def in_named_settings(plan: Plan) -> Iterator[str]:
    for name, own in plan.settings.compare.items():
        if plan.settings.only and name not in plan.settings.only:
            continue
        specs = [plan.spec(point) for point in plan.grid.values() if point[named.SETTING] == name]
        notices = unused.overridden([*plan.fixed, *own])
        notices += unused.outweighed(plan.composer, own, plan.fixed)
        yield from (f"In {name}, {text}" for text in notices + unused.without_effect(own, specs))
        if plan.grid and not specs:
            yield f"{name} is left out, since it is the same as an earlier setting."
