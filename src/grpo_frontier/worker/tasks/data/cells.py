"""Lists and mappings that a table holds as text, and the values nested in a row."""

import ast
import functools
import json
import re
from collections.abc import Mapping
from typing import Any

from grpo_frontier.worker.tasks.data.examples import BadRow
from grpo_frontier.worker.tasks.data.readers.columns import fold
from grpo_frontier.worker.tasks.data.readers.record import (
    MAX_ROW_VALUES,
    check_limits,
    has_more_values,
    shown,
)

ABSENT = object()

_MOST_TOKENS = 1_000_000  # Python's parser takes about 1 KB for each
_TOKEN = re.compile(
    r"""\s*+(?:
        (?P<dtype>,\s*(?:dtype=[^)]*|shape=\([^)]*\)))
      | (?P<text>[bu]?(?:'[^'\\]*+(?:\\.[^'\\]*+)*+'|"[^"\\]*+(?:\\.[^"\\]*+)*+"))
      | (?P<call>(?:array|list|np\.\w+)\()
      | (?P<word>[-+.\w]+)
      | (?P<mark>.))""",
    re.VERBOSE | re.DOTALL,
)


def unpacked(text: str, where: str) -> Any:
    """A cell as JSON, or in the notation of Python or NumPy, which pandas and `datasets` write."""
    if has_more_values(text, MAX_ROW_VALUES):
        raise BadRow(f"{where}: a cell is over the limit of {MAX_ROW_VALUES:,} values")
    for parse in (json.loads, functools.partial(_from_python, where=where)):
        try:
            value = parse(text.strip())
        except BadRow:
            raise
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        check_limits(value, where)
        return value
    raise BadRow(f"{where}: {shown(text)} begins like JSON, but is not valid JSON")


def structured(value: Any, where: str) -> Any:
    """The list or mapping that a cell holds as text, or else the cell."""
    if isinstance(value, str) and re.match(r"\s*[\[{]", value):
        try:
            found = unpacked(value, where)
        except BadRow:
            return value
        return found if isinstance(found, list | dict) else value
    return value


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return not value if isinstance(value, list | dict | None) else bool(value != value)


def without_nulls(value: Any, kept: str | None = None) -> Any:
    """Arrow gives each mapping the keys of all the others, as nulls. A null under `kept` stays."""
    if isinstance(value, dict):
        return {k: without_nulls(v, kept) for k, v in value.items() if v is not None or k == kept}
    return [without_nulls(item, kept) for item in value] if isinstance(value, list) else value


def lookup(values: Mapping[str, Any], column: str, where: str) -> Any:
    """The value under a folded name, which may step into nested values with dots; or ABSENT."""
    if column in values:
        return values[column]
    for key, value in values.items():
        name = fold(str(key))
        if name == column:
            return value
        if column.startswith(f"{name}."):
            if isinstance(value, str) and value.startswith("{"):
                value = unpacked(value, where)
            if isinstance(value := structured(value, where), list):
                value = {str(place): item for place, item in enumerate(value)}
            if isinstance(value, dict):
                return lookup(value, column[len(name) + 1 :], where)
    return ABSENT


def _from_python(text: str, where: str) -> Any:
    """NumPy puts no commas between an array's items, and wraps nested ones in `array(...)`."""
    parts: list[str] = []
    after_value = False
    for token in _TOKEN.finditer(text):
        kind = token.lastgroup or ""
        part = "(" if kind == "call" else "None" if token[kind] == "nan" else token[kind]
        if part == "...":
            raise BadRow(f"{where}: NumPy left the middle of a long list out of {shown(text)}")
        if len(parts) > _MOST_TOKENS:
            raise BadRow(
                f"{where}: a cell in Python's notation is over the limit of {_MOST_TOKENS:,} "
                "values and marks, and needs to be JSON"
            )
        if kind != "dtype":
            begins_value = kind != "mark" or part in "[{("
            parts.append(f",{part}" if after_value and begins_value else part)
            after_value = kind in ("text", "word") or part in "]})"
    return ast.literal_eval("".join(parts))
