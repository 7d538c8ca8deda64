"""Finding the answer in a completion or a reference solution. Every search takes linear time."""

import re
from dataclasses import dataclass
from typing import Literal

_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s{0,3}\{|(?: |(?=\d))(?P<bare>[^\s$]{1,40}))")
_TAGS = re.compile(r"<answer>((?:(?!</?answer>).)*)(?:</answer>)?", re.DOTALL)
_BRACE = re.compile(r"\\.|[{}]")
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*([^\n]*)")
_HEADING = re.compile(r"\d{1,2}[.):]\s+\S")  # Markdown's "#### 2. Add them up"
_STARTS_WITH_NUMBER = re.compile(r"[-−–+*$€£¥₹\\ ]{0,8}(?:\.?\d|[dt]?frac)")
_FONT = re.compile(r"\\(?:text(?:bf|it|rm|tt|normal)?|math(?:rm|bf|it|sf)|mbox)\s?\{([^{}]*)\}")
# What stands between the items of a list, as in "\boxed{7}, or maybe \boxed{8}".
_JOINER = re.compile(
    r"(?:[\s,;/$*{}()或]|\\[][(), ]|\\(?:text|q?quad)|\b[a-z]\s?=(?=\s?\Z)"
    r"|\b(?:or|and|maybe|perhaps|possibly|else)\b){0,40}",
    re.IGNORECASE,
)

_Mark = Literal["tags", "box", "####"]
_Span = tuple[int, int, str]  # a mark's start and end, and the answer in it


@dataclass(frozen=True)
class Answer:
    text: str
    mark: _Mark | None  # None: all that follows the reasoning
    before: str = ""  # the text outside the marks
    after: str = ""


def find_answer(text: str, numeric: bool = False) -> Answer:
    """What follows the reasoning, narrowed to its answer tags, then its last box or `####` line.

    Marks that stand side by side are one answer: the list of what they hold.
    """
    text = text.rpartition("</think>")[2]
    if "<think>" in text:  # the thought never ended
        return Answer("", None)
    answer = Answer(text.strip(), None)
    if tags := [(tag.start(), tag.end(), tag[1]) for tag in _TAGS.finditer(text)]:
        answer = _last_run(tags, text, "tags", answer)
        text = answer.text
    lines, boxes = _hash_lines(text, numeric), _boxes(text)
    if boxes and (not lines or boxes[-1][0] > lines[-1][0]):
        return _last_run(boxes, text, "box", answer)
    return _last_run(lines, text, "####", answer) if lines else answer


def final_answer(text: str) -> str:
    return find_answer(text).text


def without_fonts(text: str) -> str:
    r"""`\text{Lyon}` as `Lyon`."""
    return _FONT.sub(r"\1", _FONT.sub(r"\1", text))


def joins_a_list(between: str) -> bool:
    return bool(_JOINER.fullmatch(between))


def _last_run(spans: list[_Span], text: str, mark: _Mark, outer: Answer) -> Answer:
    first = len(spans) - 1
    while first and joins_a_list(text[spans[first - 1][1] : spans[first][0]]):
        first -= 1
    listed = ", ".join(dict.fromkeys(inside.strip() for _, _, inside in spans[first:]))
    before, after = text[: spans[first][0]], text[spans[-1][1] :]
    return Answer(listed, mark, outer.before + before, after + outer.after)


def _hash_lines(text: str, numeric: bool) -> list[_Span]:
    lines, end = [], len(text.rstrip())
    for line in _HASHES.finditer(text):
        rest = line[1].strip()
        is_number = _STARTS_WITH_NUMBER.match(rest) and not _HEADING.match(rest)
        if is_number or (rest and line.end() >= end and not numeric):
            lines.append((line.start(), line.end(), rest))
    return lines


def _boxes(text: str) -> list[_Span]:
    """The innermost ones. A box that was never closed holds nothing: `{9` may have meant 91."""
    found = list(_BOX.finditer(text))
    boxes: list[_Span] = []
    for box, limit in zip(found, [*(box.start() for box in found[1:]), len(text)], strict=False):
        if box["bare"]:
            boxes.append((box.start(), box.end(), box["bare"].removesuffix("\\)").rstrip(".,;")))
        elif (end := _closing_brace(text, box.end(), limit)) is not None:
            boxes.append((box.start(), end + 1, text[box.end() : end]))
        elif limit == len(text):
            boxes.append((box.start(), limit, ""))
    return boxes


def _closing_brace(text: str, start: int, limit: int) -> int | None:
    depth = 1
    for brace in _BRACE.finditer(text, start, limit):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return brace.start()
    return None
