"""The values nested in a row."""

from collections.abc import Mapping
from typing import Any

from grpo_frontier.rewards.cells import parse_cell, structured
from grpo_frontier.worker.tasks.data.examples import BadRow
from grpo_frontier.worker.tasks.data.readers.columns import fold
from grpo_frontier.worker.tasks.data.readers.record import shown

ABSENT = object()


def unpacked(text: str) -> Any:
    """What a cell holds that has to be a list or a mapping."""
    try:
        return parse_cell(text)
    except ValueError as error:
        raise BadRow(f"{shown(text)} {error}") from None


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return not value if isinstance(value, list | dict | None) else bool(value != value)


def without_nulls(value: Any, kept: str | None = None) -> Any:
    """Arrow gives each mapping the keys of all the others, as nulls. A null under `kept` stays."""
    if isinstance(value, dict):
        return {k: without_nulls(v, kept) for k, v in value.items() if v is not None or k == kept}
    return [without_nulls(item, kept) for item in value] if isinstance(value, list) else value


def lookup(values: Mapping[str, Any], column: str, default: Any = ABSENT) -> Any:
    """The value under a folded name, which may step into nested values with dots."""
    if column in values:
        return values[column]
    for key, value in values.items():
        name = fold(str(key))
        if name == column:
            return value
        if column.startswith(f"{name}."):
            is_mapping = isinstance(value, str) and value.startswith("{")
            if isinstance(value := unpacked(value) if is_mapping else structured(value), list):
                value = {str(place): item for place, item in enumerate(value)}
            if isinstance(value, dict):
                return lookup(value, column[len(name) + 1 :], default)
    return default
