"""Judging trials: a setting's metrics over its seeds, and the constraints that they break."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from grpo_frontier.lab.results.comparison import CURVE, REWARD
from grpo_frontier.lab.results.constraints import Constraint
from grpo_frontier.lab.results.kernels import slower_kernels
from grpo_frontier.lab.results.sweep import Trial
from grpo_frontier.lab.results.work import work_of
from grpo_frontier.records import RunResult, planned_steps
from grpo_frontier.records.metrics import PHASES

T = TypeVar("T")


def judged(
    trial: Trial,
    results: Sequence[RunResult],
    objectives: Mapping[str, str],
    constraints: Sequence[Constraint],
) -> Trial:
    """The trial with the outcome of its runs, of which only the last can have failed."""
    last = results[-1]
    finished = results if last.status == "ok" else results[:-1]
    values = _in_all(results if last.status == "ok" else [last])
    summary = {name: statistics.fmean(metrics) for name, metrics in values.items()}
    by_seed = _in_all(finished) if finished else {}
    broken = []
    if last.status == "ok":
        needed = dict.fromkeys([*objectives, *(constraint.metric for constraint in constraints)])
        broken = [f"{name} not measured" for name in needed if name not in summary]
        broken += [
            str(constraint)
            for constraint in constraints
            if constraint.metric in summary and constraint.excess(summary[constraint.metric]) > 0
        ]
    return replace(
        trial,
        status=last.status,
        summary=summary,
        by_seed={name: by_seed[name] for name in (*objectives, REWARD, CURVE) if name in by_seed},
        steps=planned_steps(results[0].effective),
        broken=broken,
        phase=last.phase,
        message=last.message,
        hardware=last.hardware,
        work=work_of(last.spec),
        shared_device=any(result.effective.get("shared_device") for result in results),
        slower_kernels=slower_kernels(results),
    )


def _in_all(results: Sequence[RunResult]) -> dict[str, list[float]]:
    names = [name for name in results[-1].summary if all(name in r.summary for r in results)]
    return {name: [result.summary[name] for result in results] for name in names}


def excesses(trial: Trial, constraints: Sequence[Constraint]) -> dict[str, float]:
    """By how much each constraint is broken. One that could not be checked counts as broken."""
    summary = trial.summary if trial.status == "ok" else {}
    return {
        str(item): item.excess(summary[item.metric]) if item.metric in summary else 1.0
        for item in constraints
    }


def tightest_phase(trial: Trial) -> str | None:
    """The phase that ran out of memory, or else the one with the highest peak."""
    if trial.status == "oom":
        return trial.phase
    return max(PHASES.values(), key=lambda phase: trial.summary.get(phase.peak, 0)).name


def by_hardware(
    items: Sequence[T], hardware: Callable[[T], dict[str, Any]]
) -> list[tuple[dict[str, Any], list[T]]]:
    """Items on like hardware. One that failed before it could say goes with the first kind."""
    kinds: list[dict[str, Any]] = []
    for item in items:
        if hardware(item) and hardware(item) not in kinds:
            kinds.append(hardware(item))
    kinds = kinds or ([{}] if items else [])
    return [(kind, [i for i in items if (hardware(i) or kinds[0]) == kind]) for kind in kinds]
