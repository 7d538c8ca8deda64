"""A question's choices: where a row keeps them, and how they are printed."""

import re
import string
from collections.abc import Mapping
from typing import Any

from grpo_frontier.errors import BadInput
from grpo_frontier.rewards.letters import letters_for
from grpo_frontier.worker.tasks.data.cells import structured

CHOICE_COLUMNS = re.compile(
    r"(.*[._])?(choices|options|endings|candidates|alternatives)(\.texts?)?|mc\d_targets"
)
_SURELY_CHOICES = re.compile(r"(answer_)?(choices|options)|endings")
_OPTION = re.compile(r"op[a-e]|(choice|option|ending|mc_answer)_?([a-j]|\d)")
# These may as well be operands, or several right answers.
_MAYBE_OPTION = re.compile(r"[a-j]|(answer|sol)_?([a-j]|\d)")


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


def find_choices(
    row: Mapping[str, Any], names: Mapping[str, str], answer: str, by_letter: bool, where: str
) -> tuple[list[str], Any]:
    """The columns that hold the choices, all in one or one in each, and the choices.

    `names`: the columns to look in, by folded name. `by_letter`: whether `choice` is a reward.
    """
    pattern = CHOICE_COLUMNS if by_letter else _SURELY_CHOICES
    for name in sorted(filter(pattern.fullmatch, names), key=len):
        choices = structured(row[names[name]], where)
        if isinstance(choices, str) or len(option_texts(choices)) > 1:
            return [names[name]], choices
    for pattern in (_OPTION, _MAYBE_OPTION):
        columns = [names[name] for name in sorted(filter(pattern.fullmatch, names))]
        # By their own labels, so that an empty option does not shift those after it.
        choices = {column.strip()[-1].upper(): row[column] for column in columns}
        is_sure = by_letter or pattern is _OPTION or columns[:4] == list("ABCD")
        places = map(str, range(len(columns) + 1)) if len("".join(columns)) > len(columns) else ()
        if len(choices) > 1 and (
            is_sure or answer in {*choices, *places} - {*option_texts(choices)}
        ):
            return columns, choices
    return [], None


def option_texts(choices: Any) -> list[str]:
    """Without labels. There are none for options that are structures, or that map to scores.

    Either may say which option is right.
    """
    labels, texts = _labels_and_texts(choices) if isinstance(choices, list | dict) else ([], [])
    is_named = any(len(str(label)) > 3 for label in labels)
    if any(isinstance(t, list | dict) or (is_named and not isinstance(t, str)) for t in texts):
        return []
    return [re.sub(r"^\(?[A-Za-z](\)|[.:] )\s*", "", str(text).strip()) for text in texts]


def shows(prompt: str, choices: Any, label: str = r"\w{1,2}") -> bool:
    """Whether each option is in the prompt after a label, and is not merely mentioned there."""
    if isinstance(choices, str):
        return choices.strip() in prompt
    return all(
        text in prompt and re.search(rf"\b{label}(?:[.):\]]| -)\s*{re.escape(text)}", prompt)
        for text in option_texts(choices)
    )


def check_position(answer: str, choices: Any, prompt: str, by_letter: bool, where: str) -> None:
    """Refuses the whole source, since leaving one row out would hide the fault in the others."""
    options = option_texts(choices)
    if not (number := re.fullmatch(r"(\d\d?)(\.0)?", answer)) or number[1] in options:
        return
    place, first = int(number[1]), int(list(map(str, _labels_and_texts(choices)[0][:1])) == ["1"])
    if by_letter and place == (0 if first else len(options)):
        raise BadInput(
            f"{where}: the answer is {place}, but the {len(options)} choices count from {first}, "
            "so every answer may be off by one. Write the answers as letters."
        )
    if not by_letter and place <= len(options) and shows(prompt, choices, label="[A-Za-z]"):
        raise BadInput(
            f"{where}: the prompt gives its choices letters, and the answer {place} is a position "
            "among them, so the right letter would never be paid. Set task.rewards=[choice]."
        )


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
