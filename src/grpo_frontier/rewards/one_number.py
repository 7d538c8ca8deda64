"""Which number a text gives as its answer, if it gives just one.

A marked answer is judged by its outline: its text with each number as `#`, and without what only
dresses it. `\\$9 \\text{ or } \\$10` has the outline `# or #`.
"""

import re
from dataclasses import replace
from fractions import Fraction

from grpo_frontier.rewards.answers import Answer, find_answer, without_fonts
from grpo_frontier.rewards.numerals import Numeral, in_ascii, numerals

_MOST_NUMBERS = 200  # in a marked answer, with its working
_CONTEXT = 60  # characters of the outline that are read on each side of the number

# Spellings that are safe only inside a mark. In running text, "100 200" is two numbers.
_SPACED_THOUSANDS = re.compile(r"(?<![\d.,])\d{1,3}(?:(?:[ ~]|\\[ ;])\d{3})+(?!\d)")
_LAKHS = re.compile(r"(?<![\d.,])\d{1,2}(?:,\d\d){1,3},\d{3}(?![\d,])")
_RESPELT = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?<=\d)\{,\}(?!\d{3}(?!\d))", "."),
        (r"(?<=\d) / (?=\d)", "/"),
        (r"(\A|[=$] ?)[-−] (?=[\d\\$.])", r"\1-"),
        (r"(?<=[A-Za-z}])_\{?\d{1,3}\}?|(?<=[A-Z])(?<!\d[E])(?<![A-Z]{3})\d(?!\d)", ""),  # x_1, CO2
    )
]
_UNIT_LIKE_A_FACTOR = re.compile(
    r"(?:\^\{?|\\frac\{)\\(?:text|mathrm)\{|\\(?:text|mathrm)\{ ?[dkt](?![a-z])"
)
_DRESSING = re.compile(
    r"\^\{?\\circ\}?|\\(?:left|right|displaystyle|q?quad|circ|degree|Omega|mu|euro|pounds)\b"
    r"|\\(?:[lc]?dots|boldsymbol|bf|rm|underline|text[a-z]*|math[a-z]*|[lL]arge|[hH]uge)\b"
    r"|\\color\{\w+\}|(?<!\S)_+(?=#)|(?<=#)_+(?![\w{#])|(?<=[A-Za-z]{5}) [-–] "
    r"|\\[][(),;:!$% \\]|\*\*(?!#)|(?<!#)\*\*|\A\*|\*\Z|[$%~&`{}°]"
)
_EQUALS = re.compile(r"\\(?:approx|Rightarrow|implies|therefore|to)\b|[≈→]|[-=]>")
_REMARK = re.compile(r" \([^()]*\)[ .]*\Z")

_SIGN = r"[-−–+*/×÷·⋅^_±∓<>≤≥≠⩽⩾√|]"
_OPERAND_BEFORE = re.compile(
    rf"(?:{_SIGN}|[<>!/]=|\b(?:sqrt|sin|cos|tan|log|ln|exp|abs|plus|minus|times|divided by|mod"
    rf"|root of|negative)|[\w)]\(|# ?x|#:)[ (\[]*\Z|\\[A-Za-z]+[^=]*\Z"
)
_OPERAND_AFTER = re.compile(
    rf"[ )\]]*(?:(?![-–/]\s?[^\W\d_]{{2}}|/ ?[ghlLms]\b){_SIGN}|\\[A-Za-z]|!=|:#"
    r"|(?:[abcdeijknpqrtuvwxyzπθ]|[xy][yz]|ab|sqrt|sin|cos|tan|log|ln|pi|plus|minus|times ?#"
    r"|squared|cubed)(?![^\W\d_]| [^\W\d_]{2}|-[^\W\d_]{4}|\.\w)|[a-z]\()|\("
)
_BOUND = re.compile(
    r"(?:\b(?:than(?: or equal to)?|at (?:least|most)|up to|over|under|above|below"
    r"|(?:not|isn't|cannot)(?: be| equal(?: to)?)?|(?<=\\)[lg]t)\s*#"
    r"|#[^#]{0,20}\bor (?:more|less|fewer|greater|higher|lower|above|below)\b)",
    re.IGNORECASE,
)
# "She needs at least 9" answers "How many does she need?", and is no mere bound.
_EXTREME = re.compile(
    r"\b(?:needs?|requires?|must|can|could)(?: (?!be\b)\w+){0,3} (?:at (?:least|most)|up to)"
    r"|\bround\w* up to"
)
_OR = re.compile(r"#\W{0,4}\bor\b|\bor\W{0,4}#", re.IGNORECASE)
# Between two numbers. In "9 like chess or draughts", the `or` offers no other number.
_GUESS = re.compile(
    r"\A\W*(?:\w+\W+)?or\b|\b(?:maybe|perhaps|possibly|alternatively)\b|\\lor|\\vee|或"
    r"|\b(?:or(?: else)?|(?:might|could|may)(?: also)? be)\W++(?:\w[\w']*+\W++){0,2}\Z",
    re.IGNORECASE,
)
_ASSIGNMENTS = re.compile(r"(?:\A|[,;]|\band)\s*\w ?= ?#(?:[\s,;]|and)+\w ?= ?#\W*\Z")
# Between the working and its result, as in "4 and 5 make 9" or "After 3 days she earns 9".
_CONCLUDES = re.compile(
    r"=|是|等于|\b(?:is|are|was|equals?|makes?|gives?|gets?|ha(?:s|ve)|leaves?|costs?|total|so"
    r"|therefore|thus|answer|round(?:s|ed|ing))\b"
    r"|\b[^\W\d_]+(?:\W+(?!(?:and|or|to)\b)[^\W\d_]+|:)\s*\Z",
    re.IGNORECASE,
)
_LABEL = re.compile(r"(?:[^:=]*[:=])?\W*")  # what may precede a number that leads its line
_EXPLAINS = re.compile(r"=|\b(?!and\b|to\b)[^\W\d_]{2,}\s+(?!and\b|to\b)[^\W\d_]{2,}|\. \w")

_WORD = re.compile(r"(?<![\\\w])[^\W\d_]{3}")
_MATHEMATICS = re.compile(r"(?<![\^{])\d|[-−()\[\]<>/]|\w ?\+|\+ ?\w|\\(?:[dt]?frac|sqrt|pi|infty)")


def final_number(text: str) -> Fraction | None:
    """The number that a text gives as its answer: the marked one, or else the last."""
    answer = find_answer(text, numeric=True)
    found = sole_number(answer) if answer.mark else _last(in_ascii(answer.text))
    return found.value if found else None


def gives_one_number(text: str) -> bool:
    """False for what `final_number` would only read a part of: `(1, 2)`, `3:4`, `x + 1`."""
    if final_number(text) is None:
        return False
    answer = find_answer(text, numeric=True)
    text = in_ascii(answer.text)
    if answer.mark or _WORD.search(text) or not (last := _last(text)):
        return True  # a sentence ends in its answer
    if not text.startswith(("(", "[")) and sole_number(answer):  # accountants write −7 as (7)
        return True
    around = text[: last.start].rpartition("=")[2], text[last.end :]
    return not any(_MATHEMATICS.search(side) for side in around)


def sole_number(answer: Answer) -> Numeral | None:
    """The one number that an answer commits to: none in a list, an expression or a bound."""
    found, gaps = outline_of(answer.text)
    if not found or _hedges(found, gaps):
        return None
    outline = "#".join(gaps)
    remark = _REMARK.search(outline, len(gaps[0]) + 1)  # as in "72 (that is 48 + 24)"
    if remark and (answer.mark == "####" or _WORD.search(remark[0])):
        gaps = outline[: remark.start()].split("#")
        found = found[: len(gaps) - 1]
    stated = _where_stated(found, gaps)
    leads = answer.mark == "####" and stated and not gaps[stated].rstrip().endswith("=")
    explained = _LABEL.fullmatch(gaps[0]) and _EXPLAINS.search(gaps[1][:_CONTEXT])
    if leads and explained and stands_alone(gaps, 0) and not any(map(_GUESS.search, gaps[1:-1])):
        return found[0]
    concluded = not stated or _CONCLUDES.search(gaps[stated][-_CONTEXT:])
    return found[-1] if concluded and stands_alone(gaps, len(found) - 1) else None


def hedges(text: str) -> bool:
    """Whether a marked answer offers several numbers, or only a bound."""
    return _hedges(*outline_of(text))


def is_arithmetic(text: str) -> bool:
    """Whether a marked answer ends in sums and products of numbers that are not worked out."""
    found, gaps = outline_of(text)
    last = "#".join(gaps).rpartition("=")[2]
    only_signs = re.fullmatch(r"(?:[-−+*/×÷·#() .]|\\(?:times|cdot|div))*", last)
    return bool(only_signs) and last.count("#") > 1 and all(n.value is not None for n in found)


def _last(text: str) -> Numeral | None:
    return next(iter(numerals(text, last=1)), None)


def outline_of(text: str) -> tuple[list[Numeral], list[str]]:
    """The numbers, and the text before, between and after them."""
    text = _UNIT_LIKE_A_FACTOR.sub(r"\\text{unit ", in_ascii(text))
    text = without_fonts(text.replace("\\text", " \\text")).replace("#", " ").strip()
    for grouped in (_SPACED_THOUSANDS, _LAKHS):
        text = grouped.sub(lambda match: re.sub(r"\D", "", match[0]), text)
    for pattern, replacement in _RESPELT:
        text = pattern.sub(replacement, text)
    found = numerals(text, last=_MOST_NUMBERS)
    edges = [0, *(edge for number in found for edge in (number.start, number.end)), len(text)]
    outline = "#".join(text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
    outline = " ".join(_DRESSING.sub(" ", _EQUALS.sub("=", outline)).split())
    if outline == "#!":  # a factorial, where "It is 9!" is only glad
        found = [replace(found[0], value=None)]
    return found, re.sub(r"(\A|= ?)\+ ?#", r"\1#", outline).split("#")


def _where_stated(found: list[Numeral], gaps: list[str]) -> int:
    """The index of the last number, or of an earlier one that it only repeats."""
    index = len(found) - 1
    while index and _repeats(*found[index - 1 : index + 1]):
        if _CONCLUDES.search(gaps[index][-_CONTEXT:]):
            break
        index -= 1
    return index if any(not _repeats(number, found[-1]) for number in found) else 0


def _repeats(one: Numeral, other: Numeral) -> bool:
    """As 50% repeats 50 and 0.5."""
    shares = {n.value / 100 if n.value and n.percent else n.value for n in (one, other)}
    return one.value == other.value or len(shares) == 1


def _hedges(found: list[Numeral], gaps: list[str]) -> bool:
    outline = "#".join(gaps)
    ending = "#".join([gap[-_CONTEXT:] for gap in gaps[-2:-1]] + gaps[-1:])
    if _BOUND.search(_EXTREME.sub("", ending)):
        return True
    if len(found) < 2 or not (stated := _where_stated(found, gaps)):
        return len(found) == 1 and bool(_OR.search(outline))
    earlier, words = (gap.strip(" .,;").casefold() for gap in gaps[stated - 1 : stated + 1])
    says_it_again = words == earlier and re.fullmatch(r"[\w :']{2,}", words)  # It is 8. It is 9.
    return bool(
        says_it_again or _GUESS.search(gaps[stated]) or _ASSIGNMENTS.search(outline[-_CONTEXT:])
    )


def stands_alone(gaps: list[str], index: int) -> bool:
    before, after = "#".join(gaps[: index + 1]), "#".join(gaps[index + 1 :])
    return not _OPERAND_BEFORE.search(before[-_CONTEXT:]) and not _OPERAND_AFTER.match(after)
