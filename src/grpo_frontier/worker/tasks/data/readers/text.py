"""Opening a text file in whatever encoding it was saved."""

import codecs
import gzip
import io
import itertools
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from grpo_frontier.errors import BadInput
from grpo_frontier.worker.tasks.data.readers.record import shown

_WITH_MARK = ("utf-8-sig", "utf-16", "utf-32")  # chardet's answers for a byte-order mark
# Offered every code page, chardet takes small Western tables for their neighbours.
_CANDIDATES = (
    *("utf-8", "utf-16-le", "utf-16-be", *_WITH_MARK),
    *("cp1252", "cp1251", "gb18030", "cp932", "cp949"),
)
_BLOCK, _SAMPLE_BLOCKS = 4096, 64


def open_bytes(path: Path) -> BinaryIO:
    with path.open("rb") as file:
        gzipped = file.read(2) == b"\x1f\x8b"
    return cast(BinaryIO, gzip.open(path)) if gzipped else path.open("rb")


def open_text(path: Path, name: str, encoding: str | None, notices: list[str]) -> TextIO:
    """The whole file is known to decode, and every kind of line end reads as a newline."""
    guess = _guess(_sample(path))
    codec = guess if guess.lower() in _WITH_MARK else encoding or guess
    if (line := _first_undecodable_line(path, codec)) is not None:
        raise BadInput(
            f"{name}, line {line}: the text is not valid {codec.lower()}. "
            "Save the file as UTF-8, or name its encoding with task.encoding."
        )
    if not encoding and not codec.lower().startswith("utf"):
        notices.append(
            f"{name} is not UTF-8 and was read as {codec}: {_example(path, codec)}. "
            "If that looks wrong, set task.encoding."
        )
    return io.TextIOWrapper(open_bytes(path), codec)


def _guess(sample: bytes) -> str:
    import chardet

    found = chardet.detect(sample, include_encodings=_CANDIDATES)
    guess = found["encoding"] or "utf-8"
    if guess.lower().startswith("utf"):
        return guess
    beyond_ascii = [c for c in sample.decode("utf-8", "replace") if not c.isascii()]
    if 2 * beyond_ascii.count("\ufffd") <= len(beyond_ascii):
        return "utf-8"  # with stray bytes, which are to be refused and not to garble the rest
    return guess if found["confidence"] > 0.08 else "Windows-1252"  # a lone é passes for й


def _sample(path: Path) -> bytes:
    """The bytes that tell most about the encoding, since a file may be larger than memory."""
    with open_bytes(path) as file:
        if b"\0" in (start := file.read(64)):  # ASCII column names, in wide characters
            return start
        file.seek(0)
        telling = (block for block in iter(lambda: file.read(_BLOCK), b"") if not block.isascii())
        return b"".join(itertools.islice(telling, _SAMPLE_BLOCKS))


def _first_undecodable_line(path: Path, codec: str) -> int | None:
    decoder, line = codecs.getincrementaldecoder(codec)(), 1
    with open_bytes(path) as file:
        while True:
            block = file.read(64 * _BLOCK)
            try:
                line += decoder.decode(block, final=not block).count("\n")
            except UnicodeDecodeError as error:
                return line + error.object[: error.start].count(b"\n")
            except UnicodeError:  # utf-16 was asked for, and the file has no byte-order mark
                return line
            if not block:
                return None


def _example(path: Path, codec: str) -> str:
    """The first text that another encoding would read differently."""
    with io.TextIOWrapper(open_bytes(path), codec) as file:
        number = 1
        while text := file.readline(_BLOCK):
            if not text.isascii():
                at = next(i for i, character in enumerate(text) if not character.isascii())
                return f"line {number} has {shown(text[max(at - 15, 0) : at + 25].strip())}"
            number += text.endswith("\n")
    return "it holds zero bytes"
