"""A question's choices, printed as lettered lines."""

import re
import string
from collections.abc import Iterable
from typing import Any

from grpo_frontier.rewards.letters import letters_for

CHOICE_COLUMNS = re.compile(
    r"(.*[._])?(choices|options|endings|candidates|alternatives)(\.texts?)?|mc\d_targets"
)


class _List(list[Any]):
    def __str__(self) -> str:
        letters = string.ascii_uppercase
        if len(self) > len(letters):
            return _lines(enumerate(self, 1))
        pairs = list(zip(letters, map(str, self), strict=False))
        if all(re.match(rf"\(?{letter}\s?[.):]", text, re.IGNORECASE) for letter, text in pairs):
            return "\n".join(text for _, text in pairs)  # lettered already, as in AQuA
        return _lines(pairs)


class _Labelled(list[Any]):
    def __str__(self) -> str:
        return _lines((item["label"], item["text"]) for item in self)


class _Mapping(dict[str, Any]):
    def __str__(self) -> str:
        if isinstance(self.get("choices"), list):  # TruthfulQA, whose `labels` give the answer away
            return str(_List(self["choices"]))
        if isinstance(texts := self.get("text"), list):  # ARC
            labels = self.get("label")
            return _lines(zip(labels, texts, strict=False)) if labels else str(_List(texts))
        return _lines((label, text) for label, text in self.items() if text is not None)


def lettered(choices: Any) -> Any:
    """The same value to loop over or index, but one that prints as `A. trout`, `B. heron`."""
    if isinstance(choices, dict):
        return _Mapping(choices)
    if not isinstance(choices, list):
        return choices
    if all(isinstance(item, dict) and {"label", "text"} <= item.keys() for item in choices):
        return _Labelled(choices)
    return _List(choices)


def _lines(pairs: Iterable[tuple[Any, Any]]) -> str:
    """With the letters that the reward `choice` expects, even where the data numbers them."""
    options = list(pairs)
    if len(options) <= len(string.ascii_uppercase):
        letters = letters_for([label for label, _ in options], len(options))
        options = list(zip(letters, (text for _, text in options), strict=True))
    return "\n".join(f"{label}. {text}" for label, text in options)
