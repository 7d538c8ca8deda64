"""Chats as text, by a chat template: its arguments, its date, and a reply that is begun."""

import functools
import inspect
import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from importlib import resources
from typing import Any

import jinja2
import jinja2.meta

from grpo_frontier.errors import BadInput, first_line
from grpo_frontier.spec import TaskSpec
from grpo_frontier.spec.fields import suggest
from grpo_frontier.worker.tasks.data.examples import Chat, as_chat, text_of
from grpo_frontier.worker.tasks.data.prompt_template import template_text
from grpo_frontier.worker.tasks.data.readers.record import shown

BUILT_IN = "chatml_tools"
_PROBE = "a question"
_USUAL_ROLES = ("user", "assistant", "tool")  # templates may rightly rewrite these messages
_THINK = ("<think>", "</think>")
_BEGUN_BY_THE_TEMPLATE = re.compile(r"(<think>\s*)?(</think>\s*)?\Z")
# transformers' `strftime_now` reads the clock, and no function may be passed in its place.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
    "{% for code, text in run_date %}{% set date.text = date.text.replace(code, text) %}"
    "{% endfor %}{{ date.text }}{% endmacro %}\n"
)


class ChatTemplate:
    """The tokenizer's template or the user's. `notices` names each argument without effect."""

    def __init__(self, spec: TaskSpec, tokenizer: Any, date: datetime) -> None:
        self._tokenizer, self._date, self._arguments = tokenizer, date, spec.chat_template_kwargs
        given = spec.chat_template or ""
        if given == BUILT_IN:
            given = (resources.files(__package__) / f"{BUILT_IN}.jinja").read_text()
        is_text = "{{" in given or "{%" in given
        self._text = template_text("chat_template", given, is_text) if given else None
        self.name = "task.chat_template" if given else "The model's chat template"
        own = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*own, "messages", "conversations"} - {"tools", "documents"}
        self.notices: dict[str, str] = {}  # one for each subject
        self.exists = bool(given or tokenizer.chat_template)
        self.prints_date = False
        self._is_checked = self._wants_parts = False
        if given:
            self._find_how_it_takes_text(self._usable({}), "one message", as_chat(_PROBE))

    def render(
        self, chats: Sequence[Chat], places: Sequence[str], row_arguments: Mapping[str, Any]
    ) -> list[str]:
        """Either every chat ends in an assistant turn, to be continued, or none does."""
        arguments = self._usable(row_arguments)

        def rendered(chats: Sequence[Chat]) -> list[str]:
            if not self._is_checked:
                self._find_how_it_takes_text(arguments, places[0], chats[0])
            if chats[0][-1]["role"] != "assistant":
                return self._apply(chats, places, arguments)
            return [self._continued(*row, arguments) for row in zip(chats, places, strict=True)]

        try:
            texts = rendered(chats)
        except BadInput:  # DeepSeek-V3's template takes a call's arguments only as JSON text
            if (as_text := _arguments_as_text(list(chats))) == list(chats):
                raise
            texts = rendered(as_text)
        for chat, text, where in zip(chats, texts, places, strict=True):
            for message in chat:  # many templates pass over a role they do not know, in silence
                if message["role"] not in _USUAL_ROLES and text_of(message).strip() not in text:
                    raise BadInput(
                        f"{where}: the chat template leaves out the message with the role "
                        f"{shown(message['role'])}. Change the role, or give another "
                        "task.chat_template."
                    )
        return texts

    def text(self, chat: Chat, row_arguments: Mapping[str, Any], where: str, goes_on: bool) -> str:
        """One chat as it stands. With `goes_on`, the start of the model's next turn follows."""
        arguments = self._usable(row_arguments)
        if not self._is_checked:
            self._find_how_it_takes_text(arguments, where, as_chat(_PROBE))
        return str(self._apply([chat], [where], arguments, add_generation_prompt=goes_on)[0])

    def ids(self, chat: Chat, row_arguments: Mapping[str, Any], where: str) -> list[int]:
        """Up to the model's next turn. A message that spells a control token does not get one."""
        options = {"tokenize": True, "return_dict": False, "sanitize_control_tokens": True}
        return list(self._apply([chat], [where], self._usable(row_arguments), **options)[0])

    def note_not_applied(self, row_arguments: Mapping[str, Any], where: str) -> None:
        for name in (*self._arguments, *row_arguments):
            cause = (
                f"prompts that are plain text, such as that of {where}, go through no chat "
                "template. Set task.prompt_format=chat."
                if self.exists
                else "the model has no chat template. Give one as task.chat_template."
            )
            self._note(name, f"{self._origin(name)} has no effect: {cause}")

    def _find_how_it_takes_text(self, arguments: Mapping[str, Any], where: str, chat: Chat) -> None:
        """Some vision models' templates print a message only if it is a list of parts."""
        probe = [m | {"content": _PROBE} if m["role"] == "user" else m for m in chat]
        while probe and probe[-1]["role"] == "assistant":
            probe.pop()
        if not any(message["role"] == "user" for message in probe):
            return
        for wants_parts in (False, True):
            self._is_checked, self._wants_parts = True, wants_parts
            if _PROBE in self._apply([probe], [where], arguments)[0]:
                return
        raise BadInput(
            f"{self.name} leaves the user's message out of the prompt. Give a task.chat_template "
            "that prints each of `messages`, as in {{ messages[-1].content }}."
        )

    def _continued(self, chat: Chat, where: str, arguments: Mapping[str, Any]) -> str:
        """A template may close a think block that the reply opens, or open a second one."""
        begun = text_of(chat[-1])
        if len(chat) == 1 or not any(tag in begun for tag in _THINK):
            return self._apply([chat], [where], arguments, prefilled=True)[0]
        (head,) = self._apply([chat[:-1]], [where], arguments)
        if begun.lstrip().startswith(_THINK[0]):
            own = _BEGUN_BY_THE_TEMPLATE.search(head)
            assert own
            head = head[: own.start()]
            if own[2] and arguments:
                self._note(
                    "<think>",
                    f"{where} begins its reply with <think>, which outranks the chat template's "
                    f"way of turning thinking off (given {', '.join(arguments)}).",
                )
        try:
            (text,) = self._apply([chat], [where], arguments, prefilled=True)
        except BadInput:  # it takes the thought out of the reply
            return head + begun
        is_faithful = all(text.count(tag) == (head + begun).count(tag) for tag in _THINK)
        return text if is_faithful and text.rstrip().endswith(begun.strip()) else head + begun

    def _usable(self, row_arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The task's arguments under the row's, less those that are not the template's to take."""
        arguments = {**self._arguments, **row_arguments}
        read = _variables(self._source(arguments)) if arguments else frozenset()
        for name, value in arguments.items():
            origin = self._origin(name)
            if name in self._reserved:
                self._note(name, f"{origin} is not passed on: it is no argument of a template.")
            elif read is not None and name not in read:
                others = sorted(read - self._reserved - {"raise_exception", "strftime_now"})
                hint = f" {suggest(name, others)}" if others and name != "tools" else ""
                self._note(name, f"{origin} has no effect: the chat template never reads it.{hint}")
            elif isinstance(value, str) and value.lower() in ("false", "no", "off"):
                self._note(
                    name,
                    f"{origin} is the text {value!r}, which is true to a template. Write false.",
                )
            elif self._arguments.get(name, value) != value:
                self._note(name, f"{origin} gives way in rows that have their own {name}.")
        return {name: value for name, value in arguments.items() if name not in self._reserved}

    def _origin(self, name: str) -> str:
        if name in self._arguments:
            return f"task.chat_template_kwargs.{name}"
        return (
            "The column tools" if name == "tools" else f"{name} in the column chat_template_kwargs"
        )

    def _note(self, subject: str, message: str) -> None:
        self.notices.setdefault(subject, message)

    def _source(self, arguments: Mapping[str, Any]) -> str:
        """A tokenizer may keep a second template, for chats with tools."""
        try:
            return str(self._tokenizer.get_chat_template(self._text, arguments.get("tools")))
        except ValueError as error:
            raise BadInput(f"{self.name}: {first_line(error)}. Give task.chat_template.") from None

    def _apply(
        self,
        chats: Sequence[Chat],
        places: Sequence[str],
        arguments: Mapping[str, Any],
        prefilled: bool = False,
        **options: bool,
    ) -> list[Any]:
        usual = {"tokenize": False, "add_generation_prompt": not prefilled}
        source, clock = self._source(arguments), {}
        if "strftime_now" in source:
            codes = sorted(set(re.findall(r"%[-_^]?[A-Za-z]", f"{source} {arguments}")))
            clock = {"run_date": [(code, self._date.strftime(code)) for code in codes]}
            source, self.prints_date = _FIXED_CLOCK + source, True
        try:
            texts: list[Any] = self._tokenizer.apply_chat_template(
                [list(map(_in_parts, chat)) for chat in chats] if self._wants_parts else chats,
                chat_template=source,
                continue_final_message=prefilled,
                **{**arguments, **clock, **usual, **options},
            )
        except Exception as error:  # a template is a program, and can raise anything
            for chat, where in zip(chats, places, strict=True) if len(chats) > 1 else ():
                self._apply([chat], [where], arguments, prefilled)  # raises for the row at fault
            given = f" (given {', '.join(arguments)})" if arguments else ""
            raise BadInput(
                f"{self.name} fails on {places[0]}{given}: {first_line(error)}. "
                "Change the messages or task.system_prompt, or give another task.chat_template."
            ) from error
        return texts


def _in_parts(message: dict[str, Any]) -> dict[str, Any]:
    return message | {"content": [{"type": "text", "text": text_of(message)}]}


def _arguments_as_text(value: Any) -> Any:
    if not isinstance(value, dict):
        return list(map(_arguments_as_text, value)) if isinstance(value, list) else value
    as_json = functools.partial(json.dumps, ensure_ascii=False, default=str)
    return {k: as_json(v) if k == "arguments" else _arguments_as_text(v) for k, v in value.items()}


@functools.cache
def _variables(source: str) -> frozenset[str] | None:
    """What a template reads from outside. None if it does not compile, which rendering reports."""
    plain = re.sub(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}", "", source)  # transformers' own tag
    environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    try:
        return frozenset(jinja2.meta.find_undeclared_variables(environment.parse(plain)))
    except jinja2.TemplateSyntaxError:
        return None
