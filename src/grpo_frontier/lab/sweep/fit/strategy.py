"""For `fit`: which levers to try next, given how the earlier trials ended."""

from collections.abc import Callable, Generator, Sequence

import psutil

from grpo_frontier.lab.config.space import Point, Value
from grpo_frontier.lab.results.frontier import tightest_phase
from grpo_frontier.lab.results.sweep import Trial
from grpo_frontier.lab.sweep.fit.levers import Lever
from grpo_frontier.spec import BudgetSpec

_WORTH_IT = 0.97  # a step this much shorter justifies trying a still larger micro-batch


def next_trial(
    levers: Sequence[Lever],
    budget: BudgetSpec,
    outcome: Callable[[Point], Trial | None],
    lossier: Callable[[Point], list[Point]],
) -> Point | None:
    """The first point that the reasoning needs and that has no outcome yet.

    It replays from the start each time, so a restarted or a second process reaches the same place.
    """
    reasoning = _reason(levers, budget, lossier)
    point = next(reasoning)
    while (trial := outcome(point)) is not None:
        if trial.status in ("running", "interrupted"):
            return None
        try:
            point = reasoning.send(trial)
        except StopIteration:
            return None
    return point


def _reason(
    levers: Sequence[Lever], budget: BudgetSpec, lossier: Callable[[Point], list[Point]]
) -> Generator[Point, Trial, None]:
    trial = yield {}
    if trial.status not in ("ok", "oom"):
        return  # memory is not what is wrong
    on_gpu = str(trial.hardware.get("device")).startswith("cuda")
    rungs = {lever.key: lever.rungs(on_gpu) for lever in levers}
    pulled = dict.fromkeys(rungs, 0)

    def at(positions: dict[str, int]) -> Point:
        return {key: rungs[key][position - 1] for key, position in positions.items() if position}

    # Until it fits, pull every lever that relieves the phase that did not.
    phase = None
    while not trial.feasible:
        phase = tightest_phase(trial) if trial.status in ("ok", "oom") else phase
        movable = [lever for lever in levers if pulled[lever.key] < len(rungs[lever.key])]
        helpful = [lever for lever in movable if phase in lever.relieves]
        if not (helpful if phase == "load" else movable):
            leanest = at({key: len(values) for key, values in rungs.items()})
            if (trial.status == "oom" or movable) and (lifted := _lifted(budget, on_gpu)):
                yield leanest | lifted  # a run that was stopped does not say how much it needs
            for point in lossier(leanest):  # noqa: UP028 (it is sent to)
                yield point
            return
        for lever in helpful or movable:
            pulled[lever.key] += 1
        trial = yield at(pulled)

    # Release those that turn out not to be needed, the costliest first.
    for key in pulled:
        while pulled[key]:
            looser = yield at(pulled | {key: pulled[key] - 1})
            if not looser.feasible:
                break
            pulled[key], trial = pulled[key] - 1, looser

    # Spend the memory that is left on speed, for as long as that pays.
    for lever in levers:
        for value in () if pulled[lever.key] else lever.faster:
            larger = yield at(pulled) | {lever.key: value}
            if not larger.feasible or _step_s(larger) > _WORTH_IT * _step_s(trial):
                break
            trial = larger


def _step_s(trial: Trial) -> float:
    return trial.summary["time/step_s"]


def _lifted(budget: BudgetSpec, on_gpu: bool) -> dict[str, Value]:
    """Budgets high enough to finish in, and still safe for the machine."""
    safe = round(0.75 * psutil.virtual_memory().total / 2**30, 1)
    lifted: dict[str, Value] = {}
    if budget.host_gib and budget.host_gib < safe:
        lifted["budget.host_gib"] = safe
    if budget.device_gib and (on_gpu or budget.device_gib < safe):
        lifted["budget.device_gib"] = None if on_gpu else safe
    return lifted
