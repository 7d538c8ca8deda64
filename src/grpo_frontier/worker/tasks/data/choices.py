"""A question's choices: where a row keeps them, and how the prompt shows them."""

import re
from collections.abc import Mapping
from typing import Any

from grpo_frontier.errors import BadInput
from grpo_frontier.rewards.cells import structured
from grpo_frontier.rewards.options import Option, read_options
from grpo_frontier.spec import TaskSpec
from grpo_frontier.worker.tasks.data.conflicts import agree
from grpo_frontier.worker.tasks.data.readers.columns import fold

CHOICE_COLUMNS = re.compile(
    r"(.*[._])?(choices|options|endings|candidates|alternatives)(\.texts?)?|mc\d_targets"
)
_SURELY_CHOICES = re.compile(r"(answer_)?(choices|options)|endings")
_OPTION = re.compile(r"op[a-e]|(choice|option|ending|mc_answer)_?([a-j]|\d)")
# These may as well be operands, or several right answers.
_MAYBE_OPTION = re.compile(r"[a-j]|(answer|sol)_?([a-j]|\d)")


def find_choices(row: Mapping[str, Any], answer: str, spec: TaskSpec) -> tuple[list[str], Any]:
    """The columns that hold the choices, all in one or one in each, and the choices."""
    by_letter = "choice" in spec.rewards
    pattern = CHOICE_COLUMNS if by_letter else _SURELY_CHOICES
    for column in sorted((c for c in row if pattern.fullmatch(fold(c))), key=len):
        choices = structured(row[column])
        if isinstance(choices, str) or len(read_options(choices)) > 1:
            return [column], choices
    for pattern in (_OPTION, _MAYBE_OPTION) if spec.join_columns else ():
        columns = sorted((c for c in row if pattern.fullmatch(fold(c))), key=fold)
        # By their own labels, so that an empty option does not shift those after it.
        choices = {column.strip()[-1].upper(): row[column] for column in columns}
        is_sure = by_letter or pattern is _OPTION or columns[:4] == list("ABCD")
        places = map(str, range(len(columns) + 1)) if len("".join(columns)) > len(columns) else ()
        if len(choices) > 1 and (is_sure or answer in {*choices, *places} - {*_texts(choices)}):
            return columns, choices
    return [], None


def lettered(choices: Any) -> str:
    """`A. trout`, `B. heron`, with the letters that the reward `choice` expects."""
    options = read_options(choices)
    if all(re.match(rf"(?i)\(?{o.letter}\s?[.):]", o.text) for o in options):  # as in AQuA
        return "\n".join(option.text for option in options)
    return "\n".join(f"{o.letter or number}. {o.text}" for number, o in enumerate(options, 1))


def missing_lines(choices: Any, prompt: str, answer: str, spec: TaskSpec) -> str:
    """The choices as the prompt should list them, or nothing if it does so already."""
    if isinstance(choices, str):
        return "" if choices.strip() in prompt else choices.strip()
    if any(map(_may_tell, read_options(choices))) or _shows(prompt, choices):
        return ""
    if _pays_value(choices, answer, spec):  # letters would invite an answer that is not paid
        return "\n".join(f"- {text}" for text in _texts(choices))
    return lettered(choices)


def check_position(choices: Any, prompt: str, answer: str, spec: TaskSpec, where: str) -> None:
    """Refuses the whole source, since leaving one row out would hide the fault in the others."""
    options, number = read_options(choices), re.fullmatch(r"(\d\d?)(\.0)?", answer)
    if not (options and number):
        return
    if number[1] in _texts(choices) or _pays_value(choices, answer, spec):
        return
    place, first = int(number[1]), int(options[0].label == "1")
    by_letter = "choice" in spec.rewards
    if by_letter and place == (0 if first else len(options)):
        raise BadInput(
            f"{where}: the answer is {place}, but the {len(options)} choices count from {first}, "
            "so every answer may be off by one. Write the answers as letters."
        )
    if not by_letter and place <= len(options) and _shows(prompt, choices, label="[A-Za-z]"):
        raise BadInput(
            f"{where}: the prompt gives its choices letters, and the answer {place} is a position "
            "among them, so the right letter would never be paid. Set task.rewards=[choice]."
        )


def _may_tell(option: Option) -> bool:
    """A structure, or a text that maps to a score, may say which option is right."""
    is_score = len(option.label or "") > 3 and not isinstance(option.value, str)
    return is_score or isinstance(option.value, list | dict)


def _pays_value(choices: Any, answer: str, spec: TaskSpec) -> bool:
    by_value = spec.needs_answers and "choice" not in spec.rewards
    return by_value and any(agree(answer, text) for text in _texts(choices))


def _texts(choices: Any) -> list[str]:
    """Each option's text, without a letter that it begins with."""
    return [re.sub(r"^\(?[A-Za-z](\)|[.:] )\s*", "", o.text) for o in read_options(choices)]


def _shows(prompt: str, choices: Any, label: str = r"\w{1,2}") -> bool:
    """Whether each option is in the prompt after a label, and is not merely mentioned there."""
    return all(
        text in prompt and re.search(rf"\b{label}(?:[.):\]]| -)\s*{re.escape(text)}", prompt)
        for text in _texts(choices)
    )
