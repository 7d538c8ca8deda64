"""A question's choices, and which of them a row's answer means."""

import re
from string import ascii_uppercase
from typing import Any, NamedTuple

from grpo_frontier.rewards.cells import structured
from grpo_frontier.rewards.letters import picked_letters


class Option(NamedTuple):
    letter: str  # what the prompt shows and `choice` pays; empty after the 26th option
    label: str | None  # the data's own, such as "1" or "first"
    value: Any

    @property
    def text(self) -> str:
        return str(self.value).strip()


def read_options(choices: Any) -> list[Option]:
    """From a list, a mapping of labels to texts, or ARC's or TruthfulQA's mapping of lists."""
    choices, labels = structured(choices), []
    if isinstance(choices, dict):
        given = {key: item for key, item in choices.items() if item is not None}
        if isinstance(texts := structured(given.get("text", given.get("choices"))), list):
            labels, choices = structured(given.get("label", [])), texts
        else:
            labels, choices = list(given), list(given.values())
    if not isinstance(choices, list | tuple):
        return []
    if all(isinstance(item, dict) and "text" in item for item in choices):
        labels = [item["label"] for item in choices if "label" in item]
        choices = [item["text"] for item in choices]
    own = list(map(str, labels)) if isinstance(labels, list) and len(labels) == len(choices) else []
    are_letters = own and all(label.upper() in set(ascii_uppercase) for label in own)
    letters = "".join(own).upper() if are_letters else ascii_uppercase
    return [Option(letters[i : i + 1], own[i] if own else None, v) for i, v in enumerate(choices)]


def right_letters(answer: Any, options: list[Option]) -> list[str]:
    """All that a row's answer names, as `C`, `A, D` or a list does. Empty if an item names none."""
    meant = [letters_meant(item, options) for item in named_items(answer, options)]
    return [next(iter(one.values())) for one in meant] if all(meant) else []


def named_items(answer: Any, options: list[Option]) -> list[Any]:
    """A list's items, also from a cell such as `A, D`, unless that is the text of one option."""
    items = structured(answer)
    if not isinstance(answer, str):
        return list(items) if isinstance(items, list | tuple) else [items]
    if letters_meant(answer, options):
        return [answer]
    if items and isinstance(items, list):  # a table's 2 may be an option's text, or an index
        return list(map(str, items))
    return sorted(picked_letters(answer)) or [answer]


def letters_meant(answer: Any, options: list[Option]) -> dict[str, str]:
    """The letter that `answer` means, as a "letter", an "index" from 0, or an option's "text".

    Where there are several, the likeliest is first: `2` is an index, and `"2"` a text.
    """
    options = [option for option in options if option.letter]
    letters = "".join(option.letter for option in options) or ascii_uppercase
    text = str(int(answer) if isinstance(answer, float) and answer.is_integer() else answer).strip()
    by_label = {letter: letter for letter in letters} | {o.label: o.letter for o in options}
    if text in by_label:
        return {"letter": by_label[text]}
    same = [o for o in options if o.text == text]
    same = same or [o for o in options if o.text.casefold() == text.casefold()]
    found = {"text": same[0].letter} if same else {}
    if re.fullmatch(r"\d{1,2}", text) and int(text) < len(options):
        index = {"index": letters[int(text)]}
        found = found | index if isinstance(answer, str) else index | found
    if not found and len(picked := picked_letters(text)) == 1 and picked <= set(letters):
        return {"letter": min(picked)}
    return found
