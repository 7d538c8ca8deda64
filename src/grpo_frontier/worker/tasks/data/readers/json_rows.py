"""JSON Lines and JSON. Lines and arrays are read through a window, never whole."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from grpo_frontier.errors import BadInput
from grpo_frontier.worker.tasks.data.readers.columns import PROMPTS, USUAL_PROMPTS, fold, listed
from grpo_frontier.worker.tasks.data.readers.reading import Reading
from grpo_frontier.worker.tasks.data.readers.record import MAX_DEPTH, Record, shown

# One JSON object is parsed whole, and it may hold all the rows of a file.
MAX_DOCUMENT_CHARACTERS = 250_000_000
MAX_DOCUMENT_VALUES = 15_000_000

# Joined files leave byte-order marks inside, and pasted ones a Markdown fence or a comment.
_BETWEEN_ROWS = re.compile(r"(?>(?:[\s,\ufeff]+|```\w*|(?://|#).*)*)")
_STRING = re.compile(r'"[^"\\]*+(?>(?:\\.[^"\\]*+)*)"?')
_DECODER = json.JSONDecoder()
_SHARED_TEXT = re.compile(r"instructions?|system(_prompt)?|task_prefix|context")
_WINDOW = 1 << 20  # characters


def read_json(text: TextIO, name: str, reading: Reading) -> Iterator[Record]:
    values = _outermost(text, name)
    first = list(itertools.islice(values, 2))
    rows: Iterator[tuple[Any, str]] = itertools.chain(first, values)
    is_one_object = len(first) == 1 and isinstance(first[0][0], dict)
    if is_one_object and (inside := _rows_inside(first[0][0], name, reading)):
        rows = ((row, f"{name}, row {number}") for number, row in enumerate(inside, 1))
    for row, where in rows:
        if not isinstance(row, dict):
            raise BadInput(
                f"{where}: a row must be a JSON object, not {shown(row)}. "
                'Write it as {"question": ..., "answer": ...}.'
            )
        yield Record(row, where)


def _outermost(text: TextIO, name: str) -> Iterator[tuple[Any, str]]:
    """The file's values, or the items of its array, each with its place."""
    window, at, line, count, in_array = "", 0, 1, 0, False
    while True:
        start = _BETWEEN_ROWS.match(window, at).end()  # type: ignore[union-attr]
        first_line = line + window.count("\n", at, start)
        where = f"{name}, line {first_line}" + (f" (row {count + 1})" if in_array else "")
        if window.startswith("]" if in_array else "[", start):
            in_array, at, line = not in_array, start + 1, first_line
            continue
        try:
            value, end = _DECODER.raw_decode(window, start)
        except json.JSONDecodeError as error:
            at_edge = error.msg.startswith("Unterminated") or error.pos > len(window) - 16
            if at_edge and (longer := _grown(window[at:], text, where)):
                window, at = longer, 0
                continue
            if start < len(window):
                near = shown(window[max(error.pos - 20, start) : error.pos + 20])
                line = first_line + window.count("\n", start, error.pos)
                raise BadInput(
                    f"{where}: not valid JSON: {error.msg.removesuffix(' at')}, on line {line} "
                    f"near {near}. Fix or remove it."
                ) from None
            if in_array:
                raise BadInput(f"{where}: the array has no closing ]. Copy it again.") from None
            return
        except (RecursionError, ValueError):
            raise BadInput(
                f"{where}: the row is nested over the limit of {MAX_DEPTH} levels, or a number in "
                "it has too many digits and needs quotes. Fix or remove it."
            ) from None
        yield value, where
        at, line, count = end, first_line + window.count("\n", start, end), count + 1


def _grown(window: str, text: TextIO, where: str) -> str | None:
    """Twice as long, or None at the end of the file. Its limits are over twice those of a row."""
    if not (more := text.read(max(len(window), _WINDOW))):
        return None
    window += more
    # Values are counted in the text, since parsing them would take twenty times the memory.
    if len(window) > MAX_DOCUMENT_CHARACTERS or (
        len(window) > MAX_DOCUMENT_VALUES
        and sum(map(_STRING.sub("", window).count, ",[{")) > MAX_DOCUMENT_VALUES
    ):
        raise BadInput(
            f"{where}: one JSON object is read whole, and this one is over the limit of "
            f"{MAX_DOCUMENT_CHARACTERS:,} characters or {MAX_DOCUMENT_VALUES:,} values. If it "
            "holds all the rows, save them as JSON Lines or as an array. If it is a row, remove it."
        )
    return window


def _rows_inside(document: dict[str, Any], name: str, reading: Reading) -> list[Any] | None:
    """The rows of a file that is one object: {"data": [rows]}, splits, or columns."""
    lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
    splits = {key: value for key, value in lists.items() if isinstance(value[0], dict)}
    # An `instruction` or `conversations` beside or around a list of rows is not a prompt.
    inside = {fold(key) for rows in splits.values() for key in rows[0]}
    wraps_rows = reading.prompts == PROMPTS and not inside.isdisjoint(PROMPTS)
    prompts = [k for k in document if fold(k) in (USUAL_PROMPTS if wraps_rows else reading.prompts)]
    if any(key in splits or not isinstance(document[key], list | dict) for key in prompts):
        return None  # text or a list of messages is one row's prompt, and not a column of them
    if splits and not prompts:
        rows = splits[reading.choose_split(name, list(splits), any_name=True)]
        beside = (key for key in document if key not in splits)
        shared = {key: document[key] for key in beside if _SHARED_TEXT.fullmatch(fold(key))}
        if shared and reading.spec.join_columns:
            return [shared | row if isinstance(row, dict) else row for row in rows]
        if shared:
            reading.notices.append(f"{name}: the model does not see {listed(shared)}.")
        return rows
    if {"columns", "data"} <= lists.keys() and isinstance(lists["data"][0], list):  # orient="split"
        return [dict(zip(map(str, lists["columns"]), row, strict=False)) for row in lists["data"]]
    columns = list(document.values())
    if len(lists) == len(columns) and len({len(column) for column in columns}) == 1:
        return [dict(zip(document, row, strict=True)) for row in zip(*columns, strict=True)]
    if columns and all(isinstance(c, dict) and c.keys() == columns[0].keys() for c in columns):
        if prompts or all(index.isdigit() for index in columns[0]):  # pandas' default layout
            return [{key: column[i] for key, column in document.items()} for i in columns[0]]
        return columns  # rows under their ids
    return None
