"""For `fit`: choosing at most three settings to run."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import replace

from grpo_frontier.lab.config.space import Point
from grpo_frontier.lab.predict.remedies import Remedies
from grpo_frontier.lab.results.sweep import Trial
from grpo_frontier.spec.levers import Lever

MOST_TRIALS = 3
_LEANER = 0.95  # after a trial that did not fit, the next must be predicted this far below it
_NEAR = 1.08  # a prediction that is up to this much too high may yet be wrong

Reasoning = Generator[Point, Trial, None]


def next_trial(reasoning: Reasoning, outcome: Callable[[Point], Trial | None]) -> Point | None:
    """The first point that the reasoning needs and that has no outcome yet.

    It replays from the start each time, so a restarted or a second process reaches the same place.
    """
    try:
        point = next(reasoning)
        while (trial := outcome(point)) is not None:
            if trial.status not in ("ok", "oom"):  # it is still going, or memory is not the trouble
                return None
            point = reasoning.send(trial)
    except StopIteration:
        return None
    return point


def by_prediction(remedies: Remedies) -> Reasoning:
    """The settings that should fit, from the fastest. After one that did not, only leaner ones."""
    search = remedies
    while found := search.exact():
        if (yield found[0].point).feasible:
            for other in found[1:]:
                yield other.point
            return
        search = replace(remedies, most=_LEANER * found[0].prediction.load, like=None)
    near = replace(remedies, most=_NEAR, like=None).exact() if search is remedies else []
    lean = {x.key: x.leaner[-1] for x in remedies.levers if x.leaner and x.key != "offload"}
    last = near and remedies.at(near[0].point | lean)
    if last and (yield last.point).feasible:
        return
    for remedy in remedies.lossy():
        yield remedy.point


def without_prediction(levers_on: Callable[[bool], Sequence[Lever]]) -> Reasoning:
    """The user's own settings, and then the leanest. The first trial shows whether it has a GPU."""
    if not (first := (yield {})).feasible:
        levers = levers_on(bool(first.hardware.get("gpu")))
        yield {lever.key: lever.leaner[-1] for lever in levers if lever.leaner}
