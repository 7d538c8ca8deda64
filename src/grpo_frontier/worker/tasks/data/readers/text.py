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
_UNICODE = ("utf-8", "utf-16-le", "utf-16-be", *_WITH_MARK)
_WINDOWS = ("cp874", "cp932", "gb18030", "cp949", "big5", *(f"cp{n}" for n in range(1250, 1259)))
# chardet mistakes a few Western signs for another code page, with a confidence below this.
_LEAST_CONFIDENCE = 0.08
# In Windows-1252, a letter beyond ASCII, or a sign that stands inside a word as a letter would.
_LETTER = re.compile(rb"[\x8a\x8c\x8e\x9a\x9c\x9e\x9f\xc0-\xd6\xd8-\xf6\xf8-\xff]|[\xa1-\xbf][a-z]")
_NEAR_ACCENTS = re.compile(rb"[\0-\x7f]{0,24}(?:[\x80-\xff]+[\0-\x7f]{0,24})+")
_BLOCK = 1 << 16
_FIX = "Save the file as UTF-8, or name its encoding with task.encoding."


def open_bytes(path: Path) -> BinaryIO:
    with path.open("rb") as file:
        gzipped = file.read(2) == b"\x1f\x8b"
    return cast(BinaryIO, gzip.open(path)) if gzipped else path.open("rb")


@contextmanager
def open_text(path: Path, name: str, encoding: str | None, notices: list[str]) -> Iterator[TextIO]:
    """Every kind of line end reads as a newline."""
    import chardet

    sample = _sample(path)
    guesses = chardet.detect_all(sample, True, include_encodings=_UNICODE + _WINDOWS)
    codec = guesses[0]["encoding"] or "utf-8"
    if encoding and codec.lower() not in _WITH_MARK:
        codec = encoding
    elif codec.lower() not in _UNICODE and _is_mostly_utf8(sample):
        codec = "utf-8"
    elif codec.lower() not in _UNICODE:
        scores = {g["encoding"]: g["confidence"] for g in guesses if g["encoding"]}
        if not (sure := _code_page(sample, scores)):
            raise BadInput(
                f"{name}, line {_undecodable_line(path, 'utf-8')}: the text is not valid utf-8, "
                f"and its encoding is in doubt. As {codec} it would read "
                f"{shown(sample.decode(codec, 'replace'))}. {_FIX}"
            )
        codec, reads = sure, sample.decode(sure, "replace")
        notices.append(f"{name} was read as {codec} (task.encoding): {shown(reads)}.")
    try:
        with io.TextIOWrapper(open_bytes(path), codec) as text:
            yield text
    except UnicodeError:
        line = _undecodable_line(path, codec)
        raise BadInput(
            f"{name}, line {line}: the text is not valid {codec.lower()}. {_FIX}"
        ) from None


def _code_page(sample: bytes, scores: dict[str, float]) -> str | None:
    """chardet's best guess, or None where a Western reading and another are too close to call."""
    western = sample.decode("cp1252", "replace")
    others = {c: s for c, s in scores.items() if sample.decode(c, "replace") != western}
    own = max((score for codec, score in scores.items() if codec not in others), default=0)
    other = max(others.values(), default=0)
    if other < 0.1 and not _LETTER.search(sample):  # English with signs: £5 is no Polish Ł5
        return "cp1252"
    if other >= max(2 * own, _LEAST_CONFIDENCE):
        return max(others, key=others.__getitem__)
    # Western text has too few accents to score well, so it needs only a small lead.
    return "cp1252" if other <= (own if own < _LEAST_CONFIDENCE else 0.9 * own) else None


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
    """Its stray bytes are to be refused, since a code page would garble all the rest."""
    beyond_ascii = [c for c in sample.decode("utf-8", "replace") if not c.isascii()]
    return 2 * beyond_ascii.count("\ufffd") <= len(beyond_ascii)


def _undecodable_line(path: Path, codec: str) -> int:
    # Even with "replace", the codec utf-16 raises for a file that has no byte-order mark.
    with io.TextIOWrapper(open_bytes(path), codec, "replace") as file, suppress(UnicodeError):
        return next((number for number, line in enumerate(file, 1) if "\ufffd" in line), 1)
    return 1
