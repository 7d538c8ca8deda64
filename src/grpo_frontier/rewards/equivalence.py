"""Mathematical equivalence, by math-verify. Importing this loads SymPy."""

import functools
import logging
import threading
from typing import Any

from math_verify import parse, verify

from grpo_frontier.rewards.answers import after_reasoning, final_answer

_SECONDS = 5

# It logs the whole text whenever a parse times out, which for a model's output is routine.
logging.getLogger("math_verify").setLevel(logging.ERROR)


def equivalent(text: str, answer: str) -> bool | None:
    """Whether `text` ends in `answer`'s value. None if the answer cannot be parsed."""
    if not (wanted := _reference(answer)):
        return None
    text = after_reasoning(text)
    marked = final_answer(text)
    given = _parse(text) if marked == text.strip() else _expression(marked)
    return bool(verify(wanted, given, timeout_seconds=_timeout()))


@functools.lru_cache(maxsize=256)
def _reference(answer: str) -> list[Any]:
    return _expression(final_answer(answer))


def _expression(text: str) -> list[Any]:
    # Bare LaTeX is only read whole inside delimiters: outside them, 2\sqrt{3} would be read as 2.
    delimited = text.count("$") - text.count("\\$") > 1 or "\\(" in text or "\\[" in text
    return _parse(text if delimited or not text else f"\\boxed{{{text}}}")


def _parse(text: str) -> list[Any]:
    return list(parse(text, parsing_timeout=_timeout()))


def _timeout() -> int | None:
    """Its time limit is a signal, which only the main thread may use."""
    return _SECONDS if threading.current_thread() is threading.main_thread() else None
