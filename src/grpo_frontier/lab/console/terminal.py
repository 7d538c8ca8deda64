"""Writing to the terminal. Nothing here reads markup, so a user's text stays text."""

import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from grpo_frontier.records.metrics import describe
from grpo_frontier.spec.redact import redact


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """rich would exit, and so `| head` would end a run."""
        _discard(sys.stdout)


console = _Console(markup=False, emoji=False, highlight=False)

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_UNWRAPPED = 10_000  # columns, for output that goes to a file or a pipe


def clean(text: str) -> str:
    """Without credentials, and with control characters spelt out so that they do nothing."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], redact(text))


def say(text: str = "", style: str = "") -> None:
    """Print without breaking lines, so that commands and paths can be copied whole."""
    with _if_writable(sys.stdout):
        console.print(Text(clean(text), style=style), soft_wrap=True)


def show(renderable: RenderableType) -> None:
    """Print wrapped to the terminal's width. The caller has cleaned the text in it."""
    with _if_writable(sys.stdout):
        console.print(renderable)


def note(*texts: str) -> None:
    for text in texts:
        say(f"Note: {text}", "yellow")


def complain(text: str) -> None:
    with _if_writable(sys.stderr):
        print(f"Error: {clean(text)}", file=sys.stderr)


def print_json(document: Mapping[str, Any]) -> None:
    """JSON has no infinity and no NaN, so each is null."""
    strict = json.loads(json.dumps(redact(document)), parse_constant=lambda _: None)
    print(json.dumps(strict, indent=2))


def can_redraw() -> bool:
    """FORCE_COLOR, which Jupyter and CI set, makes a log pass for a terminal with rich."""
    return console.file.isatty() and console.is_terminal and not console.is_dumb_terminal


def table(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 1) -> None:
    """The first `text_columns` are aligned left, and the rest, which hold numbers, right."""
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, title in enumerate(header):
        if index < text_columns:
            grid.add_column(Text(clean(title)), overflow="fold")
        else:
            grid.add_column(Text(clean(title)), justify="right", no_wrap=True)
    for row in rows:
        grid.add_row(*(Text(clean(cell)) for cell in row))
    with _if_writable(sys.stdout):
        (console if console.is_terminal else _Console(width=_UNWRAPPED)).print(grid)


def format_metric(name: str, value: float | None) -> str:
    """A value of that metric, followed by its unit if that is MiB or seconds."""
    if value is None:
        return "-"
    unit = describe(name).unit
    digits = f"{value:,.0f}" if unit == "MiB" or abs(value) >= 1000 else f"{value:.3g}"
    return f"{digits} {unit}" if unit in ("MiB", "s") else digits


def command(subcommand: str, *arguments: str) -> str:
    """A command line that works when pasted into the shell that started this one."""
    if subcommand == "run" and Path(sys.argv[0]).name == "run.py":
        words = [_program(Path(sys.executable).name), sys.argv[0]]
    else:
        words = [_program("grpo-frontier"), subcommand]
    return " ".join(_quoted(redact(word)) for word in (*words, *arguments))


@contextmanager
def _if_writable(stream: TextIO) -> Iterator[None]:
    """Work goes on when its output's reader has left, or the disk under its log is full."""
    try:
        yield
    except OSError:
        _discard(stream)


def _discard(stream: TextIO) -> None:
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def _program(name: str) -> str:
    """By its path unless this environment is on PATH, which after `make run` it is not."""
    beside_python = Path(sys.executable).parent / name
    if shutil.which(name) == str(beside_python) or not beside_python.exists():
        return name
    relative = os.path.relpath(beside_python)
    return str(beside_python) if relative.startswith("..") else os.path.join(".", relative)


def _quoted(word: str) -> str:
    if _CONTROL.search(word) or re.search(r"\t|\s\n", word):  # printing would alter these
        spelt = (c if c.isprintable() and c not in "\\'" else _as_bytes(c) for c in word)
        return f"$'{''.join(spelt)}'"
    if "'" in word and not re.search(r'["$`\\!]', word):
        return f'"{word}"'  # easier to read than shlex's way with single quotes
    return shlex.quote(word)


def _as_bytes(character: str) -> str:
    is_byte = "\udc80" <= character <= "\udcff"  # how Python reads an argument that is no UTF-8
    data = character.encode(errors="surrogateescape" if is_byte else "surrogatepass")
    return "".join(f"\\{byte:03o}" for byte in data)
