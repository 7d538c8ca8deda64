"""Opening a text file in whatever encoding it was saved."""

import gzip
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from grpo_frontier.errors import BadInput
from grpo_frontier.worker.tasks.data.readers.record import shown

_WITH_MARK = ("utf-8-sig", "utf-16", "utf-32")  # chardet's answers for a byte-order mark
_ENCODINGS = (
    *("utf-8", "utf-16-le", "utf-16-be", *_WITH_MARK),
    *("cp874", "cp932", "gb18030", "cp949", "big5", *(f"cp{n}" for n in range(1250, 1259))),
)
# chardet mistakes a few Western signs for another code page, with a confidence below this.
_LEAST_CONFIDENCE = 0.08
_NEAR_ACCENTS = re.compile(rb"[\0-\x7f]{0,24}(?:[\x80-\xff]+[\0-\x7f]{0,24})+")
_BLOCK = 1 << 16


def open_bytes(path: Path) -> BinaryIO:
    with path.open("rb") as file:
        gzipped = file.read(2) == b"\x1f\x8b"
    return cast(BinaryIO, gzip.open(path)) if gzipped else path.open("rb")


@contextmanager
def open_text(path: Path, name: str, encoding: str | None, notices: list[str]) -> Iterator[TextIO]:
    """Every kind of line end reads as a newline."""
    import chardet

    sample = _sample(path)
    guess = chardet.detect(sample, include_encodings=_ENCODINGS)
    codec = (guess["encoding"] or "utf-8").lower()
    if encoding and codec not in _WITH_MARK:
        codec = encoding
    elif not codec.startswith("utf"):
        is_sure = codec == "windows-1252" or guess["confidence"] >= _LEAST_CONFIDENCE
        if not is_sure or _is_mostly_utf8(sample):
            raise _undecodable(path, name, "utf-8")
        reads = shown(sample.decode(codec, "replace"))
        notices.append(f"{name} was read as {codec} (task.encoding): {reads}.")
    try:
        with io.TextIOWrapper(open_bytes(path), codec) as text:
            yield text
    except UnicodeError:
        raise _undecodable(path, name, codec) from None


def _sample(path: Path) -> bytes:
    """The text around the first bytes beyond ASCII. With more English, chardet says Western."""
    with open_bytes(path) as file:
        start = file.read(64)
        if start.startswith((b"\xff\xfe", b"\xfe\xff")) or start.count(0) > 8:  # wide characters
            return start
        file.seek(0)
        sample = b""
        while len(sample) < _BLOCK and (block := file.read(_BLOCK) + file.readline(_BLOCK)):
            sample += b"" if block.isascii() else b"".join(_NEAR_ACCENTS.findall(block))
        return sample


def _is_mostly_utf8(sample: bytes) -> bool:
    """One stray byte makes chardet choose a code page, which would garble all the rest."""
    beyond_ascii = [c for c in sample.decode("utf-8", "replace") if not c.isascii()]
    return 2 * beyond_ascii.count("\ufffd") <= len(beyond_ascii)


def _undecodable(path: Path, name: str, codec: str) -> BadInput:
    # Even with "replace", the codec utf-16 raises for a file that has no byte-order mark.
    line = 1
    with io.TextIOWrapper(open_bytes(path), codec, "replace") as file, suppress(UnicodeError):
        line = next((number for number, text in enumerate(file, 1) if "\ufffd" in text), 1)
    return BadInput(
        f"{name}, line {line}: the text is not valid {codec}. "
        "Save the file as UTF-8, or name its encoding with task.encoding."
    )
