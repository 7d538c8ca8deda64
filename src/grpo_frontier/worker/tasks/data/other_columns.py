"""A row's other columns: those for the chat template, and those that a prompt seems to lack."""

import functools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from grpo_frontier.worker.tasks.data.cells import structured
from grpo_frontier.worker.tasks.data.choices import CHOICE_COLUMNS
from grpo_frontier.worker.tasks.data.content import ROLES, check_prompt_size
from grpo_frontier.worker.tasks.data.examples import Content, text_of
from grpo_frontier.worker.tasks.data.readers.columns import PROMPTS, fold, listed
from grpo_frontier.worker.tasks.data.readers.record import Record, check_limits

FOR_THE_TEMPLATE = ("tools", "chat_template_kwargs")
_MEDIA = re.compile(r"(.*_)?(image|img|picture|video|audio)s?(_?(\d+|urls?|paths?|files?|bytes))?")
_PROMPT_PARTS = re.compile(
    rf"""{CHOICE_COLUMNS.pattern} | {"|".join(PROMPTS)}
      | [a-e] | op[a-e] | (choice|option|answer|ending|sentence|distractor|sol)_?([a-j]|\d+)
      | (.*_)?(context|passage|document|paragraph|article|instruction)s? | ctx(_[ab])?
      | inputs? | system(_(prompt|message))? | history | story | body | text | table | background
      | premise | hypothesis | starter_code | functions | schema | hint""",
    re.VERBOSE,
)


class OtherColumns:
    def __init__(self, used: Collection[str], prompt: str) -> None:
        """`used`: folded names that the prompt or answer is read from. `prompt`: for an example."""
        self._used, self._prompt = used, prompt
        self._text: list[str] = []
        self._media: list[str] = []
        self._roles: set[str] = set()
        self._malformed: dict[str, str] = {}  # column -> the first row where it is

    def template_arguments(self, record: Record) -> dict[str, Any]:
        """From the columns `chat_template_kwargs` and `tools`."""
        arguments: dict[str, Any] = {}
        for column, cell in record.values.items():
            if (name := fold(column)) not in FOR_THE_TEMPLATE or name in self._used:
                continue
            padded = record.padded and not isinstance(cell, str)
            value = _without_nulls(structured(cell, record.where), padded)
            if name == "tools" and isinstance(value, list | dict):
                tools = value if isinstance(value, list) else [value]
                value = [structured(tool, record.where) for tool in tools if tool]
            if _is_empty(value) or value == "null":
                continue
            if name == "tools" and isinstance(value, list) and all(type(t) is dict for t in value):
                arguments["tools"] = value
            elif name != "tools" and isinstance(value, dict):
                arguments |= {str(key): item for key, item in value.items()}
            else:
                self._malformed.setdefault(column, record.where)
        if arguments:
            check_prompt_size(check_limits(arguments, record.where), record.where)
        return arguments

    def watch(self, record: Record, content: Content) -> None:
        for message in () if isinstance(content, str) else content:
            if message["role"] not in ROLES:
                self._roles.add(message["role"])
            self._media += [k for k in message if _kind(str(k)) == "media" and k not in self._media]
        for column, value in record.values.items():
            is_media = isinstance(value, bytes) or (isinstance(value, dict) and "bytes" in value)
            kind = "media" if is_media else _kind(column)
            if not kind or fold(column) in self._used or column in (*self._text, *self._media):
                continue
            if _is_empty(value := structured(value, record.where)):
                continue
            prompt = content if isinstance(content, str) else "\n".join(map(text_of, content))
            if kind == "media":
                self._media.append(column)
            elif not all(text in prompt for text in _texts(value)):
                self._text.append(column)

    def notices(self, name: str) -> Iterator[str]:
        if self._text:
            fields = "\\n\\n".join(f"{{{column}}}" for column in (self._prompt, *self._text[:8]))
            yield (
                f"{name}: the model does not see {listed(self._text)}. If that is part of the "
                f"prompt, join it in, as with \"task.prompt_template='{fields}'\"."
            )
        if self._media:
            yield f"{name}: the model does not see {listed(self._media)}. Prompts are text only."
        if self._roles:
            yield (
                f"{name}: the role {listed(sorted(self._roles))} is none of {', '.join(ROLES)}. "
                "Check that the model knows it."
            )
        for column, where in self._malformed.items():
            wanted = "a list of JSON schemas" if fold(column) == "tools" else "a mapping"
            yield f"{where}: {column} is not {wanted}, and is not passed to the chat template."


@functools.lru_cache(maxsize=4096)
def _kind(column: str) -> str | None:
    name = fold(column)
    return "media" if _MEDIA.fullmatch(name) else "text" if _PROMPT_PARTS.fullmatch(name) else None


def _is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return not value if isinstance(value, list | dict | None) else value != value


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)
    elif value is not None:
        yield str(value).strip()


def _without_nulls(value: Any, padded: bool) -> Any:
    """Whatever has been through Arrow has null keys. A schema's own null is a `default`."""
    if isinstance(value, dict):
        kept = (
            k for k, item in value.items() if item is not None or (k == "default" and not padded)
        )
        return {key: _without_nulls(value[key], padded) for key in kept}
    return [_without_nulls(item, padded) for item in value] if isinstance(value, list) else value
