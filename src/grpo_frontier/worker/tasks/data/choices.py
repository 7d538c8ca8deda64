"""A question's choices, printed as lettered lines."""

import re
import string
from typing import Any

from grpo_frontier.rewards.letters import letters_for

CHOICE_COLUMNS = re.compile(
    r"(.*[._])?(choices|options|endings|candidates|alternatives)(\.texts?)?|mc\d_targets"
)


class _Lettered:
    def __str__(self) -> str:
        labels, texts = _labels_and_texts(self)
        if len(texts) > len(string.ascii_uppercase):
            labels = labels or range(1, len(texts) + 1)
        else:  # the letters that the reward `choice` expects, even where the data numbers them
            letters = letters_for(labels, len(texts))
            pairs = zip(letters, map(str, texts), strict=True)
            if not labels and all(re.match(rf"\(?{a}\s?[.):]", b, re.IGNORECASE) for a, b in pairs):
                return "\n".join(texts)  # lettered already, as in AQuA
            labels = letters
        return "\n".join(f"{label}. {text}" for label, text in zip(labels, texts, strict=False))


class _List(_Lettered, list[Any]):
    pass


class _Mapping(_Lettered, dict[str, Any]):
    pass


def lettered(choices: Any) -> Any:
    """The same value to loop over or index, but one that prints as `A. trout`, `B. heron`."""
    if isinstance(choices, dict):
        return _Mapping(choices)
    return _List(choices) if isinstance(choices, list) else choices


def option_texts(choices: Any) -> list[str]:
    """There are none if an option is itself a structure, which may say whether it is right."""
    texts = _labels_and_texts(choices)[1] if isinstance(choices, list | dict) else [choices]
    return [] if any(isinstance(t, list | dict) for t in texts) else [str(t).strip() for t in texts]


def _labels_and_texts(choices: Any) -> tuple[Any, list[Any]]:
    if isinstance(choices, list):
        if all(isinstance(item, dict) and {"label", "text"} <= item.keys() for item in choices):
            return [item["label"] for item in choices], [item["text"] for item in choices]
        return [], choices
    if isinstance(choices.get("choices"), list):  # TruthfulQA, whose `labels` give the answer away
        return [], choices["choices"]
    if isinstance(choices.get("text"), list):  # ARC
        return choices.get("label") or [], choices["text"]
    given = {label: text for label, text in choices.items() if text is not None}
    return list(given), list(given.values())
