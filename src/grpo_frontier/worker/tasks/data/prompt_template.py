"""`task.prompt_template`: one prompt from several columns, by `{column}` fields or by Jinja."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import jinja2
import jinja2.meta
import jinja2.sandbox

from grpo_frontier.errors import BadInput, first_line
from grpo_frontier.rewards.cells import structured
from grpo_frontier.worker.tasks.data.cells import ABSENT, lookup
from grpo_frontier.worker.tasks.data.choices import CHOICE_COLUMNS, lettered
from grpo_frontier.worker.tasks.data.content import (
    clean,
    from_text,
    last_user_message,
    to_content,
    to_messages,
)
from grpo_frontier.worker.tasks.data.examples import BadRow, Chat, Content, text_of
from grpo_frontier.worker.tasks.data.readers.columns import PROMPTS, fold, listed

# A shell passes \n on as two characters. These LaTeX commands also begin that way.
_NEWLINE = re.compile(r"(?<!\\)\\n(?!(?:e|eq|eg|u|ot|otin|mid|abla|ewline|oindent)\b)")
_JINJA = re.compile(r"\{%|\{\{-?\s+\w|(?<![\w{])\{\{[^\W\d]")
_PART = re.compile(
    r"""(?P<latex>\\[A-Za-z]+(?:\{[^{}]*\})+)
      | \{\{ | \}\}
      | \{(?P<name>\w[\w .\[\]-]*)(?:!(?P<conversion>[rs]))?(?::(?P<format>[^\s{}]+))?\}""",
    re.VERBOSE,
)


def template_text(key: str, value: str, is_text: bool) -> str:
    """A template that was given as text, or as the name of a file."""
    if is_text:
        return value
    try:
        return Path(os.path.expanduser(value)).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        example = "{question}" if key == "prompt_template" else "{{ messages[-1].content }}"
        raise BadInput(
            f"Cannot read task.{key}={value}: {cause}. Give text with {example}, or a file of it."
        ) from None


class _Missing(jinja2.StrictUndefined):
    """A row may lack a column that `{% if %}` asks for, but not one that is printed."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return False


class _ChoiceList(list[Any]):
    """Choices that a template can loop over or index, and that print as lettered lines."""

    def __str__(self) -> str:
        return lettered(list(self))


class _ChoiceMapping(dict[str, Any]):
    def __str__(self) -> str:
        return lettered(dict(self))


class PromptTemplate:
    def __init__(self, value: str) -> None:
        text = template_text("prompt_template", value, is_text="{" in value)
        self._text = _NEWLINE.sub("\n", text) if text is value else text.removesuffix("\n")
        self._jinja: jinja2.Template | None = None
        self._structured: set[str] = set()  # columns that Jinja does more with than print
        if _JINJA.search(self._text):
            self._names = self._compile()
        else:
            self._names = [part["name"] for part in _PART.finditer(self._text) if part["name"]]
        self.paths = tuple(dict.fromkeys(map(_path, self._names)))
        # A column's own name may hold a dot.
        self.columns = tuple(
            dict.fromkeys([*(p.partition(".")[0] for p in self.paths), *self.paths])
        )
        if not self.columns:
            raise BadInput(
                "task.prompt_template names no column, so every prompt would be the same. "
                "Name one in braces, as in {question}."
            )

    def content(self, row: Mapping[str, Any]) -> tuple[Content, str]:
        """The prompt, and the words in it that came from the row.

        Where the template names a chat, it rewrites that chat's last user message.
        """
        values = {path: self._value(row, path) for path in self.paths}
        chat: Chat = []
        for path in filter(PROMPTS.__contains__, self.paths):
            if not chat and to_messages(values[path]):
                chat = cast(Chat, to_content(values[path], path))
                values[path] = text_of(last_user_message(chat))
        given = [str(v) for _, v in sorted(values.items()) if v is not ABSENT and v is not None]
        try:
            text = self._fill(values)
        except (KeyError, jinja2.UndefinedError) as error:
            cause = first_line(error) if self._jinja else f"the row has no {error}"
            raise BadRow(
                f"task.prompt_template cannot be filled: {cause} (the columns: {listed(row)}; "
                "braces that are only text go after a LaTeX command, or doubled)"
            ) from None
        except Exception as error:  # a template is a program, and can raise anything
            raise BadRow(f"task.prompt_template fails: {first_line(error)}") from None
        if not text.strip() or not any(map(str.strip, given)):
            raise BadRow("every column that task.prompt_template names is empty")
        if not chat:
            return from_text(text, is_whole="prompt" in self.paths), " ".join(given)
        last = last_user_message(chat)
        words = " ".join(" ".join(given) if m is last else text_of(m) for m in chat)
        last["content"] = clean(text)
        return chat, words

    def _value(self, row: Mapping[str, Any], path: str) -> Any:
        value, are_choices = lookup(row, path), CHOICE_COLUMNS.fullmatch(path)
        if are_choices or path in self._structured:
            value = structured(value)
        if are_choices and isinstance(value, list | dict):
            return _ChoiceList(value) if isinstance(value, list) else _ChoiceMapping(value)
        return value

    def _compile(self) -> list[str]:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            undefined=_Missing,
            finalize=lambda value: "" if value is None else value,
            keep_trailing_newline=True,
        )
        try:
            tree = environment.parse(self._text)
            names = sorted(jinja2.meta.find_undeclared_variables(tree))
            self._jinja = environment.from_string(self._text)
        except jinja2.TemplateSyntaxError as error:
            raise BadInput(
                f"task.prompt_template is not valid Jinja, on line {error.lineno}: "
                f"{first_line(error)}. Correct it."
            ) from None
        printed = {
            id(node) for output in tree.find_all(jinja2.nodes.Output) for node in output.nodes
        }
        used = (node for node in tree.find_all(jinja2.nodes.Name) if id(node) not in printed)
        self._structured = {_path(node.name) for node in used}
        return names

    def _fill(self, values: Mapping[str, Any]) -> str:
        present = {n: values[_path(n)] for n in self._names if values[_path(n)] is not ABSENT}
        if self._jinja:
            return self._jinja.render(present)
        doubles_braces = "{{" in self._text  # else }} closes two objects of a JSON example

        def filled(part: re.Match[str]) -> str:
            if not part["name"]:
                return part[0][0] if doubles_braces and not part["latex"] else part[0]
            if (value := present[part["name"]]) is None:
                return ""
            return format(repr(value) if part["conversion"] == "r" else value, part["format"] or "")

        return _PART.sub(filled, self._text)


def _path(name: str) -> str:
    """`Choices[0]` as `choices.0`."""
    return fold(name.replace("[", ".").replace("]", ""))
