"""JSON Lines and JSON. Lines and arrays are read through a window, never whole."""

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
    MAX_ROW_CHARACTERS,
    Record,
    check_values,
    has_more_values,
    shown,
    too_deep,
    too_large,
)

# Joined files leave byte-order marks inside, and pasted ones a Markdown fence or a comment.
_BETWEEN_ROWS = re.compile(r"(?:[\s,\ufeff]+|```\w*|(?://|#).*)*+")
_DECODER = json.JSONDecoder()
_SHARED_TEXT = re.compile(r"instructions?|system(_prompt)?|task_prefix|context")
_WINDOW, _MOST_GROWTH = 1 << 20, 1 << 24  # characters


def read_json(text: TextIO, name: str, reading: Reading, may_be_document: bool) -> Iterator[Record]:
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
        may_wrap = outermost and may_be_document and not _begins_like_a_row(window.view(), reading)
        try:
            value = window.value(where, may_wrap)
        except BadRow as fault:
            if in_array or not window.in_a_line_of_its_own():
                raise BadInput(f"{fault}. Make it smaller, or remove it.") from None
            yield Record({}, where, fault=fault)
            window.skip_line()
            continue
        is_document = outermost and not window.peek() and not _is_row(value, reading)
        if is_document and (rows := _rows_inside(value, name, reading)) is not None:
            yield from (_record(row, f"{name}, row {i}") for i, row in enumerate(rows, 1))
        else:
            yield _record(value, where)
    if in_array:
        raise BadInput(
            f"{name}, line {window.line}: the array has no closing ]. "
            "The file may be cut short: copy it again."
        )


class _Window:
    """Holds what comes next, and grows for a row that does not fit."""

    def __init__(self, text: TextIO, name: str) -> None:
        self._text, self._name = text, name
        self._buffer, self._at, self._ended = "", 0, False
        self.line = 1

    def peek(self) -> str:
        """The first character of the next value, or "" at the end."""
        while True:
            if not self._ended and len(self._buffer) - self._at <= _WINDOW:
                self._read(_WINDOW + 1)
                continue
            gap = _BETWEEN_ROWS.match(self._buffer, self._at)
            if not gap or gap.end() == self._at:
                return self._buffer[self._at : self._at + 1]
            self.skip(gap.end() - self._at)

    def skip(self, count: int) -> None:
        self.line += self._buffer.count("\n", self._at, self._at + count)
        self._at += count

    def view(self) -> str:
        return self._buffer[self._at :]

    def in_a_line_of_its_own(self) -> bool:
        """Whether the next line, if it is in view, begins another row."""
        end = self._buffer.find("\n", self._at)
        return end < 0 or self._buffer[end + 1 : end + 2] in ("", "{", "\n")

    def skip_line(self) -> None:
        while (end := self._buffer.find("\n", self._at)) < 0 and not self._ended:
            self._at = len(self._buffer)
            self._read(_WINDOW)
        self._at = end if end >= 0 else len(self._buffer)

    def value(self, where: str, may_wrap: bool) -> Any:
        """`may_wrap`: it may hold all the rows, and so obeys the limits of a whole file."""
        while (found := self._decode(where)) is None:
            held = len(self._buffer) - self._at
            if may_wrap and held < 4 * _WINDOW:  # it may yet be one long line of many
                self._read(held)
            elif may_wrap:
                self._read_document()
            elif held > MAX_ROW_CHARACTERS:
                raise too_large(where)
            else:
                self._read(min(held, _MOST_GROWTH, MAX_ROW_CHARACTERS + 1 - held), where)
        self.skip(found[1] - self._at)
        return found[0]

    def _read(self, count: int, row: str | None = None) -> None:
        """`row`: the place of a row that fills the whole window."""
        self._buffer, self._at = self._buffer[self._at :], 0
        if row:
            check_values(self._buffer, row)
        more = self._text.read(count)
        self._buffer, self._ended = self._buffer + more, not more

    def _read_document(self) -> None:
        """In blocks: as one string, a single emoji would make every character take four bytes."""
        blocks = [self.view()]
        size = len(blocks[0])
        for block in iter(lambda: self._text.read(_WINDOW), ""):
            if (size := size + len(block)) > MAX_DOCUMENT_CHARACTERS:
                raise self._too_large(f"{MAX_DOCUMENT_CHARACTERS:,} characters")
            blocks.append(block)
        self._buffer, self._at, self._ended = "".join(blocks), 0, True
        if has_more_values(self._buffer, MAX_DOCUMENT_VALUES):
            raise self._too_large(f"{MAX_DOCUMENT_VALUES:,} values")

    def _too_large(self, limit: str) -> BadInput:
        return BadInput(
            f"{self._name} is one JSON object, which is read whole, and is over the limit of "
            f"{limit}. Save its rows as JSON Lines or as an array, which may be of any length."
        )

    def _decode(self, where: str) -> tuple[Any, int] | None:
        """The next value and its end, or None if it runs past the window."""
        try:
            return _DECODER.raw_decode(self._buffer, self._at)
        except RecursionError:
            raise too_deep(where) from None
        except json.JSONDecodeError as error:
            at_edge = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
            if self._ended or not at_edge:
                raise self._invalid(error) from None
            return None
        except ValueError:
            raise BadRow(f"{where}: a number has too many digits, and needs quotes") from None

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


def _begins_like_a_row(text: str, reading: Reading) -> bool:
    """Whether an object has a prompt before its first nested value, and so obeys a row's limits."""
    flat = re.split(r'":\s*[\[{]', text, maxsplit=1)[0]
    names = USUAL_PROMPTS if reading.prompts == PROMPTS else reading.prompts
    return any(fold(key) in names for key in re.findall(r'"([^"\\]{1,99})":\s*"', flat))


def _is_row(value: Any, reading: Reading) -> bool:
    """Whether its prompt column holds one prompt, and not a column of them."""
    return isinstance(value, dict) and any(
        not isinstance(value[key], list | dict) or _first_object(value[key])
        for key in _prompt_keys(value, reading)
    )


def _prompt_keys(value: dict[str, Any], reading: Reading) -> list[str]:
    """An `instruction` or `conversations` beside or around a list of rows is not a prompt."""
    inside = {fold(key) for item in value.values() for key in _first_object(item)}
    wraps_rows = reading.prompts == PROMPTS and not inside.isdisjoint(PROMPTS)
    return [key for key in value if fold(key) in (USUAL_PROMPTS if wraps_rows else reading.prompts)]


def _first_object(value: Any) -> dict[str, Any]:
    return value[0] if isinstance(value, list) and value and isinstance(value[0], dict) else {}


def _rows_inside(document: Any, name: str, reading: Reading) -> list[Any] | None:
    """The rows of a file that is one object: {"data": [rows]}, splits, or columns."""
    if not isinstance(document, dict) or not document:
        return None
    has_columns = bool(_prompt_keys(document, reading))
    lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
    objects = [key for key, value in lists.items() if isinstance(value[0], dict)]
    if objects and not has_columns:
        if beside := [key for key in document if _SHARED_TEXT.fullmatch(fold(key))]:
            reading.notices.append(
                f"{name}: the model does not see {listed(beside)}, which lies outside the rows. "
                "Give it as task.system_prompt, or in task.prompt_template."
            )
        if len(objects) == 1 and objects[0] != reading.split:
            return lists[objects[0]]
        if (split := reading.choose_split(name, objects)) not in objects:
            raise BadInput(
                f"{name} has no split {split}. Its splits: {', '.join(objects)}. "
                f"Name one with task.{'eval_' if reading.held_out else ''}split."
            )
        return lists[split]
    if {"columns", "data"} <= lists.keys() and isinstance(lists["data"][0], list):  # orient="split"
        return [dict(zip(map(str, lists["columns"]), row, strict=False)) for row in lists["data"]]
    columns = list(document.values())
    if len(lists) == len(columns) and len({len(column) for column in columns}) == 1:
        return [dict(zip(document, row, strict=True)) for row in zip(*columns, strict=True)]
    if all(isinstance(c, dict) and c.keys() == columns[0].keys() for c in columns):
        if has_columns or all(index.isdigit() for index in columns[0]):  # pandas' default layout
            return [{key: column[i] for key, column in document.items()} for i in columns[0]]
        return columns  # rows under their ids
    return None
