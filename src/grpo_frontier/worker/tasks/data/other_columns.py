"""A row's other columns: those for the chat template, and those that the model does not see."""

import functools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from grpo_frontier.rewards.cells import structured
from grpo_frontier.worker.tasks.data.cells import is_empty, without_nulls
from grpo_frontier.worker.tasks.data.choices import CHOICE_COLUMNS
from grpo_frontier.worker.tasks.data.examples import BadRow, Content, all_text
from grpo_frontier.worker.tasks.data.joining import PARTS
from grpo_frontier.worker.tasks.data.readers.columns import FOR_THE_TEMPLATE, PROMPTS, fold, listed
from grpo_frontier.worker.tasks.data.readers.record import Record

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
) -> tuple[dict[str, Any], set[str]]:
    """The row's arguments for the chat template, and the folded names of their columns."""
    arguments: dict[str, Any] = {}
    passed, names = set(), FOR_THE_TEMPLATE + _FUNCTIONS * joins
    for column, cell in record.values.items():
        if (name := fold(column)) not in names or name in used:
            continue
        # A schema's own null is a `default`, which Arrow's padding cannot be told from.
        kept = None if record.padded and not isinstance(cell, str) else "default"
        value = without_nulls(structured(cell), kept)
        items = value if isinstance(value, list) else [value]
        tools = [structured(item) for item in items if item]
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
        passed.add(name)
    return arguments, passed


def unseen(row: Mapping[str, Any], content: Content, used: set[str], joins: bool) -> list[str]:
    """Columns that look like part of the prompt and are not in it. `used` is of folded names."""
    messages = () if isinstance(content, str) else content
    media = [k for m in messages for k, v in m.items() if _kind(str(k)) == "media" and v]
    text = []
    for column, cell in row.items():
        is_media = isinstance(cell, bytes) or (isinstance(cell, dict) and "bytes" in cell)
        kind = "media" if is_media else _kind(column)
        if not kind or fold(column) in used or is_empty(value := structured(cell)):
            continue
        if kind == "media":
            # A flag, a count or a word such as "None" is no picture, and names no file of one.
            if not re.fullmatch(r"[A-Za-z]{0,5}|\d\d?(\.0)?", str(value)[:9]):
                media.append(column)
        elif value != "null" and not all(map(all_text(content).__contains__, _texts(value))):
            text.append(column)
    if media and joins:
        raise BadRow(
            f"the model cannot see {listed(media)}, since prompts are text only "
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
