"""Mathematical equivalence, by math-verify. Importing this loads SymPy."""

import functools
import logging
import re
import threading
from typing import Any

from math_verify import parse, verify

from grpo_frontier.rewards.answers import final_answer

_SECONDS = 5
_LONGEST_NAME = 40  # words with no mathematics in them may still be an answer, as "New York" is
_LATEX_TEXT = re.compile(r"\\(?:text|mbox|math)[a-z]*\{[^{}]*\}|\\[A-Za-z]+")
_PROSE = re.compile(
    r"\b(?:[A-Z][a-z]{1,30}[ ,:]|[a-z]{2,30} [a-z]{2})|\d [a-z]{4}|[^\W\d_a-zA-Z]{2}"
)

# It logs the whole text whenever a parse times out, which for a model's output is routine.
logging.getLogger("math_verify").setLevel(logging.ERROR)


def equivalent(text: str, answer: str) -> bool | None:
    """Whether `text` ends in `answer`'s value. None if the answer cannot be parsed."""
    if not (wanted := _parse(final_answer(answer))):
        return None
    return bool(verify(wanted, _parse(final_answer(text)), timeout_seconds=_timeout()))


@functools.lru_cache(maxsize=64)  # a group shares its answer
def _parse(text: str) -> list[Any]:
    if not text:
        return []
    # math-verify reads LaTeX whole only inside delimiters: bare, 2\sqrt{3} would be one number.
    delimited = text.count("$") - text.count("\\$") > 1 or "\\(" in text or "\\[" in text
    if delimited or _PROSE.search(_LATEX_TEXT.sub("", text)):
        if found := parse(text, parsing_timeout=_timeout()):
            return list(found)
        if len(text) > _LONGEST_NAME:
            return []
    return list(parse(f"\\boxed{{{text.removesuffix('.')}}}", parsing_timeout=_timeout()))


def _timeout() -> int | None:
    """Its time limit is a signal, which only the main thread may use."""
    return _SECONDS if threading.current_thread() is threading.main_thread() else None
