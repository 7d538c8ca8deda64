"""A row as a reader gives it, and the limits that every row obeys."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from grpo_frontier.errors import BadInput

MAX_ROW_CHARACTERS = 1_000_000
MAX_DEPTH = 32


@dataclass(frozen=True, slots=True)
class Record:
    values: Mapping[str, Any]
    where: str  # for messages, as in "train.csv, line 3"
    semicolons: bool = False  # such tables come from locales that may write 1,5 for 1.5


def too_large(where: str) -> BadInput:
    return BadInput(
        f"{where}: the row is over the limit of {MAX_ROW_CHARACTERS:,} characters. "
        "Close a quote that was left open, or shorten or remove the row."
    )


def too_deep(where: str) -> BadInput:
    return BadInput(
        f"{where}: the row is nested over the limit of {MAX_DEPTH} levels. Flatten or remove it."
    )


def check_limits(value: Any, where: str) -> None:
    level, size = [value], 0
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for item in level:
            size += len(item) if isinstance(item, str | bytes) else 1
            if isinstance(item, dict):
                below.extend(item.values())
            elif isinstance(item, list | tuple):
                below.extend(item)
        if size + len(below) > MAX_ROW_CHARACTERS:
            raise too_large(where)
        if not (level := below):
            return
    raise too_deep(where)


def shown(value: Any) -> str:
    """A user's value for a message: short, on one line, with control characters escaped."""
    text = repr(value[:200] if isinstance(value, str) else value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(". ")[:300]
