"""`task.join_columns`: the columns that data sets keep a part of the prompt in, put into it."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from grpo_frontier.worker.tasks.data.cells import is_empty, structured
from grpo_frontier.worker.tasks.data.choices import CHOICE_COLUMNS, lettered, option_texts
from grpo_frontier.worker.tasks.data.content import from_text
from grpo_frontier.worker.tasks.data.examples import Content, all_text, text_of
from grpo_frontier.worker.tasks.data.readers.columns import fold

# Names that may hold the answer, as Alpaca's `text` and a `hint` may, are not among these.
_SYSTEM = ("system", "system_prompt", "system_message")
_BEFORE = (
    *("instruction", "instructions", "task_prefix", "background", "context", "contexts", "ctx"),
    *("passage", "passages", "paragraph", "paragraphs", "document", "documents", "article"),
    *("story", "body", "table", "schema", "premise"),
)
_AFTER = ("input", "hypothesis", "starter_code")
_CHOICES = re.compile(r"(answer_)?(choices|options)|endings")
_ONE_CHOICE = re.compile(r"op[a-e]|(choice|option|ending)_?([a-j]|\d)")


def joined(
    content: Content, row: Mapping[str, Any], used: Collection[str], by_letter: bool, where: str
) -> tuple[Content, list[str]]:
    """The prompt with the parts that it lacks, and their columns.

    `used`: folded names that are spoken for. `by_letter`: whether the answer is a choice.
    """
    names = {fold(c): c for c in row if fold(c) not in used and not is_empty(row[c])}
    if not names:
        return content, []
    prompt = all_text(content)

    def missing(wanted: tuple[str, ...]) -> dict[str, str]:
        columns = [names[name] for name in wanted if name in names]
        texts = {column: _as_text(row[column], wanted is _AFTER, where) for column in columns}
        # A prompt may have been built from its columns. One word in common proves nothing.
        return {
            c: text for c, text in texts.items() if text and not (" " in text and text in prompt)
        }

    system, before, after = map(missing, (_SYSTEM, _BEFORE, _AFTER))
    columns, ending = [*system, *before, *after], list(after.values())
    choice_columns, choices = _choices(row, names, by_letter, where)
    if choices and not _shows(prompt, choices):
        columns += choice_columns
        ending.append(str(lettered(choices)).strip())
    if not columns:
        return content, []

    def paragraphs(*texts: str) -> Content:
        return from_text("\n\n".join(texts), True, where)

    if isinstance(content, str):
        return paragraphs(*system.values(), *before.values(), content, *ending), columns
    last = max((i for i, message in enumerate(content) if message["role"] == "user"), default=0)
    content[last]["content"] = paragraphs(*before.values(), text_of(content[last]), *ending)
    if system:  # some templates allow only one such message
        own = [text_of(content.pop(0))] if content[0]["role"] == "system" else []
        content.insert(0, {"role": "system", "content": paragraphs(*system.values(), *own)})
    return content, columns


def _as_text(cell: Any, is_literal: bool, where: str) -> str:
    """A list of passages becomes paragraphs. An `input` may be a list to work on, and stays one."""
    value = structured(cell, where)
    if isinstance(value, list) and not is_literal and all(isinstance(v, str) for v in value):
        return "\n\n".join(value).strip()
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return str(cell).strip("\n").rstrip()


def _choices(
    row: Mapping[str, Any], names: Mapping[str, str], by_letter: bool, where: str
) -> tuple[list[str], Any]:
    """The columns that hold the choices, all in one or one in each, and the choices."""
    pattern = CHOICE_COLUMNS if by_letter else _CHOICES
    for name in sorted(filter(pattern.fullmatch, names), key=len):
        if option_texts(choices := structured(row[names[name]], where)):
            return [names[name]], choices
    # Columns named a and b are more often operands than options.
    letters = "ABCDEFGHIJ" + "abcdefghij" * by_letter
    single = [
        names[n] for n in sorted(names) if _ONE_CHOICE.fullmatch(n) or names[n] in set(letters)
    ]
    if len(single) < 2:
        return [], None
    # By their own letters, so that an empty option does not shift those after it.
    return single, {column[-1].upper(): row[column] for column in single}


def _shows(prompt: str, choices: Any) -> bool:
    """Whether each option is in the prompt after a label, and is not merely mentioned there."""
    if isinstance(choices, str):
        return choices.strip() in prompt
    options = [re.sub(r"^\(?[A-Za-z][.):]\s*", "", text) for text in option_texts(choices)]
    return all(
        text in prompt and re.search(rf"\b\w{{1,2}}(?:[.):\]]| -)\s*{re.escape(text)}", prompt)
        for text in options
    )
