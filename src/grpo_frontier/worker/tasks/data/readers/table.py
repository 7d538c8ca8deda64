"""CSV and TSV. Cells stay text, so that `007` is never 7 and `NA` is never missing."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import TextIO

from grpo_frontier.errors import BadInput
from grpo_frontier.worker.tasks.data.readers.columns import (
    USUAL_PROMPTS,
    answer_names,
    fold,
    no_such_column,
)
from grpo_frontier.worker.tasks.data.readers.reading import Reading
from grpo_frontier.worker.tasks.data.readers.record import MAX_ROW_CHARACTERS, Record, shown

_HEADER_WITHIN, _HEADER_CHARACTERS = 100, 1_000_000  # lines, and their characters in all
_TOTAL = re.compile(r"(grand |sub ?)?totals?:?|sum:?", re.IGNORECASE)
_FIGURE = re.compile(r"[-–—]|=.*|\W{0,2}\d[\d.,'\s]*\W{0,2}")
_COUNT = re.compile(r"\d+( (rows|questions|prompts|problems|items))?")


def read_table(text: TextIO, name: str, reading: Reading, suffix: str) -> Iterator[Record]:
    spec, notices = reading.spec, reading.notices
    reading.keys_used.add("delimiter")
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS + 1))
    top = text.read(_HEADER_CHARACTERS).replace("\ufeff", "").split("\n")[:_HEADER_WITHIN]
    if not any(line.strip() for line in top):
        return
    delimiter, above = _find_header(top, name, reading, suffix)
    if titles := [x for x in top[:above] if x.strip(f' "\n{delimiter}') and x[:4] != "sep="]:
        notices.append(
            f"{name}: the header is line {above + 1}. Left out the {len(titles)} line(s) of text "
            f"above it, from {shown(titles[0].strip())}."
        )
    header = [cell.strip() for cell in _cells(top[above], delimiter)]
    if twice := [c for c, count in Counter(map(fold, header)).items() if c and count > 1]:
        raise BadInput(f"{name}, line {above + 1}: two columns are named {shown(twice[0])}.")
    width = max(i for i, column in enumerate(header) if column) + 1
    prompts = [i for name in reading.prompts for i, c in enumerate(header) if fold(c) == name]
    asked = prompts if spec.prompt_template else prompts[:1]
    # Space at the end of a plain-text prompt is part of it.
    unstripped = {
        header[i] for i in prompts if spec.prompt_column or fold(header[i]) in USUAL_PROMPTS
    }
    is_tight = not re.search(f"(^|{re.escape(delimiter)}) ", top[above])
    plain_text = next((i for i in asked if is_tight and fold(header[i]) == "prompt"), None)

    repeats = 0
    for where, cells in _rows(text, delimiter, name, above + 1, plain_text):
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
        values = {
            column: cell if column in unstripped else cell.strip()
            for column, cell in itertools.zip_longest(header, cells, fillvalue="")
            if column
        }
        yield Record(values, where, delimiter == ";", is_totals=_is_totals(trimmed, asked))
    if repeats:
        notices.append(f"{name}: left out {repeats:,} row(s) that repeat the header.")


def _is_totals(cells: list[str], asked: list[int]) -> bool:
    """A row of totals has a label, then figures, and no prompt: `sum` may be a kind of task."""
    (_, label), *rest = ((i, cell) for i, cell in enumerate(cells) if cell)
    counts_rows = len(asked) == 1 and "total" in label.lower()
    return bool(_TOTAL.fullmatch(label)) and all(
        counts_rows and _COUNT.fullmatch(cell) if i in asked else _FIGURE.fullmatch(cell)
        for i, cell in rest
    )


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _find_header(top: list[str], name: str, reading: Reading, suffix: str) -> tuple[str, int]:
    """The delimiter and index of the first line that names the prompt column."""
    spec = reading.spec
    delimiters = "\t,;|" if suffix == ".tsv" else ",;\t|"
    if spec.delimiter:
        delimiters = spec.delimiter if len(spec.delimiter) == 1 else "\t"
    splits = [(d, i, _cells(line, d)) for i, line in enumerate(top) for d in delimiters]
    headers = [split for split in splits if set(map(fold, split[2])) & set(reading.prompts)]
    if not headers:
        # The likeliest header is the first line that has several cells.
        _, index, cells = min(splits, key=lambda s: (sum(map(bool, s[2])) < 2, s[1], -len(s[2])))
        error = no_such_column(f"{name}, line {index + 1}", "prompt", spec, cells)
        raise BadInput(f"{error} A table needs a header row; task.delimiter sets its separator.")
    # A title may be the word "Question", so a line that also names the answers wins.
    complete = (split for split in headers if set(map(fold, split[2])) & set(answer_names(spec)))
    return next(complete, headers[0])[:2]


def _rows(
    text: TextIO, delimiter: str, name: str, above: int, plain_text: int | None
) -> Iterator[tuple[str, list[str]]]:
    """Spaces after a delimiter are dropped, except those that indent the cell at `plain_text`."""
    row: list[str] = []  # its lines so far

    def lines() -> Iterator[str]:
        text.seek(0)
        size, every = 0, iter(lambda: text.readline(MAX_ROW_CHARACTERS + 2), "")
        for line in itertools.islice(every, above, None):
            if (size := len(line) + (size if row else 0)) > MAX_ROW_CHARACTERS + 1:
                raise BadInput(  # where the row ends is not known, so it cannot be left out
                    f"{where}: the row is over the limit of {MAX_ROW_CHARACTERS:,} characters. "
                    "Close a quote that was left open, or remove the row."
                )
            row.append(line.removeprefix("\ufeff"))
            yield row[-1]

    reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=True, strict=True)
    where = f"{name}, line {above + 1}"
    try:
        for cells in reader:
            if plain_text is not None and plain_text < len(cells):
                cells = _with_indent(cells, plain_text, row, delimiter)
            yield where, cells
            where = f"{name}, line {above + 1 + reader.line_num}"
            row.clear()
    except csv.Error:
        raise BadInput(
            f"{where}: a cell opens with a double quote and does not end with one. Close a quote "
            'that was left open, or quote the whole cell and write each quote inside it as "".'
        ) from None


def _with_indent(cells: list[str], index: int, lines: list[str], delimiter: str) -> list[str]:
    """The spaces before this cell were meant, unless the row has one after every delimiter."""
    if not any(line.startswith(" ") or f"{delimiter} " in line for line in lines):
        return cells
    exact = next(csv.reader(lines, delimiter=delimiter))
    if len(exact) != len(cells) or exact[index].lstrip(" ") != cells[index]:
        return cells
    is_padded = index > 0 and len(exact) > 2 and all(cell.startswith(" ") for cell in exact[1:])
    return cells if is_padded else [*cells[:index], exact[index], *cells[index + 1 :]]
