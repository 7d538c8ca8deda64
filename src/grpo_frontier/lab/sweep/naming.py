"""A sweep's record before any trial, under a name that changes with whatever changes results."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from grpo_frontier.lab.config import hub
from grpo_frontier.lab.config.composer import BASE_CONFIG
from grpo_frontier.lab.config.inputs import short_hash
from grpo_frontier.lab.config.space import as_overrides
from grpo_frontier.lab.results.labels import slug
from grpo_frontier.lab.results.sweep import SweepRecord
from grpo_frontier.lab.sweep.archive import Archive
from grpo_frontier.lab.sweep.plan import PATHS, Plan
from grpo_frontier.lab.sweep.settings import SweepSettings
from grpo_frontier.spec import distinguishing
from grpo_frontier.spec.defaults import AUTOMATIC, DEVICE_KEYS
from grpo_frontier.spec.redact import expanded


def first_record(plan: Plan) -> SweepRecord:
    """Stored sweeps are found by their names, so what is hashed here must keep its form."""
    sweeper, settings = plan.settings, _settings(plan, plan.fixed)
    default_title = "grid" if sweeper.sampler == "grid" else "search"
    from_file = plan.composer.name != BASE_CONFIG
    title = sweeper.name or (plan.composer.name if from_file else default_title)
    space = {dimension.key: dimension.text for dimension in plan.dimensions}
    aims, constraints = list(sweeper.objectives.items()), list(map(str, plan.constraints))
    chosen, options = distinguishing(expanded(settings)), _option_digests(plan)
    asked = [title, sweeper.sampler, chosen, space, aims, constraints, plan.seeds]
    how, digests = [sweeper.sampler_seed, sweeper.may_prune], list(plan.own_data.values())
    tuning: list[Any] = [sweeper.tune, sweeper.tune_runs] if sweeper.tune else []
    tuning += [sweeper.tune_seeds] if sweeper.tune and sweeper.tune_seeds > 1 else []
    newer: dict[str, Any] = {"untuned": sweeper.untuned, "control": sweeper.control}
    newer |= {"resolution": sweeper.resolution and [sweeper.resolution, sweeper.max_seeds]}
    tuning += [newer] if any(newer.values()) else []
    question = f"{slug(title)}-{short_hash([asked, how, digests, options, *tuning])[:8]}"
    commits = hub.current_commits(plan.examples)
    indirect = [digest for name, digest in plan.data.items() if name not in plan.own_data]
    indirect += commits.values()
    return SweepRecord(
        name=f"{slug(title)}-{short_hash([question, indirect])[:8]}" if indirect else question,
        question=question,
        commits=commits,
        title=title,
        sampler=sweeper.sampler,
        overrides=plan.fixed,
        settings=settings,
        space=space,
        objectives=sweeper.objectives,
        constraints=constraints,
        budget={k.removeprefix("budget."): v for k, v in settings.items() if "budget." in k},
        seeds=plan.seeds,
        data=plan.data,
        started=time.time(),
        updated=time.time(),
        options=options,
        tune=sweeper.tune,
        tune_runs=sweeper.tune_runs if sweeper.tune else None,
        tune_seeds=sweeper.tune_seeds if sweeper.tune else 1,
        untuned=sweeper.untuned,
        control=sweeper.control,
        planned=plan.planned,
        resolution=sweeper.resolution,
        max_seeds=sweeper.max_seeds if sweeper.resolution else None,
        baseline=plan.baseline,
    )


def as_begun(plan: Plan, typed: Sequence[str]) -> Plan:
    """A stored sweep that tuned on one seed, as all once did, goes on so unless that key is set."""
    key, sweeper = "hydra.sweeper.tune_seeds", plan.settings
    is_set = sweeper.tune_seeds != SweepSettings.tune_seeds or any(key in text for text in typed)
    if not sweeper.tune or is_set or plan.file_sets(key):
        return plan
    plans = plan, replace(plan, settings=replace(sweeper, tune_seeds=1))
    return next((p for p in plans if Archive(plan.output_dir, first_record(p)).record.trials), plan)


def _option_digests(plan: Plan) -> dict[str, str]:
    """What a swept value sets beside its own key, which may change under the same name.

    A group's option has a file that can be edited, and any key may move an `auto` default.
    """
    digests, usual = {}, _settings(plan, plan.fixed)
    for dimension in plan.dimensions:
        for point in ({dimension.key: value} for value in dimension.landmarks()):
            values = _settings(plan, plan.overrides(point))
            follow = {*AUTOMATIC, *DEVICE_KEYS} - point.keys()
            moved = any(values[key] != usual[key] for key in follow)
            if dimension.is_group or moved:
                digests[as_overrides(point)[0]] = short_hash(distinguishing(expanded(values)))
    return digests


def _settings(plan: Plan, overrides: Sequence[str]) -> dict[str, Any]:
    return {key: v for key, v in plan.composer.values(overrides).items() if key not in PATHS}
