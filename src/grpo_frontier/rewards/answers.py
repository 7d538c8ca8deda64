"""Finding the answer in a completion or a reference solution. Every search takes linear time."""

import re
from decimal import Decimal
from fractions import Fraction

_BOX = re.compile(r"\\(?:boxed|fbox)\s{0,3}\{")
_BRACE = re.compile(r"\\.|[{}]")
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*([^\n]*)")
_HEADING = re.compile(r"\d{1,2}[.):]\s+\S")  # Markdown's "#### 2. Add them up"

# Between groups of three digits: a comma, its LaTeX spellings, an apostrophe or a narrow space.
_GROUP = r"(?:,\\!|\{,\}|\\,|[,'’\u00a0\u2009\u202f])"
_CURRENCY = r"(?:\\?[$€£¥₹][ ]?)?"
_DIGITS = (
    rf"(?:(?:\d{{1,3}}(?:{_GROUP}\d{{3}})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.)])\.\d+)"
    r"(?:[eE][-+]?\d{1,3}(?!\d))?"
)
_NUMBER = re.compile(
    rf"""
    (?P<unit_power>\^\{{?-?\d+)  # as in m^2: matched to be passed over
    | (?P<minus>(?<![A-Za-z0-9)\]}}%-])[-−–])? {_CURRENCY}
      (?P<root>(?:\\sqrt|√)[{{(]?)?
      (?: (?P<whole>\d{{1,9}}[ ]?)?
          \\[dt]?frac(?:\{{(?P<top>-?{_DIGITS})\}}\{{(?P<bottom>{_DIGITS})\}} | (?P<short>\d\d))
        | (?:(?P<mixed>\d{{1,9}})[ ](?=\d{{1,2}}/\d))?
          (?P<plain>{_DIGITS}) (?:/(?P<over>{_DIGITS}))? )
      (?P<factor>\^\{{?-?\d+ | [ ]?(?:\\pi(?![a-z])|π) | [²³])?
    """,
    re.VERBOSE,
)
_STARTS_WITH_NUMBER = re.compile(r"[-−–+*$€£¥₹\\ ]{0,8}(?:\.?\d|[dt]?frac)")
_WORD = re.compile(r"(?<![\\\w])[^\W\d_]{3}")
_EQUALS = re.compile(r"\A.*=", re.DOTALL)
_MATHEMATICS = re.compile(r"(?<![\^{])\d|[-−()\[\]<>/]|\w ?\+|\+ ?\w|\\(?:[dt]?frac|sqrt|pi|infty)")
_MOST_DIGITS = 1000  # converting digits takes quadratic time


def final_answer(text: str) -> str:
    """What follows the reasoning, narrowed to its answer tags, then its last box or `####` line."""
    return _narrow(text)[0]


def final_number(text: str) -> Fraction | None:
    """The number that a text gives as its answer: the marked one, or else the last."""
    answer, leads = _narrow(text, numeric=True)
    found = _numbers(answer)
    return _value(found[0 if leads else -1]) if found else None


def gives_one_number(text: str) -> bool:
    """False for what `final_number` would only read a part of: `(1, 2)`, `3:4`, `x + 1`."""
    answer, leads = _narrow(text, numeric=True)
    found = _numbers(answer)
    if not found or _value(found[0 if leads else -1]) is None:
        return False
    if _WORD.search(answer):  # a sentence ends in its answer
        return True
    around = _EQUALS.sub("", answer[: found[-1].start()]), answer[found[-1].end() :]
    return not any(_MATHEMATICS.search(side) for side in around)


def _after_reasoning(text: str) -> str:
    """The text after `</think>`, and inside its last answer tags if it has any."""
    text = text.rpartition("</think>")[2]
    _, opened, inside = text.rpartition("<answer>")
    return inside.partition("</answer>")[0] if opened else text


def _narrow(text: str, numeric: bool = False) -> tuple[str, bool]:
    """The answer's text, and whether the answer leads it, as in `#### 72 (48 + 24)`."""
    text = _after_reasoning(text)
    start, answer, leads = -1, text, False
    for line in _HASHES.finditer(text):
        rest = line[1].strip()
        ends_text = len(text) - line.end() < 80 and not text[line.end() :].strip()
        is_number = _STARTS_WITH_NUMBER.match(rest) and not _HEADING.match(rest)
        if is_number or (rest and ends_text and not numeric):
            start, answer, leads = line.start(), rest, True
    boxes = [box.end() for box in _BOX.finditer(text)]
    if boxes and boxes[-1] > start:
        answer, leads = _until_closing_brace(text[boxes[-1] :]), False
    return answer.strip(), leads


def _numbers(text: str) -> list[re.Match[str]]:
    return [match for match in _NUMBER.finditer(text) if not match["unit_power"]]


def _until_closing_brace(text: str) -> str:
    depth = 1
    for brace in _BRACE.finditer(text):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[: brace.start()]
    return text


def _value(match: re.Match[str]) -> Fraction | None:
    if len(match[0]) > _MOST_DIGITS or match["root"] or match["factor"]:
        return None
    short = match["short"] or ""
    top = short[:1] or match["top"] or match["plain"]
    bottom = short[1:] or match["bottom"] or match["over"] or "1"
    if not (divisor := _exact(bottom)):
        return None
    value = _exact(top) / divisor + _exact(match["whole"] or match["mixed"] or "0")
    return -value if match["minus"] else value


def _exact(digits: str) -> Fraction:
    return Fraction(Decimal(re.sub(_GROUP, "", digits)))
