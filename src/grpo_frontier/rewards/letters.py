"""Multiple choice: the letters that a completion picks, and those that a row's answer means."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from string import ascii_uppercase
from typing import Any

from grpo_frontier.rewards.answers import find_answer
from grpo_frontier.rewards.numerals import plain, without_fonts
from grpo_frontier.rewards.reading import read_value
from grpo_frontier.rewards.references import listed
from grpo_frontier.rewards.units import Value

USUAL_CHOICE_COLUMNS = ("choices", "options")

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


def right_letters(answer: Any, choices: Any) -> list[str]:
    """All that a row's answer names, as `C`, `A, D` or a list does. Empty if an item names none."""
    items = answer.tolist() if hasattr(answer, "tolist") else answer
    if isinstance(items, str) and not letters_meant(items, choices):
        items = listed(items) or sorted(picked_letters(items))
    items = items if isinstance(items, list | tuple) else [items]
    meant = [next(iter(letters_meant(item, choices).values()), "") for item in items]
    return meant if all(meant) else []


def letters_meant(answer: Any, choices: Any) -> dict[str, str]:
    """The letter that `answer` means, as a "letter", an "index" from 0, or an option's "text".

    Where there are several, the likeliest is first: `2` is an index, and `"2"` a text.
    """
    labels, options = _options(choices)
    letters = letters_for(labels, len(options)) if options else ascii_uppercase
    text = str(int(answer) if isinstance(answer, float) and answer.is_integer() else answer).strip()
    if text in labels[: len(letters)]:
        return {"letter": letters[labels.index(text)]}
    if len(text) == 1 and text in letters:
        return {"letter": text}
    found: dict[str, str] = {}
    for same in (str, str.casefold):
        places = [i for i, option in enumerate(options[:26]) if same(option) == same(text)]
        if places:
            found.setdefault("text", letters[places[0]])
    if options and re.fullmatch(r"\d{1,2}", text) and int(text) < len(letters):
        index = {"index": letters[int(text)]}
        found = found | index if isinstance(answer, str) else index | found
    if not found and len(picked := picked_letters(text)) == 1 and picked <= set(letters):
        return {"letter": min(picked)}
    return found


def letters_for(labels: Sequence[Any], count: int) -> str:
    """The options' own labels if those are letters, and else A, B, C. Prompts show the same."""
    own = [str(label).upper() for label in labels]
    are_letters = len(own) == count and set(own) <= set(ascii_uppercase)
    return "".join(own) if are_letters else ascii_uppercase[:count]


def _options(choices: Any) -> tuple[list[str], list[str]]:
    """Labels, if the data has its own, and texts: from a list, a mapping, or ARC's two lists."""
    labels: Any = []
    if isinstance(choices, Mapping):
        given = {key: text for key, text in choices.items() if text is not None}
        labels, choices = (
            (given.get("label", []), given["text"]) if "text" in given else (given, given.values())
        )
    elif isinstance(choices, str):
        choices = listed(choices)
    texts = [] if choices is None or isinstance(choices, int | float) else list(choices)
    if texts and all(isinstance(item, Mapping) for item in texts):
        labels, texts = ([item.get(key) for item in texts] for key in ("label", "text"))
    return [str(label) for label in labels], [str(text).strip() for text in texts]
