"""CSV and TSV. Cells stay text, so that `007` is never 7 and `NA` is never missing."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import TextIO

from grpo_frontier.errors import BadInput
from grpo_frontier.spec import TaskSpec
from grpo_frontier.worker.tasks.data.readers.columns import (
    answer_names,
    fold,
    no_such_column,
    prompt_names,
)
from grpo_frontier.worker.tasks.data.readers.record import (
    MAX_ROW_CHARACTERS,
    Record,
    shown,
    too_large,
)

_HEADER_WITHIN = 100  # lines
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?", re.IGNORECASE)


def read_table(
    text: TextIO, name: str, spec: TaskSpec, notices: list[str], suffix: str
) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS + 1))
    lines = _lines(text, name)
    top = list(itertools.islice(lines, _HEADER_WITHIN))
    if not any(line.strip() for line in top):
        return
    delimiter, above = _find_header(top, name, spec, suffix)
    if titles := [x for x in top[:above] if x.strip(f' "\n{delimiter}') and x[:4] != "sep="]:
        notices.append(
            f"{name}: the header is line {above + 1}. Left out the {len(titles)} line(s) of text "
            f"above it, from {shown(titles[0].strip())}."
        )
    header = [cell.strip() for cell in _cells(top[above], delimiter)]
    _refuse_repeated_names(header, f"{name}, line {above + 1}")
    width = max(i for i, column in enumerate(header) if column) + 1
    prompts = {column for column in header if fold(column) in prompt_names(spec)}

    repeats = 0
    body = itertools.chain(top[above + 1 :], lines)
    for where, cells in _rows(body, delimiter, name, above + 2):
        trimmed = [cell.strip() for cell in cells]
        if "".join(trimmed) in ("", "```"):  # blank, or the end of a Markdown fence
            continue
        if trimmed == header:
            repeats += 1
            continue
        if any(trimmed[width:]):
            raise BadInput(
                f"{where}: the row has more cells than the header's {width}. "
                f"Put a cell that holds {shown(delimiter)} in double quotes."
            )
        if _TOTAL.fullmatch(trimmed[0]):
            raise BadInput(f"{where}: {shown(trimmed[0])} begins a row of totals. Remove the row.")
        values = {
            # Space at the end of a plain-text prompt is part of it.
            column: cell if column in prompts else cell.strip()
            for column, cell in itertools.zip_longest(header, cells, fillvalue="")
            if column
        }
        yield Record(values, where, delimiter == ";")
    if repeats:
        notices.append(f"{name}: left out {repeats:,} row(s) that repeat the header.")


def _lines(text: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 2), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS + 1:
            raise too_large(f"{name}, line {number}")
        yield line.removeprefix("\ufeff")


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _find_header(top: list[str], name: str, spec: TaskSpec, suffix: str) -> tuple[str, int]:
    """The delimiter and index of the first line that names the prompt column."""
    delimiters = "\t,;|" if suffix == ".tsv" else ",;\t|"
    if spec.delimiter:
        delimiters = spec.delimiter if len(spec.delimiter) == 1 else "\t"
    splits = [(d, i, _cells(line, d)) for i, line in enumerate(top) for d in delimiters]
    named = [(d, i, {fold(cell) for cell in cells}) for d, i, cells in splits]
    headers = [item for item in named if not item[2].isdisjoint(prompt_names(spec))]
    if not headers:
        _, index, cells = max(splits, key=lambda split: sum(map(bool, split[2])))
        first = next(i for i, line in enumerate(top) if line.strip())
        likely = max((c for _, i, c in splits if i == first), key=len)
        index, cells = (first, likely) if len(likely) > 1 else (index, cells)
        error = no_such_column(f"{name}, line {index + 1},", "prompt", spec, cells)
        raise BadInput(f"{error} A table needs a header row; task.delimiter sets its separator.")
    # A title may be the word "Question", so a line that also names the answers wins.
    complete = (item for item in headers if not item[2].isdisjoint(answer_names(spec)))
    delimiter, index, _ = next(complete, headers[0])
    return delimiter, index


def _refuse_repeated_names(header: list[str], where: str) -> None:
    seen = set()
    for column in filter(None, header):
        if fold(column) in seen:
            raise BadInput(f"{where}: two columns are named {shown(column)}. Rename one.")
        seen.add(fold(column))


def _rows(
    lines: Iterable[str], delimiter: str, name: str, first: int
) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        where = f"{name}, line {first + reader.line_num}"
        try:
            yield where, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(where) from None
            raise BadInput(
                f"{where}: a cell opens with a double quote and does not end with one. "
                'Quote the whole cell, and write each quote inside it as "".'
            ) from None
