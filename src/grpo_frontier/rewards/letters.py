"""Multiple choice: the letters that a completion picks."""

import re
from dataclasses import replace

from grpo_frontier.rewards.answers import find_answer
from grpo_frontier.rewards.numerals import plain, without_fonts
from grpo_frontier.rewards.reading import read_value
from grpo_frontier.rewards.units import Value

# "A" and "I" are also words, as in "A whale is" and "I think".
_LETTER = (
    r"(?:\b(?i:(?:option|choice|letter)s?|both) )?(?:[(\[] ?[A-Za-z] ?[)\]]|(?<![A-Za-z\d'\\°-])"
    r"(?![AI] (?!(?:is|or|and|to|because|since|as)\b)[a-z])[A-Z](?![A-Za-z\d']|[-.][A-Za-z])\)?)"
)
# Letters that are picked together: "A, B and D".
_PICK = re.compile(rf"{_LETTER}(?:(?:,? and | ?[,;+] ?| ){_LETTER}(?! is)){{0,25}}")
# Standing alone, letters may also be small, quoted, or run together as in AD.
_ALONE = re.compile(
    r"\A\W{0,4}(?:[A-Za-z](?:[ ']*,[ ']*[A-Za-z])*|(?=[A-F])A?B?C?D?E?F?)[])' ]*(?=\.?(?:\n|\Z))"
)
_OPENING = re.compile(r"^[ *]*\(?[A-Z](?:[.):]|\**$)", re.MULTILINE)  # a line such as "C. otter"
# A letter that is part of a name picks nothing: "vitamin D", "T cells".
_NAME = re.compile(r"\b(?i:vitamin|hepatitis|type|group|class|plan) [A-Z]\b|\b[A-Z](?= cells?\b)")
# An option's own text may say anything, but for another letter: "C) 4 or 5", "C. Both A and B".
_OPTION_TEXT = re.compile(
    rf"(?<=\b[A-Z][.):])\s(?:Both|Neither) [A-Z] \w+ [A-Z]\b|(?:(?<=\b[A-Z][.):])|(?<=\b[A-Z]) -)"
    r" (?!is |But |Actually|Wait|No wait)"
    rf"(?:(?!{_LETTER}|\bor\W*$)[^\n]){{1,200}}?(?=$|(?:,|,? and) \([A-Z]\))",
    re.MULTILINE,
)


def picked_letters(text: str) -> frozenset[str]:
    """What the marked or stated answer picks, or else the last sentence that has a letter."""
    span = find_answer(text)
    if len(_OPENING.findall(span.text)) == 1 and _OPENING.match(span.text.lstrip()):
        span = replace(span, mark="stated")  # "C. otter", and then why
    found = read_value(span, _outline)
    return found.value if found else frozenset()


def _outline(text: str) -> tuple[str, list[Value]]:
    text = _NAME.sub("name", without_fonts(text).replace("**", ""))
    text = plain(_OPTION_TEXT.sub("", text))
    text = _ALONE.sub(lambda alone: ", ".join(re.findall(r"\w", alone[0].upper())), text)
    picks = (re.findall(r"(?<![A-Z])[A-Z](?![A-Z])", pick.upper()) for pick in _PICK.findall(text))
    return _PICK.sub("#", text), [Value(frozenset(letters)) for letters in picks]
