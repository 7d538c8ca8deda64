"""The number that a reference stands for."""

import re

from grpo_frontier.rewards.answers import find_answer
from grpo_frontier.rewards.numerals import outline
from grpo_frontier.rewards.reading import read_value
from grpo_frontier.rewards.units import Value

_PROSE = re.compile(r"(?:(?<!\S)[^\W\d_]{2,20} \S{0,20}? ?){5}")


def reference_number(text: str) -> Value | None:
    """A worked solution does not hedge, so whatever its wording, its last number may count."""
    if re.fullmatch(r"\s*\([^()]*\)\s*", text):  # accountants write −7 as (7)
        return None
    span = find_answer(text)
    if (found := read_value(span)) or span.mark or "\\" in text or not _PROSE.search(span.text):
        return found
    return next((last for last in outline(span.text)[1][-1:] if last.value is not None), None)


def gives_one_number(text: str) -> bool:
    """False for a reference such as `(1, 2)`, `3:4` or `x + 1`."""
    return reference_number(text) is not None
