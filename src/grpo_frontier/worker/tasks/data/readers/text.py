"""Opening a text file in whatever encoding it was saved."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from grpo_frontier.errors import BadInput
from grpo_frontier.worker.tasks.data.readers.record import shown

_BLOCK = 1 << 18
_MARKS = (  # UTF-32's little-endian mark begins with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_CODE_PAGES = [
    *("cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874"),
    *("cp932", "cp949", "cp950", "gb18030", "mac_roman", "cp850"),
]
# What other code pages turn into when they are read as Windows-1252.
_NOT_WESTERN = re.compile(
    r"""
    [^\x00-\x7f\xa0«»“”‘’…–—]{3}     # a word in another script
    | [a-z][À-ÖØ-ÞŠŽŒŸ]               # a capital inside a word
    | [^\W\d][¡-©«¬®¯±³¶¸¹¼-¿‚ƒ„†‡ˆ‰‹˜][a-z]  # a sign inside a word
    | [ðþýÐÞÝ\ufffd]                  # Turkish and Czech letters; bytes with no meaning
    """,
    re.VERBOSE,
)
_UTF8_AS_LATIN = re.compile(r"[\xc2\xc3][\x80-\xbf]|\xe2[\x80-\x88][\x80-\xbf]")


def open_bytes(path: Path) -> BinaryIO:
    with path.open("rb") as file:
        gzipped = file.read(2) == b"\x1f\x8b"
    return cast(BinaryIO, gzip.open(path)) if gzipped else path.open("rb")


def open_text(path: Path, name: str, encoding: str | None, notices: list[str]) -> TextIO:
    """The whole file is known to decode, and every kind of line end reads as a newline."""
    with open_bytes(path) as file:
        start = file.read(4096)
    marked = next((codec for mark, codec in _MARKS if start.startswith(mark)), None)
    codec = marked or encoding or _unmarked_utf16(start) or _unmarked_utf16(start[:8]) or "utf-8"
    if (line := _first_undecodable_line(path, codec)) is not None:
        if marked or encoding or codec != "utf-8":
            raise BadInput(
                f"{name}, line {line}: the text is not valid {codec}. "
                "Save the file as UTF-8, or name its encoding with task.encoding."
            )
        codec = _western_or_refuse(path, name, line, notices)
    return io.TextIOWrapper(open_bytes(path), codec)


def _unmarked_utf16(start: bytes) -> str | None:
    """ASCII in UTF-16 has a zero in every other byte. Chinese data may have it only in its keys."""
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) < max(len(start) // 16, 3) or min(even, odd) * 4 > max(even, odd):
        return None
    return "utf-16-be" if even > odd else "utf-16-le"


def _first_undecodable_line(path: Path, codec: str) -> int | None:
    decoder, line = codecs.getincrementaldecoder(codec)(), 1
    with open_bytes(path) as file:
        while True:
            block = file.read(_BLOCK)
            try:
                line += decoder.decode(block, final=not block).count("\n")
            except UnicodeDecodeError as error:
                return line + error.object[: error.start].count(b"\n")
            except UnicodeError:  # utf-16 was asked for, and the file has no byte-order mark
                return line
            if not block:
                return None


def _western_or_refuse(path: Path, name: str, bad_line: int, notices: list[str]) -> str:
    """A single-byte code page cannot be proved, so only plainly Western text is taken as such."""
    example = ""
    for number, raw in _non_ascii_lines(path):
        text = raw.decode("cp1252", "replace")
        if b"\0" in raw:
            raise BadInput(f"{name} is not text. Give a JSONL, JSON, CSV, TSV or Parquet file.")
        if _UTF8_AS_LATIN.search(raw.decode("latin-1")) and _is_utf8(raw):
            raise BadInput(
                f"{name}, line {bad_line}: the text is not valid UTF-8, though line {number} is. "
                "The file mixes encodings or was cut short. Save all of it as UTF-8."
            )
        if _NOT_WESTERN.search(text):
            raise BadInput(
                f"{name}, line {bad_line}: the text is neither UTF-8 nor Windows-1252. "
                f"Save the file as UTF-8, or set task.encoding.{_suggestion(path)}"
            )
        example = example or f"line {number} has {shown(_around_accent(text))}"
    notices.append(
        f"{name} is not UTF-8 and was read as Windows-1252: {example}. "
        "If that looks wrong, set task.encoding."
    )
    return "cp1252"


def _non_ascii_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    with io.TextIOWrapper(open_bytes(path), "latin-1") as file:
        for number, line in enumerate(iter(lambda: file.readline(_BLOCK * 4), ""), 1):
            if not line.isascii():
                yield number, line.encode("latin-1")


def _is_utf8(raw: bytes) -> bool:
    return "\ufffd" not in raw.decode("utf-8", "replace")


def _around_accent(text: str) -> str:
    at = next(i for i, character in enumerate(text) if not character.isascii())
    return text[max(at - 15, 0) : at + 25].strip()


def _suggestion(path: Path) -> str:
    from charset_normalizer import from_bytes

    sample = b""
    for _, raw in _non_ascii_lines(path):
        if len(sample := sample + raw) > 1 << 16:
            break
    best = from_bytes(sample, cp_isolation=_CODE_PAGES).best()
    if best is None or str(best).isascii():
        return ""
    return f" A guess: task.encoding={best.encoding} gives {shown(_around_accent(str(best)))}."
