"""Judging trials: a setting's metrics over its seeds, and which settings no other beats."""

import math
import operator
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from grpo_frontier.lab.results.constraints import Constraint
from grpo_frontier.lab.results.kernels import slower_kernels
from grpo_frontier.lab.results.sweep import Trial
from grpo_frontier.lab.results.work import work_of
from grpo_frontier.records import RunResult
from grpo_frontier.records.metrics import PHASES, describe

T = TypeVar("T")


def judged(
    trial: Trial,
    results: Sequence[RunResult],
    objectives: Mapping[str, str],
    constraints: Sequence[Constraint],
) -> Trial:
    """The trial with the outcome of its runs, of which only the last can have failed."""
    last = results[-1]
    counted = results if last.status == "ok" else [last]
    names = [name for name in last.summary if all(name in item.summary for item in counted)]
    values = {name: [result.summary[name] for result in counted] for name in names}
    summary = {name: statistics.fmean(metrics) for name, metrics in values.items()}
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
        by_seed={name: values[name] for name in objectives if name in values},
        broken=broken,
        phase=last.phase,
        message=last.message,
        hardware=last.hardware,
        work=work_of(last.spec),
        shared_device=any(result.effective.get("shared_device") for result in results),
        slower_kernels=slower_kernels(results),
    )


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


def with_frontier(trials: Sequence[Trial], objectives: Mapping[str, str]) -> list[Trial]:
    """Mark the feasible trials that no other beats."""
    beaten = beaten_by(trials, objectives)
    return [
        replace(trial, frontier=bool(objectives) and trial.feasible and trial.number not in beaten)
        for trial in trials
    ]


def beaten_by(trials: Sequence[Trial], objectives: Mapping[str, str]) -> dict[int, int]:
    """The number of each feasible trial off the frontier, and that of one on it that beats it.

    To beat is to be at least as good in every objective and better in one, as measured and on like
    hardware. Where memory or time is an objective, the two must also do the same work.
    """
    signs = {name: 1 if direction == "minimize" else -1 for name, direction in objectives.items()}
    feasible = [trial for trial in trials if trial.feasible]
    costs = {
        t.number: [sign * t.summary.get(name, sign * math.inf) for name, sign in signs.items()]
        for t in feasible
    }
    by_work = any(describe(name).unit in ("MiB", "s") for name in objectives)
    # A trial that an earlier version stored has no `work`, and only its point can tell.
    work = {t.number: (t.work or work_of(t.point)) if by_work else {} for t in feasible}

    def beats(one: Trial, other: Trial) -> bool:
        mine, theirs = costs[one.number], costs[other.number]
        return (
            mine != theirs
            and all(map(operator.le, mine, theirs))
            and one.hardware == other.hardware
            and all(work[other.number].get(k, v) == v for k, v in work[one.number].items())
        )

    front: list[Trial] = []
    beaten = {}
    for trial in sorted(feasible, key=lambda item: costs[item.number]):  # its betters come first
        if winner := next((other for other in front if beats(other, trial)), None):
            beaten[trial.number] = winner.number
        else:
            front.append(trial)
    return beaten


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
