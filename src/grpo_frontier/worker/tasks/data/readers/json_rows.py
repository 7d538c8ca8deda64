"""JSON Lines and JSON. Lines and arrays are read through a window, never whole."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from grpo_frontier.errors import BadInput
from grpo_frontier.worker.tasks.data.examples import BadRow
from grpo_frontier.worker.tasks.data.readers.columns import PROMPTS, USUAL_PROMPTS, fold, listed
from grpo_frontier.worker.tasks.data.readers.reading import Reading
from grpo_frontier.worker.tasks.data.readers.record import (
    MAX_DOCUMENT_CHARACTERS,
    MAX_DOCUMENT_VALUES,
    Record,
    has_more_values,
    shown,
    too_deep,
)

# Joined files leave byte-order marks inside, and pasted ones a Markdown fence or a comment.
_BETWEEN_ROWS = re.compile(r"(?:[\s,\ufeff]+|```\w*|(?://|#).*)*+")
_DECODER = json.JSONDecoder()
_SHARED_TEXT = re.compile(r"instructions?|system(_prompt)?|task_prefix|context")
_WINDOW = 1 << 20  # characters


def read_json(text: TextIO, name: str, reading: Reading) -> Iterator[Record]:
    records = _objects(text, name)
    first = list(itertools.islice(records, 2))
    is_whole = len(first) == 1 and not first[0][1]
    if is_whole and (rows := _rows_inside(dict(first[0][0].values), name, reading)):
        return (_record(row, f"{name}, row {i}") for i, row in enumerate(rows, 1))
    return (record for record, _ in itertools.chain(first, records))


def _objects(text: TextIO, name: str) -> Iterator[tuple[Record, bool]]:
    """The file's outermost objects, and whether each is an item of an array."""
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
                raise _invalid(error, start, name, first_line) from None
            if in_array:
                raise BadInput(f"{where}: the array has no closing ]. Copy it again.") from None
            return
        except (RecursionError, ValueError) as error:
            too_long = BadRow(f"{where}: a number has too many digits, and needs quotes")
            fault = too_deep(where) if isinstance(error, RecursionError) else too_long
            window += text.readline(MAX_DOCUMENT_CHARACTERS)
            end = window.find("\n", start)
            if in_array or end < 0 or window.startswith((" ", "\t"), end + 1):  # its end is unknown
                raise BadInput(f"{fault}. Make it smaller, or remove it.") from None
            yield Record({}, where, fault=fault), in_array
        else:
            yield _record(value, where), in_array
        at, line, count = end, first_line + window.count("\n", start, end), count + 1


def _grown(window: str, text: TextIO, where: str) -> str | None:
    """Twice as long, or None at the end of the file. Its limits are over twice those of a row."""
    if not (more := text.read(max(len(window), _WINDOW))):
        return None
    if len(window) + len(more) > MAX_DOCUMENT_CHARACTERS:
        limit = f"{MAX_DOCUMENT_CHARACTERS:,} characters"
    elif has_more_values(window := window + more, MAX_DOCUMENT_VALUES):
        limit = f"{MAX_DOCUMENT_VALUES:,} values"
    else:
        return window
    raise BadInput(
        f"{where}: one JSON object is read whole, and this one is over the limit of {limit}. If "
        "it holds all the rows, save them as JSON Lines or as an array. If it is a row, remove it."
    )


def _invalid(error: json.JSONDecodeError, start: int, name: str, first_line: int) -> BadInput:
    line = first_line + error.doc.count("\n", start, error.pos)
    begun = f" (in the row that begins on line {first_line})" if line != first_line else ""
    near = error.doc[max(error.pos - 20, start) : error.pos + 20]
    return BadInput(
        f"{name}, line {line}: not valid JSON{begun}: {error.msg.removesuffix(' at')}, "
        f"near {shown(near)}. Fix or remove it."
    )


def _record(value: Any, where: str) -> Record:
    if not isinstance(value, dict):
        raise BadInput(
            f"{where}: a row must be a JSON object, not {shown(value)}. "
            'Write it as {"question": ..., "answer": ...}.'
        )
    return Record(value, where)


def _rows_inside(document: dict[str, Any], name: str, reading: Reading) -> list[Any] | None:
    """The rows of a file that is one object: {"data": [rows]}, splits, or columns."""
    lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
    splits = {key: value for key, value in lists.items() if isinstance(value[0], dict)}
    # An `instruction` or `conversations` beside or around a list of rows is not a prompt.
    inside = {fold(key) for rows in splits.values() for key in rows[0]}
    wraps_rows = reading.prompts == PROMPTS and not inside.isdisjoint(PROMPTS)
    prompts = [k for k in document if fold(k) in (USUAL_PROMPTS if wraps_rows else reading.prompts)]
    if any(_is_one_prompt(document[key]) for key in prompts):
        return None
    if splits and not prompts:
        rows = splits[reading.choose_split(name, list(splits), any_name=True)]
        shared = {k: v for k, v in document.items() if _SHARED_TEXT.fullmatch(fold(k))}
        if shared and reading.spec.join_columns:
            shared = {key: value for key, value in shared.items() if key not in splits}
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


def _is_one_prompt(value: Any) -> bool:
    """Text or a list of messages, as against a column of them."""
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], dict)
    return not isinstance(value, dict)
