"""A row as a reader gives it, and the limits that every row obeys."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from grpo_frontier.worker.tasks.data.examples import BadRow

# Python takes up to 4 bytes for a character and about 100 for a value, and a reader holds a few
# copies. These leave room for a code problem's tests, and keep the worst row under 2 GiB.
MAX_ROW_CHARACTERS = 100_000_000
MAX_ROW_VALUES = 5_000_000
MAX_DEPTH = 200
MAX_PROMPT_CHARACTERS = 1_000_000  # a tokenizer takes far more memory than the text does


@dataclass(frozen=True, slots=True)
class Record:
    values: Mapping[str, Any]
    where: str  # for messages, as in "train.csv, line 3"
    semicolons: bool = False  # such tables come from locales that may write 1,5 for 1.5
    padded: bool = False  # Arrow gives each mapping the keys of all the others, as nulls
    is_totals: bool = False  # a spreadsheet's row of sums, which asks nothing


def check_limits(value: Any) -> int:
    """Gives the value's size: its characters, and one for each thing in it that is not text."""
    level, size, count = [value], 0, 0
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for item in level:
            size += len(item) if isinstance(item, str | bytes) else 1
            if isinstance(item, dict | list | tuple):
                below.extend(item.values() if isinstance(item, dict) else item)
        if size > MAX_ROW_CHARACTERS:
            raise BadRow(f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters")
        if (count := count + len(below)) > MAX_ROW_VALUES:
            raise BadRow(f"the row is over the limit of {MAX_ROW_VALUES:,} values")
        if not (level := below):
            return size
    raise BadRow(f"the row is nested over the limit of {MAX_DEPTH} levels")


def check_prompt_size(size: int) -> None:
    if size > MAX_PROMPT_CHARACTERS:
        raise BadRow(f"the prompt is over the limit of {MAX_PROMPT_CHARACTERS:,} characters")


def shown(value: Any) -> str:
    """A user's value for a message: short, on one line, with control characters escaped."""
    text = repr(value[:200] if isinstance(value, str) else value)
    return text if len(text) <= 60 else f"{text[:57]}..."
