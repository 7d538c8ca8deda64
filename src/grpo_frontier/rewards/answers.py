"""Finding the answer's span in a completion or a reference solution, in linear time."""

import re
from dataclasses import dataclass

from grpo_frontier.rewards.statements import LINK

_TAGS = re.compile(r"<answer>((?:(?!</?answer>).)*)(</answer>)?", re.DOTALL)  # closed or not
_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s{0,3}\{|(?: |(?=\d))(?P<bare>[^\s$]{1,40}))")  # \boxed 9
_BRACE = re.compile(r"\\.|[{}]")  # an escaped one, as in \{, is passed over
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*(\S[^\n]*)(\n?)")  # "#### 72"
# Markdown's headings, such as "#### Step 2" and "#### 2. Add them up", mark no answer.
_NO_HEADING = re.compile(r"(?!\d{1,2}[.):]\s+\S)[-−–+*$€£¥₹\\ ]{0,8}(?:\.?\d|[dt]?frac)")
_STATED = re.compile(  # "Answer:", "the answer is", "the correct option is"
    r"(?:\b(?:answers?|(?:correct|best|right) (?:option|choice)s?)\b[*\"]{0,2}"
    r"(?: (?:is|are|(?:would|must) be)\b:?| ?(?P<colon>:))|答案[是为：:]{1,2})(?:\*\*)?\s*",
    re.IGNORECASE,
)

_Found = tuple[int, int, str, bool]  # a mark's start and end, what it holds, whether it is closed


@dataclass(frozen=True)
class Span:
    text: str
    mark: str | None = None  # "tags", "box", "####" or "stated"; None is all after the reasoning
    before: str = ""
    after: str = ""
    closed: bool = False  # by its tag, its brace or the end of its line


def find_answer(text: str) -> Span:
    """What follows the reasoning, narrowed to its answer tags, then its last box or `####` line."""
    text = text.rpartition("</think>")[2]
    if "<think>" in text:  # the thought never ended
        return Span("")
    span = Span(text)
    if tags := [(*tag.span(), tag[1], bool(tag[2])) for tag in _TAGS.finditer(text)]:
        span = _narrowed(span, "tags", tags)
    end, boxes = len(span.text.rstrip()), _boxes(span.text)
    lines = [
        (line.start(), line.end(1), line[1], bool(line[2]))
        for line in _HASHES.finditer(span.text)
        if line.end() >= end or _NO_HEADING.match(line[1])
    ]
    if boxes and (not lines or boxes[-1][0] > lines[-1][0]):
        return _narrowed(span, "box", boxes)
    return _narrowed(span, "####", lines) if lines else span


def stated_answer(span: Span) -> Span | None:
    """The rest of the line after the last "Answer:" or "the answer is"."""
    if not (found := list(_STATED.finditer(span.text))):
        return None
    start = found[-1].end()
    line, newline, rest = span.text[start:].partition("\n")
    before, after = span.before + span.text[:start], newline + rest + span.after
    if found[1:] and found[-2][0] == found[-1][0]:  # one straight after another is a list
        other = span.text[found[-2].end() : found[-1].start()].strip().rstrip(".")
        line = f"{other}, {line}" if len(other.split()) == 1 and other not in line else line
    return Span(line.strip(), "stated", before, after, bool(newline and found[-1]["colon"]))


def final_answer(text: str) -> str:
    return find_answer(text).text.strip()


def closed_part(text: str) -> str:
    """What counts of a completion that was cut off: nothing, unless it closed a marked answer."""
    span = find_answer(text)
    if span.mark or not (stated := stated_answer(span)):
        return text if span.closed else ""
    is_working = re.search(r"=.*=|\d.*=|[.!?] +\S.*\d", stated.text[:1000])
    return text.removesuffix(stated.after) if stated.closed and not is_working else ""


def _narrowed(outer: Span, mark: str, found: list[_Found]) -> Span:
    """Marks with no statement between them are one answer: the list of what they hold."""
    text, first = outer.text, len(found) - 1
    while first:
        gap = re.sub(r"\b[a-z] ?=\W{0,4}\Z", "", text[found[first - 1][1] : found[first][0]])
        if len(gap) > 40 or LINK.search(gap):
            break
        first -= 1
    listed = ", ".join(dict.fromkeys(inside.strip() for _, _, inside, _ in found[first:]))
    before, after = outer.before + text[: found[first][0]], text[found[-1][1] :] + outer.after
    return Span(listed, mark, before, after, outer.closed or found[-1][3])


def _boxes(text: str) -> list[_Found]:
    """The innermost ones. A box that was never closed holds nothing: `{9` may have meant 91."""
    found = list(_BOX.finditer(text))
    boxes: list[_Found] = []
    for box, limit in zip(found, [*(box.start() for box in found[1:]), len(text)], strict=False):
        if box["bare"]:
            inside = box["bare"].rstrip(".,;").removesuffix("\\)")
            boxes.append((box.start(), box.start("bare") + len(inside), inside, box.end() < limit))
        elif (end := _closing_brace(text, box.end(), limit)) is not None:
            boxes.append((box.start(), end + 1, text[box.end() : end], True))
        elif limit == len(text):
            boxes.append((box.start(), limit, "", False))
    return boxes


def _closing_brace(text: str, start: int, limit: int) -> int | None:
    depth = 1
    for brace in _BRACE.finditer(text, start, limit):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return brace.start()
    return None
