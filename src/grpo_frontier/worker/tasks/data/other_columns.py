"""A row's other columns: those for the chat template, and those that the model does not see."""

import functools
import re
from collections.abc import Collection, Iterator
from typing import Any

from grpo_frontier.worker.tasks.data.cells import is_empty, structured, without_nulls
from grpo_frontier.worker.tasks.data.choices import CHOICE_COLUMNS
from grpo_frontier.worker.tasks.data.content import check_prompt_size
from grpo_frontier.worker.tasks.data.examples import BadRow, Content, all_text
from grpo_frontier.worker.tasks.data.joining import PARTS
from grpo_frontier.worker.tasks.data.readers.columns import PROMPTS, fold, listed
from grpo_frontier.worker.tasks.data.readers.record import Record, check_limits

FOR_THE_TEMPLATE = ("tools", "chat_template_kwargs")
_FUNCTIONS = ("function", "functions")  # tools as bare schemas, as BFCL lists them
_MEDIA = re.compile(r"(.*_)?(image|img|picture|video|audio)s?(_?(\d+|urls?|paths?|files?|bytes))?")
_PROMPT_PARTS = re.compile(
    rf"""{CHOICE_COLUMNS.pattern} | {"|".join((*PROMPTS, *FOR_THE_TEMPLATE, *PARTS))}
      | [a-e] | op[a-e] | (choice|option|answer|ending|sentence|distractor|sol)_?([a-j]|\d+)
      | .*_(context|passage|document|paragraph|article|instruction)s? | ctx_[ab]
      | inputs | history | text | functions | hint""",
    re.VERBOSE,
)


def template_arguments(
    record: Record, used: Collection[str], joins: bool
) -> tuple[dict[str, Any], list[str]]:
    """The row's arguments for the chat template, and the columns that they come from."""
    arguments: dict[str, Any] = {}
    columns, names = [], FOR_THE_TEMPLATE + _FUNCTIONS * joins
    for column, cell in record.values.items():
        if (name := fold(column)) not in names or name in used:
            continue
        # A schema's own null is a `default`, which Arrow's padding cannot be told from.
        kept = None if record.padded and not isinstance(cell, str) else "default"
        value = without_nulls(structured(cell, record.where), kept)
        items = value if isinstance(value, list) else [value]
        tools = [structured(item, record.where) for item in items if item]
        if not tools or not all(type(tool) is dict for tool in tools):
            continue
        if name == "tools":
            arguments["tools"] = tools
        elif name in _FUNCTIONS and all("name" in tool for tool in tools):
            arguments.setdefault("tools", [{"type": "function", "function": t} for t in tools])
        elif name not in _FUNCTIONS and isinstance(value, dict):
            arguments |= {str(key): item for key, item in value.items()}
        else:
            continue
        columns.append(column)
    if arguments:
        check_prompt_size(check_limits(arguments, record.where), record.where)
    return arguments, columns


def unseen(record: Record, content: Content, used: Collection[str], joins: bool) -> list[str]:
    """Columns that look like part of the prompt and are not in it. `used` is of folded names."""
    messages = () if isinstance(content, str) else content
    media = [k for m in messages for k, v in m.items() if _kind(str(k)) == "media" and v]
    text = []
    for column, cell in record.values.items():
        is_media = isinstance(cell, bytes) or (isinstance(cell, dict) and "bytes" in cell)
        kind = "media" if is_media else _kind(column)
        if not kind or fold(column) in used or is_empty(value := structured(cell, record.where)):
            continue
        if kind == "media":
            # A flag, a count or a word such as "None" is no picture, and names no file of one.
            if not re.fullmatch(r"[A-Za-z]{0,5}|\d\d?(\.0)?", str(value)[:9]):
                media.append(column)
        elif value != "null" and not all(map(all_text(content).__contains__, _texts(value))):
            text.append(column)
    if media and joins:
        raise BadRow(
            f"{record.where}: the model cannot see {listed(media)}, since prompts are text only "
            "(if the text is the whole question, set task.join_columns=false)"
        )
    return text + media


@functools.lru_cache(maxsize=4096)
def _kind(column: str) -> str | None:
    name = fold(column)
    return "media" if _MEDIA.fullmatch(name) else "text" if _PROMPT_PARTS.fullmatch(name) else None


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif value is not None:
        yield str(value).strip()
