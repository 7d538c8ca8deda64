"""Mathematical equivalence. Importing this loads SymPy.

Two numbers are compared exactly, and two words as text. math-verify compares all else.
"""

import contextlib
import functools
import itertools
import logging
import re
from decimal import Context
from fractions import Fraction
from typing import Any

import sympy
from math_verify import parse, verify

from grpo_frontier.rewards.answers import Answer, find_answer, without_fonts
from grpo_frontier.rewards.magnitudes import is_huge, rounds_to, surely_differ
from grpo_frontier.rewards.numerals import Numeral, in_ascii, numerals, same_value
from grpo_frontier.rewards.one_number import hedges, is_arithmetic, sole_number
from grpo_frontier.rewards.time_limit import within

_SECONDS = 5
_LONGEST = 1000  # characters of an expression, or of the end of a text, that are parsed
_DEEPEST = 10  # the parser's time grows exponentially with nested brackets
_LONGEST_NAME = 40  # words with no mathematics in them may still be an answer, as "New York" is
_LATEX_TEXT = re.compile(r"\\(?:text|mbox|math)[a-z]*\{[^{}]*\}|\\[A-Za-z]+")
_PROSE = re.compile(
    r"\b(?:[A-Z][a-z]{1,30}[ ,:]|[a-z]{2,30} [a-z]{2})|\d [a-z]{4}|[^\W\d_a-zA-Z]{2}"
)
_UNIT = re.compile(
    r"(?:[ ~$.%°]|\\[,;! %)]|\^\{?\\circ\}?|\\(?:text|mathrm|mbox)\{[^{}\d]*\}(?:\^\{?-?\d\}?)?"
    r"|(?<= )(?!sin|cos|tan|log|exp|sqrt)[a-z]{3,}\b"
    r"|(?<= )(?:[cmk]?m|[mk]?g|m?[sL]|k?[JNWV]|Hz|Pa)(?:/[sh])?(?:\^\{?\d\}?)?){0,12}"
)
_WORD = re.compile(r"(?<![\\\w])[^\W\d_]{2,}")
_WORDS = re.compile(r"[^\W\d_]{2,}(?:[ '’][^\W\d_]+)*")
_VARIABLES = re.compile(r"a?b?c?d?|a?[b-df-hj-np-tv-z]|[b-df-hj-np-tv-z]{1,4}|pi|oo|inf|infinity")
_EULER = re.compile(r"(?<![\d.])\d+e[-+][1-9](?!\d)")  # 2e-1 is 0.2, and also 2e − 1
_BASE = re.compile(r"\d_\{?(\d+)")  # as in 52_8, which math-verify reads as 52
_APPROXIMATELY = re.compile(r"\\approx|≈")
_VARIABLE_FACTOR = re.compile(
    r"\d[A-Za-z](?![A-Za-z\d+-]| ?10)|\d (?![ms])[A-Za-z]\^"
)  # 2R, and 3 R^2
# The parser itself works these out.
_HUGE_ARGUMENT = re.compile(r"\\(?:[dt]?binom|gcd|lcm).{0,20}?(?:\d{5}|\d\^\{?\d+\^|\d\^\{\d{2})")
_ENDLESS = re.compile(r"(.{1,8}?)\1{24}", re.DOTALL)

# It warns that its own time limit is off. That one would cancel the caller's alarm.
logging.getLogger("math_verify").setLevel(logging.ERROR)


def equivalent(text: str, answer: str) -> bool | None:
    """Whether `text` ends in `answer`'s value. None if the answer cannot be parsed."""
    wanted, given = find_answer(answer).text, find_answer(text)
    if not wanted:
        return None
    if all(map(_is_name, names := _names(wanted))):
        last = re.findall(r"\$([^$]+)\$", given.text)[-1:]
        return any(_names(one) == names for one in (given.text, *last))
    number = _as_number(wanted)
    if number and (verdict := _gives_number(given, wanted, number)) is not None:
        return verdict
    if not (parsed := within(_SECONDS, lambda: _parse(wanted))):
        return given.text == wanted or None
    ours, theirs = (set(_BASE.findall(one)) for one in (wanted, given.text))
    if _has_anagram(wanted, given.text) or (ours and theirs and ours.isdisjoint(theirs)):
        return False
    return bool(within(_SECONDS, lambda: _verify(parsed, _parse(given.text), number)))


def _names(text: str) -> set[str]:
    text = " ".join(without_fonts(text).replace("\\ ", " ").split()).strip("$*. ")
    return set(re.split(r",? and |, ?", text.casefold()))


def _is_name(text: str) -> bool:
    """`east` is a word, where `xy` is a product, whose letters may come in any order."""
    return bool(_WORDS.fullmatch(text)) and not _VARIABLES.fullmatch(text)


def _has_anagram(wanted: str, given: str) -> bool:
    ours, theirs = (set(_WORD.findall(text.casefold())) for text in (wanted, given))
    missing = [sorted(word) for word in ours - theirs if len(word) > 3 and _is_name(word)]
    return any(sorted(word) in missing for word in theirs - ours)


def _as_number(text: str) -> Numeral | None:
    """A reference that is one number, with at most a name and a unit, as `v = 3 knots` is."""
    text = re.sub(r"\A(?:\\\(|[$ ])*(?:[A-Za-z] ?= ?)?", "", in_ascii(text))
    found = numerals(text, last=2)
    if len(found) != 1 or found[0].start or not _UNIT.fullmatch(text, found[0].end):
        return None
    return found[0] if found[0].value is not None else None


def _gives_number(given: Answer, wanted: str, number: Numeral) -> bool | None:
    """None where it takes math-verify to tell."""
    text, is_prose = given.text, _is_prose(given.text)
    if (not given.mark and (is_prose or _is_delimited(text))) or ("=" in wanted and "=" in text):
        return None
    is_product = not is_prose and _VARIABLE_FACTOR.search(text.rpartition("=")[2])
    if not is_product and (found := sole_number(given)) and found.value is not None:
        same = _same_number(found.value, found.percent, number)
        # In `\frac13 \approx 0.333`, the exact value comes first.
        is_rounded = (
            _APPROXIMATELY.search(text) and round(found.value - (number.value or 0), 1) == 0
        )
        return None if not same and (is_rounded or _EULER.search(f"{text} {wanted}")) else same
    if hedges(text) or is_arithmetic(text) or (is_prose and not _is_delimited(text)):
        return False
    return None


def _same_number(value: Fraction, percent: bool, wanted: Numeral) -> bool:
    """40% is 40, and 0.4 too."""
    assert wanted.value is not None
    scale = Fraction(100) ** (wanted.percent - percent)
    return any(
        same_value(one, wanted.value)
        or rounds_to(one, wanted.value)
        or rounds_to(wanted.value, one)
        for one in {value, value * scale}
    )


def _verify(wanted: list[Any], given: list[Any], number: Numeral | None) -> bool:
    for ours, theirs in itertools.product(wanted, given):
        with contextlib.suppress(Exception):  # SymPy raises anything on what a model writes
            if number and (found := _parsed_number(theirs)):
                same = _same_number(*found, number)
            elif is_huge(ours) or is_huge(theirs):
                same = ours == theirs
            else:
                same = not surely_differ(ours, theirs) and verify(
                    ours, theirs, timeout_seconds=None
                )
            if same:
                return True
    return False


def _parsed_number(expression: Any) -> tuple[Fraction, bool] | None:
    """Its value, and whether it is a percentage."""
    percent = isinstance(expression, sympy.Mul) and expression.args[1:] == (
        sympy.UnevaluatedExpr(sympy.Rational(1, 100)),
    )
    value = expression.args[0] if percent else expression
    is_number = isinstance(value, sympy.Rational | sympy.Float)
    return (Fraction(str(value)), percent) if is_number else None


def _is_prose(text: str) -> bool:
    return bool(_PROSE.search(_LATEX_TEXT.sub("", text)))


def _is_delimited(text: str) -> bool:
    return text.count("$") - text.count("\\$") > 1 or "\\(" in text or "\\[" in text


@functools.lru_cache(maxsize=64)  # a group shares its answer
def _parse(text: str) -> list[Any]:
    # math-verify reads LaTeX whole only inside delimiters: bare, 2\sqrt{3} would be one number.
    is_text = _is_delimited(text) or _is_prose(text)
    if is_text and len(text) > _LONGEST:
        text = re.split(r"\n\n|\. ", text[-_LONGEST:], maxsplit=1)[-1]
    if not text or len(text) > _LONGEST or _is_degenerate(text):
        return []
    found: list[Any] = []
    for reading in dict.fromkeys([_in_decimals(text), *([text] if _EULER.search(text) else [])]):
        parsed = parse(reading, parsing_timeout=None) if is_text else []
        if not parsed and (not is_text or len(text) <= _LONGEST_NAME):
            parsed = parse(f"\\boxed{{{reading.removesuffix('.')}}}", parsing_timeout=None)
        found += parsed
    return found


def _is_degenerate(text: str) -> bool:
    steps = ({"(": 1, "[": 1, "{": 1}.get(sign, -1) for sign in re.findall(r"[][(){}]", text))
    repeats = any(re.search(r"[^\d\s=*_#-]", run[1]) for run in _ENDLESS.finditer(text))
    too_deep = max(itertools.accumulate(steps), default=0) > _DEEPEST
    return repeats or too_deep or bool(_HUGE_ARGUMENT.search(text))


def _in_decimals(text: str) -> str:
    """`2.5e3` as `2500`. math-verify takes that `e` for Euler's number."""
    text = in_ascii(text)
    for number in reversed(numerals(text, last=_LONGEST)):
        written, before = text[number.start : number.end], text[: number.start].rstrip(" {")
        is_scientific = re.fullmatch(r"\$?-?[\d.]+(?:[eE]|[^/]+10 ?[\^*])[^/]+", written)
        if is_scientific and number.value and not re.search(r"[\^_/]\Z|\\div\Z|\\frac\Z", before):
            exact = Context(prec=_LONGEST).divide(*number.value.as_integer_ratio())
            if abs(exact.adjusted()) < 400:
                start = number.start + written.startswith("$")
                text = f"{text[:start]}{exact:f}{text[number.end :]}"
    return text
