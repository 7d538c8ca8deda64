"""JSON Lines and JSON. Lines and arrays are read through a window, never whole."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from grpo_frontier.errors import BadInput
from grpo_frontier.spec import TaskSpec
from grpo_frontier.worker.tasks.data.readers.columns import fold, prompt_names
from grpo_frontier.worker.tasks.data.readers.record import (
    MAX_ROW_CHARACTERS,
    Record,
    shown,
    too_deep,
    too_large,
)

_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")  # joined files leave byte-order marks inside
_DECODER = json.JSONDecoder()


def read_json(
    text: TextIO, name: str, spec: TaskSpec, split: str, may_be_document: bool
) -> Iterator[Record]:
    """`may_be_document`: one object may hold all the rows, and so be larger than any of them."""
    window = _Window(text, name)
    in_array, count = False, 0
    while character := window.peek():
        if character == ("]" if in_array else "["):
            in_array = not in_array
            window.skip(1)
            continue
        count += 1
        where = f"{name}, line {window.line}" + (f" (row {count})" if in_array else "")
        outermost = count == 1 and not in_array
        value = window.value(where, any_size=outermost and may_be_document)
        alone = outermost and not window.peek()
        if alone and not _is_row(value, spec) and (rows := _rows_inside(value, split)) is not None:
            yield from (_record(row, f"{name}, row {i}") for i, row in enumerate(rows, 1))
        else:
            yield _record(value, where)
    if in_array:
        raise BadInput(
            f"{name}, line {window.line}: the array has no closing ]. "
            "The file may be cut short: copy it again."
        )


class _Window:
    """Always holds a largest row's worth of what comes next."""

    def __init__(self, text: TextIO, name: str) -> None:
        self._text, self._name = text, name
        self._buffer, self._at, self._ended = "", 0, False
        self.line = 1

    def peek(self) -> str:
        """The first character of the next value, or "" at the end."""
        while True:
            if not self._ended and len(self._buffer) - self._at <= MAX_ROW_CHARACTERS:
                more = self._text.read(MAX_ROW_CHARACTERS + 1)
                self._buffer, self._at, self._ended = self._buffer[self._at :] + more, 0, not more
                continue
            gap = _BETWEEN_ROWS.match(self._buffer, self._at)
            if not gap or gap.end() == self._at:
                return self._buffer[self._at : self._at + 1]
            self.skip(gap.end() - self._at)

    def skip(self, count: int) -> None:
        self.line += self._buffer.count("\n", self._at, self._at + count)
        self._at += count

    def value(self, where: str, any_size: bool = False) -> Any:
        try:
            value, end = _DECODER.raw_decode(self._buffer, self._at)
        except RecursionError:
            raise too_deep(where) from None
        except json.JSONDecodeError as error:
            at_edge = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
            if self._ended or not at_edge:
                raise self._invalid(error) from None
            if not any_size:
                raise too_large(where) from None
            self._buffer, self._ended = self._buffer + self._text.read(), True
            return self.value(where)
        except ValueError:
            raise BadInput(f"{where}: a number has too many digits. Put it in quotes.") from None
        self.skip(end - self._at)
        return value

    def _invalid(self, error: json.JSONDecodeError) -> BadInput:
        line = self.line + self._buffer.count("\n", self._at, error.pos)
        begun = f" (in the row that begins on line {self.line})" if line != self.line else ""
        near = self._buffer[max(error.pos - 20, self._at) : error.pos + 20]
        return BadInput(
            f"{self._name}, line {line}: not valid JSON{begun}: {error.msg.removesuffix(' at')}, "
            f"near {shown(near)}. Fix or remove it."
        )


def _record(value: Any, where: str) -> Record:
    if not isinstance(value, dict):
        raise BadInput(
            f"{where}: a row must be a JSON object, not {shown(value)}. "
            'Write it as {"question": ..., "answer": ...}.'
        )
    return Record(value, where)


def _is_row(value: Any, spec: TaskSpec) -> bool:
    """Whether its prompt column holds one prompt, and not a column of them."""
    return isinstance(value, dict) and any(
        isinstance(item, str) or (isinstance(item, list) and item and isinstance(item[0], dict))
        for key, item in value.items()
        if fold(key) in prompt_names(spec)
    )


def _rows_inside(document: Any, split: str) -> list[Any] | None:
    """The rows of a file that is one object: {"data": [rows]}, or a column under each key."""
    if not isinstance(document, dict) or not document:
        return None
    lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
    objects = [key for key, value in lists.items() if isinstance(value[0], dict)]
    if split in objects or len(objects) == 1:
        return lists[split if split in objects else objects[0]]
    columns = list(document.values())
    if len(lists) == len(columns) and len({len(column) for column in columns}) == 1:
        return [dict(zip(document, row, strict=True)) for row in zip(*columns, strict=True)]
    if all(isinstance(c, dict) and c.keys() == columns[0].keys() for c in columns):
        if all(index.isdigit() for index in columns[0]):  # pandas' default layout
            return [{key: column[i] for key, column in document.items()} for i in columns[0]]
        return columns  # rows under their ids
    return None
