"""Reading a model's turn with transformers' response parser, and checking that it lost nothing.

That parser passes over what it does not understand: a call with a damaged opening is left in the
message's text, and a damaged argument is left out of the call.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from grpo_frontier.errors import first_line
from grpo_frontier.worker.tasks.tools.functions import Malformed

Message = dict[str, Any]

_TAG = re.compile(r"<[^\s<>=]+[>=\s]|\[[A-Z_]+\]")
_UNREAD = "unread"  # a field for the text that a response template would discard


class TurnParser:
    def __init__(self, name: str, template: dict[str, Any], tokenizer: Any) -> None:
        fields = template.get("fields", {})
        if all({"open", "open_pattern"} & set(field) for field in fields.values()):
            template = {**template, "fields": {**fields, _UNREAD: {}}}
        self.name, self._template, self._tokenizer = name, template, tokenizer
        self._calls = fields.get("tool_calls", {})
        self._tags: list[str] = []
        self._usual: tuple[str, int] | None = None  # what is left over from the call it learns from

    def learn(self, prefix: str, call: str, answer: str, schemas: Any) -> Message:
        """Takes the tags of a call from one that the chat template wrote, beside an `answer`."""
        message = self.parse(prefix, call, schemas)
        self._tags = [tag for tag in _TAG.findall(call) if tag not in answer + message["content"]]
        return message

    def parse(self, prefix: str, text: str, schemas: Any) -> Message:
        """Raises `Malformed` unless all that looks like a call was read, just as it was written."""
        try:
            stream = self._tokenizer.get_response_parser(
                self._template, prefix=prefix, tools=schemas
            )
            events = stream.feed(text)
            message, last_events = stream.finalize()
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            cause = first_line(error.__cause__ or error)
            raise Malformed(f"The call could not be parsed: {cause}.") from None
        regions, calls = list(_regions(events + last_events)), []
        for place, (field, body, value) in enumerate(regions, 1):
            # A model may think about a call, but a thought that is never closed hides a real one.
            is_thought = field not in ("content", _UNREAD) and place < len(regions)
            if field == "tool_calls":
                calls += self._calls_in(body, value if isinstance(value, list) else [value], text)
            elif not is_thought and (self._has_tag(body) or _looks_like_a_call(body, schemas)):
                raise Malformed("The call could not be parsed: a tag is missing or misplaced.")
        message = {"role": "assistant", **message, "content": message.get("content", "").strip()}
        message.pop(_UNREAD, None)
        return message | ({"tool_calls": calls} if calls else {})

    def _has_tag(self, text: str) -> bool:
        return any(tag in text for tag in self._tags)

    def _calls_in(self, body: str, parsed: list[Any], turn: str) -> list[Message]:
        """No more text and keys may be left over from a call than from the chat template's own."""
        kind, options = self._calls.get("content"), self._calls.get("content_args", {})
        functions, text, keys, is_closed = list(map(_function, parsed)), "", 0, True
        if kind == "json":
            delimiters = options.get("string_delims", ())
            keys = _count_keys(body, delimiters) - _count_keys(json.dumps(functions), ())
        elif kind == "xml-inline":
            pattern = re.compile(options["tag_pattern"], re.DOTALL)
            pairs = [match["key"] + match["value"] for match in pattern.finditer(body)]
            text = re.sub(r"[\s,]", "", pattern.sub("", body))
            keys = len(pairs) - sum(len(f.get("arguments") or ()) for f in functions)
            # Without its closing tag, an argument takes in the next, and a call ends anywhere.
            tags = [tag for tag in _TAG.findall(turn) if tag in self._tags]
            is_closed = tags[-1:] == self._tags[-1:] and not any(map(self._has_tag, pairs))
        usual_text, usual_keys = self._usual = self._usual or (text, keys)
        if text != usual_text or keys > usual_keys * len(functions) or not is_closed:
            raise Malformed("The call could not be parsed: a tag or a key is missing or repeated.")
        kept = ({"name": f["name"], "arguments": f.get("arguments") or {}} for f in functions)
        return [{"type": "function", "function": function} for function in kept]


def _regions(events: list[dict[str, Any]]) -> Iterator[tuple[str, str, Any]]:
    """The field, the text and the value of each part of a turn, except blanks between parts."""
    body = ""
    for event in events:
        body += event.get("text", "")
        if event["type"] == "region_close":
            if body.strip() or event["field"] == "tool_calls":
                yield event["field"], body, event["value"]
            body = ""


def _function(call: Any) -> Message:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Malformed("A call needs the name of a tool.")
    labels = {"type"} if function.get("type") == "function" else set()
    labels |= {"id"} if isinstance(function.get("id"), str | int) else set()
    if others := set(function) - {"name", "arguments", *labels}:
        raise Malformed(f"A call has the keys name and arguments, not {min(others)}.")
    if not isinstance(function.get("arguments"), dict | None):
        raise Malformed("The arguments of a call must map their names to their values.")
    return function


def _count_keys(text: str, delimiters: Any) -> int:
    """In JSON, each has a colon that is outside every string."""
    strings = [f"{re.escape(start)}.*?{re.escape(end)}" for start, end in delimiters]
    return re.sub("|".join([*strings, r'"(?:\\.|[^"\\])*"']), "", text, flags=re.DOTALL).count(":")


def _looks_like_a_call(text: str, schemas: Any) -> bool:
    """In any common format, since a model may fall back on one that it was trained with."""
    functions = [schema["function"] for schema in schemas]
    tool = "|".join(re.escape(function["name"]) for function in functions)
    names = (name for function in functions for name in function["parameters"]["properties"])
    key = "|".join(["arguments", "parameters", *names])
    signs = (
        r"<[/|]?(tool_call|python_tag)|<(function|parameter)=|<arg_key>|to=functions\.",
        rf"(?m)^\s*(({tool})\(({key})=|Action: *({tool})\b)|<({tool})>\s*<({key})>",
        rf'\[({tool})\((({key})=|\))|\b({tool})[^\s"]{{0,8}}\{{"?({key})"?:',
        rf'"({tool})"\s*,\W*(arguments|parameters)|"({tool})"\s*,\s*"\w+"\s*:\s*\{{',
        rf'"(arguments|parameters|args|params)"\W*\{{\s*"({key})"',
        # An object that begins with a tool's name is a call, unless other data follows.
        rf'\{{\s*"name"\s*:\s*"({tool})"(?!\s*,\s*"(?!({key})")\w+"\s*:\s*[^\s{{])',
    )
    return any(re.search(sign, text.replace("'", '"')) for sign in signs)
