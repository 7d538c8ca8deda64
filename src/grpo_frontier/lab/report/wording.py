"""Small pieces of English that the page, its plots and the terminal share."""

import math
from collections.abc import Iterable, Sequence

from grpo_frontier.lab.results.intervals import Interval

_MOST_NAMED = 4


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(words: Iterable[str], joint: str = "and") -> str:
    *first, last = dict.fromkeys(words)
    return f"{', '.join(first)} {joint} {last}" if first else last


def some(texts: Sequence[str]) -> str:
    """A list that stays short."""
    if len(texts) > _MOST_NAMED:
        texts = [*texts[: _MOST_NAMED - 1], f"{len(texts) - _MOST_NAMED + 1:,} more"]
    if texts[2:] and any(", " in text for text in texts):
        return f"{'; '.join(texts[:-1])}; and {texts[-1]}"
    return listed(texts)


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def signed(interval: Interval) -> str:
    """Such as `−0.031 ± 0.048`: to the second digit of the margin, if it has one."""
    if not 0 < interval.margin < math.inf:
        return f"{interval.gap:+.2g}".replace("-", "−") if interval.gap else "0"
    places = max(0, 1 - math.floor(math.log10(interval.margin)))
    return f"{interval.gap:+z.{places}f} ± {interval.margin:.{places}f}".replace("-", "−")
