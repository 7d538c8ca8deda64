"""Rows in memory as a JSON Lines file, which the run reads as it does any other."""

import itertools
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from grpo_frontier.errors import BadInput

_EXAMPLE = '{"prompt": ..., "answer": ...}'


def save_rows(name: str, rows: Any, file: Path) -> None:
    """`name` is the argument's."""
    with file.open("w", encoding="ascii") as out:
        for number, row in enumerate(_rows(name, rows)):
            where = f"{name}[{number}]"
            if not isinstance(row, Mapping):
                kind = type(row).__name__
                raise BadInput(f"{where} is of type {kind}. Give each row as a dict: {_EXAMPLE}.")
            try:
                out.write(json.dumps(_plain(row, where)) + "\n")
            except RecursionError:
                raise BadInput(f"{where} holds itself, or is nested too deeply.") from None


def _rows(name: str, rows: Any) -> Iterable[Any]:
    if isinstance(rows, Mapping):
        raise BadInput(
            f"{name}= is a mapping, of {', '.join(map(str, itertools.islice(rows, 5)))}. Give one "
            f'split, as in {name}=splits["train"], or a list of rows such as {_EXAMPLE}.'
        )
    if not hasattr(rows, "__len__"):
        raise BadInput(
            f"{name}= is of type {type(rows).__name__}, which has no length, and a run stores all "
            "of its rows. Give a Dataset, a DataFrame or a list, as in list(stream.take(10_000))."
        )
    if not len(rows):
        raise BadInput(f"{name}= has no rows.")
    if hasattr(rows, "iloc") and hasattr(rows, "columns"):  # a DataFrame
        if twice := list(rows.columns[rows.columns.duplicated()]):
            raise BadInput(f"{name}= has two columns called {twice[0]}. Rename or drop one.")
        named = [level for level in rows.index.names if level and level not in rows.columns]
        return (rows.reset_index(named) if named else rows).to_dict("records")
    return itertools.islice(rows, len(rows))


def _plain(value: Any, where: str) -> Any:
    """What a reward gets back, or else a refusal. Only tuples and arrays change, into lists."""
    if hasattr(value, "tolist") and getattr(getattr(value, "dtype", None), "kind", "") != "M":
        value = value.tolist()  # not NumPy's times, which would become bare numbers
    if isinstance(value, Mapping):
        if keys := [key for key in value if not isinstance(key, str)]:
            raise BadInput(f"{where} has the key {keys[0]!r}, and only text can be stored as one.")
        return {key: _plain(item, f"{where}[{key!r}]") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, where) for item in value]
    if isinstance(value, str | int | float | None):
        return value if value == value else None  # NaN is how pandas leaves a cell empty
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    raise BadInput(
        f"{where} is of type {type(value).__name__}, which cannot be stored. Turn it into text, "
        "numbers, lists or dicts, or drop that column."
    )
