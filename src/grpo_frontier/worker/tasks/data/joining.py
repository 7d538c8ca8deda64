"""`task.join_columns`: the columns that data sets keep a part of the prompt in, put into it."""

import json
import re
from collections.abc import Mapping
from typing import Any

from grpo_frontier.rewards.cells import structured
from grpo_frontier.worker.tasks.data.content import clean, last_user_message
from grpo_frontier.worker.tasks.data.examples import Content, all_text, text_of
from grpo_frontier.worker.tasks.data.readers.columns import fold

# Names that may hold the answer, as Alpaca's `text` and a `hint` may, are not among these.
_SYSTEM = ("system", "system_prompt", "system_message")
_BEFORE = (
    *("instruction", "instructions", "task_prefix", "background", "context", "contexts", "ctx"),
    *("passage", "passages", "paragraph", "paragraphs", "document", "documents", "article"),
    *("story", "body", "pre_text", "table", "post_text"),
    *("schema", "premise", "sql_context", "flores_passage"),
)
_AFTER = ("input", "hypothesis", "starter_code")
PARTS = _SYSTEM + _BEFORE + _AFTER
_NO_TEXT = ("none", "null", "nan", "n/a", "true", "false")
_ONE_WORD = re.compile(r"[-+$]?\w+([.,/]\w+)*", re.ASCII)
# Keys beside a passage's text that give the answer away, as MuSiQue's `is_supporting` does.
_ANNOTATION = re.compile(r"is_\w+|qas|(\w+_)?(pred|labels?|gold|correct)|(has_?)?answers?")
_CUE = re.compile(r"^(?:.*= *|(?<=\n).*: *)\Z", re.MULTILINE)  # such as a last line "Answer:"


def joined(content: Content, row: Mapping[str, Any], choices: str) -> tuple[Content, list[str]]:
    """The prompt with the parts of `row` that it lacks, then `choices`; and the parts' columns."""
    prompt, names = all_text(content), {fold(column): column for column in row}

    def missing(wanted: tuple[str, ...]) -> dict[str, str]:
        texts = {names[name]: _as_text(name, row[names[name]]) for name in wanted if name in names}
        return {c: text for c, text in texts.items() if text and not _holds(prompt, text)}

    system, before, after = map(missing, (_SYSTEM, _BEFORE, _AFTER))
    # An `input` that holds the question is another copy of it, which may go on to the solution.
    after = {column: text for column, text in after.items() if not _holds(text, prompt)}
    columns, ending = [*system, *before, *after], [*after.values(), choices]
    if not (columns or choices):
        return content, []
    if isinstance(content, str):
        found = _CUE.search(content) if any(ending) else None
        question, cue = (content[: found.start()].rstrip(), found[0]) if found else (content, "")
        return _paragraphs(*system.values(), *before.values(), question, *ending, cue), columns
    last = last_user_message(content)
    last["content"] = _paragraphs(*before.values(), text_of(last), *ending)
    if system:  # some templates allow only one such message
        own = [text_of(content.pop(0))] if content[0]["role"] == "system" else []
        content.insert(0, {"role": "system", "content": _paragraphs(*system.values(), *own)})
    return content, columns


def _paragraphs(*texts: str) -> str:
    return clean("\n\n".join(filter(None, texts)))


def _holds(whole: str, part: str) -> bool:
    """A prompt may have been built from its columns. One word in common proves nothing."""
    return not _ONE_WORD.fullmatch(part) and all(p.strip() in whole for p in part.split("\n\n"))


def _as_text(name: str, cell: Any) -> str:
    """A list of passages becomes paragraphs. An `input` or a table is data, and stays as it is."""
    if name not in (*_AFTER, "table", "schema"):
        value = structured(cell)
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            return "\n\n".join(value).strip()
        if isinstance(value, list | dict):
            cell = _without_annotations(value)
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    text = str(cell).strip("\n").rstrip()
    if name not in _AFTER and "\n" not in text:  # else its indent may matter
        text = text.lstrip()
    return "" if name != "input" and text.lower() in _NO_TEXT else text


def _without_annotations(value: Any) -> Any:
    if isinstance(value, dict):
        kept = (key for key in value if not _ANNOTATION.fullmatch(fold(str(key))))
        return {key: _without_annotations(value[key]) for key in kept}
    return list(map(_without_annotations, value)) if isinstance(value, list) else value
