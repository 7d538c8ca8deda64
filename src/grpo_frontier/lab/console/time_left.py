"""How long a run or a sweep has still to go, from the pace that it has kept so far."""

import statistics
from collections import deque
from collections.abc import Sequence

from grpo_frontier.records import Event

_RECENT_STEPS = 50  # completions grow or shrink as a model learns


class RunClock:
    """Goes by the events' own times, so checkpoints, probes and evaluations are in the pace."""

    def __init__(self, steps: int) -> None:
        self._steps, self._done = steps, 0
        self._ends: deque[float] = deque(maxlen=_RECENT_STEPS + 1)
        self._pace_s = self._evaluation_s = self._phase_began = 0.0

    def follow(self, event: Event) -> None:
        if event.kind == "phase":
            self._phase_began = event.time
        elif event.kind == "eval":
            self._evaluation_s = event.time - (self._phase_began or event.time)
        elif event.kind == "step":
            self._done = event.step or 0
            self._ends.append(event.time)
            self._pace_s = event.metrics.get("time/step_s", 0.0)
            if len(self._ends) > 1:
                self._pace_s = (self._ends[-1] - self._ends[0]) / (len(self._ends) - 1)

    def seconds_left(self) -> float | None:
        """From the end of the latest step. None before the first, and after the last."""
        if not self._ends or self._done >= self._steps:
            return None
        return (self._steps - self._done) * self._pace_s + self._evaluation_s


def sweep_seconds_left(
    finished_s: Sequence[float], running_s: Sequence[float], trials_left: int, at_once: int
) -> float | None:
    """`trials_left` includes those that are running. None until one has finished."""
    if not finished_s or trials_left <= 0:
        return None
    usual = statistics.fmean(finished_s)
    work = trials_left * usual - sum(min(seconds, usual) for seconds in running_s)
    return max(0.0, work) / min(at_once, trials_left)


def in_words(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if (whole := max(1, round(seconds))) < 100:
        return f"about {whole} s left"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"about {hours} h {minutes} min left" if hours else f"about {minutes} min left"
