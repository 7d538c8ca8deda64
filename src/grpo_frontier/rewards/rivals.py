"""A second guess that stands outside the marked answer, as in `\\boxed{9} or 10`."""

import re
from fractions import Fraction

from grpo_frontier.rewards.answers import Answer, find_answer
from grpo_frontier.rewards.one_number import outline_of, sole_number, stands_alone

_CONTEXT = 60  # characters that are read on each side of the mark

# These match outlines, in which each number is `#`.
_OR = r"[,.( ]*(?:\b[Oo]r\b|或)(?: (?:maybe|perhaps|possibly|else))?(?: it is| it's)?[,( ]*"
_NUMBER_BEFORE = re.compile(rf"# ?(?P<unit>[a-z]+)?{_OR}\Z")
_NUMBER_AFTER = re.compile(
    rf"(?P<unit>[a-z]+)?(?:, ?# ?)*{_OR}(?:[a-z] ?= ?)?#(?= ?(?P<other_unit>[a-z]+)?)"
    r"|(?:, ?# ?)+(?=\.?\Z)"
)
_LETTER = re.compile(r"\(? ?([A-Z]) ?\)?")
_LETTER_BEFORE = re.compile(rf"\b([A-Z])\)?{_OR}\Z")
_LETTER_AFTER = re.compile(rf"{_OR}([A-Z])(?![\w'’]| [a-z])")


def has_rival(text: str) -> bool:
    """Whether a marked number or letter is offered beside another."""
    answer = find_answer(text)
    return bool(answer.mark) and (_has_rival_letter(answer) or _has_rival_number(answer))


def _has_rival_letter(answer: Answer) -> bool:
    before, marked, after = (
        "#".join(outline_of(text)[1])
        for text in (answer.before[-_CONTEXT:], answer.text[:_CONTEXT], answer.after[:_CONTEXT])
    )
    letter, rivals = (
        _LETTER.fullmatch(marked),
        (_LETTER_BEFORE.search(before), _LETTER_AFTER.match(after)),
    )
    return letter is not None and any(rival[1] != letter[1] for rival in rivals if rival)


def _has_rival_number(answer: Answer) -> bool:
    before, after = answer.before[-_CONTEXT:], answer.after[:_CONTEXT]
    rivals = []
    found, gaps = outline_of(before.replace("\\boxed", ""))
    offer = _NUMBER_BEFORE.search("#".join(gaps))
    if offer and (offer["unit"] or "") in after and stands_alone(gaps, len(found) - 1):
        rivals.append(found[-1].value)
    found, gaps = outline_of(after)
    if offer := _NUMBER_AFTER.match("#".join(gaps)):
        # "2 hours, or 120 minutes" and "2 (or 120 minutes)" say one thing twice.
        unit = offer["unit"] or "".join(outline_of(answer.text)[1][-1].split()[:1])
        converts = offer["other_unit"] not in (None, unit) and (unit or "(" in offer[0])
        if not converts and stands_alone(gaps, last := offer[0].count("#") - 1):
            rivals += [number.value for number in found[: last + 1]]
    if not rivals or not (marked := sole_number(answer)) or marked.value is None:
        return False
    hundredths = bool(re.search("%|cent", before + answer.text + after))
    return not _restatements(marked.value, hundredths).issuperset(set(rivals) - {None})


def _restatements(value: Fraction, hundredths: bool) -> set[Fraction]:
    """1/3 is also 0.33, and 33 percent."""
    values = [value, value * 100, value / 100] if hundredths else [value]
    rounded = {round(one, places) for one in values for places in range(1, 10)}
    return {*values, *rounded, *(round(one, 0) for one in values[1:2])}
