"""Small pieces of English that the page, its plots and the terminal share."""

import math
from collections.abc import Iterable, Sequence

from grpo_frontier.lab.report.measures import Measure
from grpo_frontier.lab.report.settings import Setting
from grpo_frontier.lab.results.comparison import Estimate

_NUMBERS = ("No", "One", "Two", "Three", "Four", "Five", "Six", "Seven", "Eight", "Nine")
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


def names(settings: Sequence[Setting]) -> str:
    return some([setting.numbered for setting in settings])


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def seeds(number: int) -> str:
    word = _NUMBERS[number] if number < len(_NUMBERS) else f"{number:,}"
    return f"{word} {'seed' if number == 1 else 'seeds'}"


def rounded(value: float, estimate: Estimate, sign: str = "") -> str:
    """To the second digit of the margin."""
    if not estimate.gap_margin:
        return f"{value:{sign}.2g}".replace("-", "−")
    places = max(0, 1 - math.floor(math.log10(estimate.gap_margin)))
    return f"{value:{sign}z.{places}f}".replace("-", "−")


def gap(measure: Measure, setting: Setting) -> str:
    """Its difference from the baseline. Without a second seed, the margin is only a lower bound."""
    estimate = measure.estimates[setting]
    if measure.baselines[setting] is setting:
        return "baseline"
    size, margin = rounded(estimate.gap, estimate, "+"), rounded(estimate.gap_margin, estimate)
    if not estimate.gap_margin:
        return size
    return f"{size} ± {margin}" if estimate.can_tell else f"{size} ± at least {margin}"


def possible_loss(measure: Measure, setting: Setting) -> float:
    estimate = measure.estimates[setting]
    return estimate.gap_margin + measure.sign * estimate.gap


def certainty(measure: Measure, setting: Setting) -> str:
    """How sure that difference is."""
    estimate, loss = measure.estimates[setting], possible_loss(measure, setting)
    if measure.baselines[setting] is setting:
        return ""
    if not estimate.can_tell:
        return "one seed cannot tell"
    if not estimate.differs:
        return f"no difference found; a loss of up to {rounded(loss, estimate)} is possible"
    least = abs(estimate.gap) - estimate.gap_margin
    return f"{'a loss' if loss > 0 else 'a gain'} of at least {least:.2g}"
