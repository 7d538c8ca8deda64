"""Mathematical equivalence. Importing this loads SymPy.

Two numbers are compared exactly, and two words as text. math-verify compares all else, and is
given only a whole span: left to itself, it would pick out any part that it can parse.
"""

import contextlib
import functools
import itertools
import logging
import re
from dataclasses import replace
from fractions import Fraction
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

from grpo_frontier.rewards.answers import Span, find_answer, stated_answer
from grpo_frontier.rewards.magnitudes import exactly, is_huge, real_value, rounds_to
from grpo_frontier.rewards.numerals import in_ascii, outline, plain, same_value, without_fonts
from grpo_frontier.rewards.reading import read_value, reference_number, stands_alone
from grpo_frontier.rewards.statements import LINK, is_operand
from grpo_frontier.rewards.time_limit import within
from grpo_frontier.rewards.units import Value, same_unit, unit_of

_SECONDS = 5
_LONGEST = 1000  # characters of an expression
_DEEPEST = 10  # the parser's time grows exponentially with nested brackets
# By default the parser drops whatever looks like a unit, such as the t of 2t.
_LATEX = LatexExtractionConfig()
_LATEX = replace(_LATEX, normalization_config=replace(_LATEX.normalization_config, units=False))
_DELIMITER = re.compile(r"(?<!\\)(?:\$|\\[][()])|\*\*(?![\d(])|(?<![\w)])\*\*")
_DISPLAY = re.compile(r"\$\$[^$]*\$\$|\\\[[^$]{0,1000}?\\\]|\\begin[^$]{0,1000}\\end")
_PROSE_LINK = re.compile(rf"(?i)(?<!\\)(?=[a-z]|(?<=\w\w):)(?:{LINK.pattern})[ ,:]*(?=\W*\w)")
_LABEL = re.compile(  # the end of "2\pi \text{ cm}^2" or "2\pi inches"
    r"(?<=[\w})\]])(?:[ ~]|\\[,;! ])*(?:\\(?:text|mbox|mathrm)\{ ?(?![ei]\}|and|or\b)[^{}\d]*\}"
    r"(?:\^\{?\d\}?)?|(?<= )(?!sin|cos|tan|log|exp|sqrt|and)(?:[a-z]{3,}|[cmk]m|kg|(?i:[ap]\.?m))\b"
    r"[^\\]*)\Z"
)
_EQUATION = re.compile(r"[A-Za-z] ?=")  # x = 3
_ALGEBRA = re.compile(r"-?\d+[a-z]\Z|(?=[^=]*[a-z])(?![^=]*[a-z]{2})[^=]*[-+^][^=]*=")  # 2k, x+y=3
_APPROXIMATELY = re.compile(r"\\approx|≈")  # in \frac13 \approx 0.333, the exact value comes first
_WORDS = re.compile(r"[^\W\d_]{2,}(?:[ '’-][^\W\d_]{2,})*")  # "no solution"
_VARIABLES = re.compile(r"a?b?c?d?|a?[b-df-hj-np-tv-z]|[b-df-hj-np-tv-z]{1,4}|pi|oo|inf|infinity")
# 2.5e3 is 2500, but 2e-1 may also be meant with Euler's number.
_SCIENTIFIC = re.compile(r"(?<![\d.])(?![2-9]e[-+]\d(?!\d))(\d+(?:\.\d+)?)[eE]([-+]?\d+)")
# The parser reads 52_8 as 52, and the time 4:30 as a ratio.
_AS_WRITTEN = re.compile(r"(?<=\d)_\{?(\d+)|\A(\d\d?:\d\d)\Z")
# The parser itself works these out.
_HUGE_ARGUMENT = re.compile(r"\\(?:[dt]?binom|gcd|lcm).{0,20}?(?:\d{5}|\d\^\{?\d+\^|\d\^\{\d{2})")
_ENDLESS = re.compile(r"(.{1,8}?)\1{24}", re.DOTALL)

# It warns that its own time limit is off. That one would cancel the caller's alarm.
logging.getLogger("math_verify").setLevel(logging.ERROR)


def equivalent(text: str, answer: str) -> bool | None:
    """Whether `text` states `answer`'s value. None if the answer cannot be parsed."""
    span, reference = find_answer(text), find_answer(answer)
    wanted, given = _expression(reference), _expression(span)
    are_equations = all(_EQUATION.match(one.text) for one in (wanted, given))
    number = None if are_equations or _ALGEBRA.match(wanted.text) else reference_number(answer)
    if number and (found := read_value(span)):
        exact = read_value(replace(span, text=_APPROXIMATELY.split(span.text)[0]))
        return any(_same_number(one, number) for one in (found, exact) if one)
    names = _names(wanted.text if reference.text.rstrip().endswith(".") else reference.text)
    if not number and all(map(_is_name, names)):
        return any(_names(one.text) == names and stands_alone(one) for one in (span, given))
    wanted, given = wanted if number else _without_label(wanted), _without_label(given)
    parsed = within(_SECONDS, lambda: _parse(wanted.text)) or []
    if not parsed and not number:
        return None
    ours, theirs = (set(_AS_WRITTEN.findall(one.text)) for one in (wanted, given))
    unit = number.unit if number else unit_of(plain(wanted.after))
    left, equals, right = outline(given.text)[0].rpartition("=")
    if (
        (ours and theirs and ours != theirs)
        or not (same_unit(unit, unit_of(plain(given.after))) and stands_alone(given))
        or (equals and is_operand(left + equals))
        or (number and not re.search(r"[\\^!√|]|[a-z]\(|#e", right))  # 3^2 is a value, 4+5 not
    ):
        return False
    values = [*parsed, *([sympy.Rational(number.value)] if number else [])]
    return bool(within(_SECONDS, lambda: _verify(values, _parse(given.text))))


def _expression(span: Span) -> Span:
    """All of a box. Of prose, what follows the last link in its last sentence with mathematics."""
    if span.mark == "box":
        return replace(span, text=_undelimited(span.text))
    span = replace(span, text=_DISPLAY.sub(lambda one: one[0].replace("\n", " "), span.text))
    stated = stated_answer(span)
    span = stated or span
    parts = re.split(r"((?<![ap]\.m)[.!]\s+(?![a-z])|\n)", span.text.strip())
    with_mathematics = [i for i in range(0, len(parts), 2) if re.search(r"[\d$\\]", parts[i])]
    at = 0 if stated else (with_mathematics or [len(parts) - 1])[-1]
    ends = [link.end() for link in _PROSE_LINK.finditer(parts[at][:_LONGEST])] or [0]
    before, after = "".join([*parts[:at], parts[at][: ends[-1]]]), "".join(parts[at + 1 :])
    return Span(_undelimited(parts[at][ends[-1] :]), None, span.before + before, after + span.after)


def _undelimited(text: str) -> str:
    text = _DELIMITER.sub("", text).strip().removesuffix(".").strip()
    return without_fonts(text) if re.fullmatch(r"\\text\{[^{}]*\}", text) else text


def _without_label(span: Span) -> Span:
    r"""With the `\text{ cm}` of `2\pi \text{ cm}` moved to what follows it."""
    cut = label.start() if (label := _LABEL.search(span.text[:_LONGEST])) else len(span.text)
    return replace(span, text=span.text[:cut], after=f" {span.text[cut:]} {span.after}")


def _names(text: str) -> set[str]:
    text = " ".join(without_fonts(text).replace("\\ ", " ").split()).strip('$"*. ')
    return set(re.split(r",? and |, ?", text.casefold()))


def _is_name(text: str) -> bool:
    """`east` is a word, where `xy` is a product, whose letters may come in any order."""
    is_difference = "-" in text and any(map(_VARIABLES.fullmatch, text.split("-")))
    return bool(_WORDS.fullmatch(text)) and not _VARIABLES.fullmatch(text) and not is_difference


def _same_number(given: Value, wanted: Value) -> bool:
    """40% is 40, and 0.4 too."""
    scale = Fraction(100) ** (("%" in wanted.unit) - ("%" in given.unit))
    value = wanted.value
    return same_unit(given.unit, wanted.unit) and any(
        same_value(one, value) or rounds_to(one, value) or rounds_to(value, one)
        for one in {given.value, given.value * scale}
    )


def _verify(wanted: list[Any], given: list[Any]) -> bool:
    for ours, theirs in itertools.product(wanted, given):
        with contextlib.suppress(Exception):  # SymPy raises anything on what a model writes
            if is_huge(ours) or is_huge(theirs):
                return bool(ours == theirs)
            if _are_equal(ours, theirs):
                return True
    return False


def _are_equal(wanted: Any, given: Any) -> bool:
    if not all(_are_equal(*one.args) for one in given.atoms(sympy.Eq) if not one.free_symbols):
        return False  # as 10 = 3^2
    ours, theirs = real_value(wanted), real_value(given)
    if ours and theirs and abs(ours / theirs - 1) > 1e-25:
        return rounds_to(ours, theirs) or rounds_to(theirs, ours)
    return bool(
        verify(exactly(wanted), exactly(given), numeric_precision=999, timeout_seconds=None)
    )


@functools.lru_cache(maxsize=64)  # a group shares its answer
def _parse(text: str) -> list[Any]:
    if not text or len(text) > _LONGEST or _is_degenerate(text):
        return []
    exact = _SCIENTIFIC.sub(r"(\1 \\times 10^{\2})", in_ascii(_APPROXIMATELY.split(text)[0]))
    return list(
        parse(f"\\boxed{{{exact}}}", [_LATEX], "no_fallback", "first_match", parsing_timeout=None)
    )


def _is_degenerate(text: str) -> bool:
    steps = ({"(": 1, "[": 1, "{": 1}.get(sign, -1) for sign in re.findall(r"[][(){}]", text))
    repeats = any(re.search(r"[^\d\s=*_#-]", run[1]) for run in _ENDLESS.finditer(text))
    too_deep = max(itertools.accumulate(steps), default=0) > _DEEPEST
    return repeats or too_deep or bool(_HUGE_ARGUMENT.search(text))
