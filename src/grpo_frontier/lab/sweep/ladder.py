"""Walking a geometric ladder of values, outward from a default, until the best is bracketed."""

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Outcome:
    """Of one value. Without a score it loses to any that has one."""

    status: str
    score: float | None = None
    noise: float = 0.0  # the score's standard error


Tried = Mapping[int, Outcome]  # by rung: 0 is the default, 1 about three times it, -1 a third


def value_at(start: float, rung: int) -> float:
    """Two rungs make a factor of ten: 1, 3, 10, 30 from 1 or from 3, and 2, 6, 20, 60 from 2."""
    decades, is_odd = divmod(rung, 2)
    value = float(f"{start * 10.0**decades:.12g}")
    if is_odd:
        value = float(f"{value * (3 if f'{start:e}' < '3' else 10 / 3):.2g}")
    return round(value) if isinstance(start, int) else value


def standard_error(curve: Sequence[float]) -> float:
    """Of a curve's mean. It comes from the changes between steps, so a steady climb adds little."""
    if len(curve) < 2:
        return 0.0
    variance = statistics.fmean((b - a) ** 2 for a, b in itertools.pairwise(curve)) / 2
    return math.sqrt(variance / len(curve))


def best(tried: Tried) -> int:
    """The highest score; of equal ones, the nearest to the default."""

    def merit(rung: int) -> tuple[float, int]:
        score = tried[rung].score
        return -math.inf if score is None else score, -abs(rung)

    return max(tried, key=merit)


def chosen(tried: Tried) -> int:
    """Of those within one standard error of the best score, the nearest to the default.

    Training reward is nearly flat up to the rate at which runs collapse, so the highest score alone
    often falls to a rate at that edge.
    """
    top = tried[best(tried)]
    least = (top.score or 0) - top.noise
    alike = [rung for rung, x in tried.items() if x.score is not None and x.score >= least]
    return min(alike, key=lambda rung: (abs(rung), rung), default=best(tried))


def next_rung(tried: Tried) -> int | None:
    """None once a lower value scores no better than the best, and a higher one clearly worse.

    Rates too low to teach anything score alike but for noise, so only a clear loss ends the climb.
    """
    if not tried:
        return 0
    low, high, top = min(tried), max(tried), best(tried)
    if tried[top].score is None:  # a lower value cures divergence, but seldom anything else
        return low - 1 if len(tried) < 2 or tried[low].status == "diverged" else None
    beaten = [rung for rung, outcome in tried.items() if _is_clearly_worse(outcome, tried[top])]
    if not beaten and len(tried) % 3 == 0:  # rates that all wreck the model score alike too
        return low - 1
    if not any(rung > top for rung in beaten):
        return high + 1
    return low - 1 if top == low else None


def _is_clearly_worse(one: Outcome, other: Outcome) -> bool:
    if one.score is None or other.score is None:
        return one.score is None
    return other.score - one.score > 2 * math.hypot(one.noise, other.noise)
