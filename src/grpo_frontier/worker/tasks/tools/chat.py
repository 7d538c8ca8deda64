"""Calls and their results as the chat template writes them."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from grpo_frontier.errors import BadInput
from grpo_frontier.rewards.functions import opens_thought
from grpo_frontier.worker.tasks.data.chat_template import BUILT_IN, Chat, ChatTemplate
from grpo_frontier.worker.tasks.data.examples import as_chat
from grpo_frontier.worker.tasks.data.readers.record import first_line, shown
from grpo_frontier.worker.tasks.tools.formats import FORMATS, CallFormat
from grpo_frontier.worker.tasks.tools.functions import Malformed

Arguments = Mapping[str, Any]  # for the chat template, with the schemas under `tools`

_WHERE = "a chat with a tool call"
_QUESTION = as_chat("a question")
_MARK = "last argument"  # by which the end of a call is found in a rendered chat
_PROBE_NAME, _PROBE_ARGUMENTS = "probe_tool", {"count": 3, "text": _MARK}
_PROBE_SCHEMA = {
    "type": "function",
    "function": {
        "name": _PROBE_NAME,
        "description": "A tool.",
        "parameters": {
            "type": "object",
            "properties": {
                "count": {"type": "integer", "description": "A number."},
                "text": {"type": "string", "description": "A text."},
            },
            "required": ["count", "text"],
        },
    },
}
_FIX = (
    "Give a task.chat_template that handles tools. For a model that uses ChatML, as SmolLM2 does, "
    f"task.chat_template={BUILT_IN} is built in."
)
_CONTEXT_END = 16  # tokens that hold a last `<think>`, even if each is a byte


@dataclass(frozen=True)
class Output:
    """Of one call."""

    name: str
    content: str


class ToolChat:
    def __init__(self, template: ChatTemplate, tokenizer: Any) -> None:
        """Refuses a template that leaves out the schemas, the calls or their results."""
        self._template, self._tokenizer = template, tokenizer
        self._special = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        if not template.exists:
            raise BadInput(f"The model has no chat template, which tools need. {_FIX}")
        arguments = {"tools": [_PROBE_SCHEMA]}
        prompt = template.text(_QUESTION, arguments, _WHERE, goes_on=True)
        if _PROBE_NAME not in prompt:
            raise BadInput(f"{template.name} ignores tools: it never lists them. {_FIX}")
        output = Output(_PROBE_NAME, "what it returned")
        called, answered = _exchange([output])
        written = template.text(called, arguments, _WHERE, goes_on=False)
        whole = template.text(answered, arguments, _WHERE, goes_on=True)
        if _MARK not in written or _MARK not in whole:
            raise BadInput(f"{template.name} leaves out a message's tool_calls. {_FIX}")
        if output.content not in whole.partition(_MARK)[2]:
            raise BadInput(f"{template.name} leaves out what a tool returns. {_FIX}")
        self.format = self._format_of(prompt, written)

    def parse(self, context: list[int], text: str, arguments: Arguments) -> dict[str, Any]:
        """A turn as an assistant's message. Raises `Malformed` if a call in it cannot be read."""
        if self.format in FORMATS:
            is_thinking = opens_thought(self._tokenizer.decode(context[-_CONTEXT_END:]))
            prefix = "<think>" if is_thinking else ""
        else:
            prefix = self._tokenizer.decode(context)
        return self._parse(self.format, prefix, text, arguments["tools"])

    def reply(self, outputs: Sequence[Output], last_id: int, arguments: Arguments) -> list[int]:
        """What comes between a turn that ended in `last_id` and the next one.

        It is cut from a stand-in chat, since a template may rewrite the real one's earlier turns.
        """
        called, answered = _exchange(outputs)
        arguments = {**arguments, "tools": [_PROBE_SCHEMA]}  # real ones may spell control tokens
        closing = self._template.text(called, arguments, _WHERE, goes_on=False).partition(_MARK)[2]
        head, _, rest = self._template.text(answered, arguments, _WHERE, True).partition(_MARK)
        own = head + _MARK + _shared_start(closing, rest).rstrip()
        own_ids = self._tokenizer.encode(own, add_special_tokens=False, verbose=False)
        ids = self._template.ids(answered, arguments, _WHERE)[len(own_ids) :]
        if ids[:1] == [last_id]:  # as in GLM, where a model stops on the token that opens a result
            return ids[1:]
        if own_ids[-1] in self._special and last_id not in self._special:
            return [own_ids[-1], *ids]  # rollout.stop ended the turn before its closing token
        return ids

    def _format_of(self, prompt: str, written: str) -> CallFormat:
        """`written` is the chat of `prompt`, and a turn with a call."""
        turn = written.partition(_QUESTION[0]["content"])[2]
        opening = _shared_start(turn, prompt.partition(_QUESTION[0]["content"])[2])
        if opening.count("<") > opening.count(">"):  # they part inside a tag
            opening = opening[: opening.rindex("<")]
        call = turn[len(opening) :].rstrip().removesuffix(self._tokenizer.eos_token or "")
        own = getattr(self._tokenizer, "response_template", None)
        expected = [{"name": _PROBE_NAME, "arguments": _PROBE_ARGUMENTS}]
        for candidate in (*([CallFormat("the tokenizer's", own)] if own else []), *FORMATS):
            prefix = "" if candidate in FORMATS else written[: -len(turn)] + opening
            with suppress(Malformed):
                message = self._parse(candidate, prefix, call, [_PROBE_SCHEMA])
                if [one["function"] for one in message.get("tool_calls", [])] == expected:
                    return candidate
        raise BadInput(
            f"{self._template.name} writes a call as {shown(call.strip())}, which is none of the "
            f"formats that can be parsed ({', '.join(known.name for known in FORMATS)}). Add a "
            "response_template for it to the model's tokenizer_config.json, or give another "
            "task.chat_template."
        )

    def _parse(self, form: CallFormat, prefix: str, text: str, schemas: Any) -> dict[str, Any]:
        try:
            message = self._tokenizer.parse_response(
                text, form.template, prefix=prefix, tools=schemas
            )
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            cause = first_line(error.__cause__ or error)
            raise Malformed(f"The call could not be parsed: {cause}.") from None
        message = {"role": "assistant", **message, "content": message.get("content", "").strip()}
        if form.sign and form.sign in message["content"]:
            raise Malformed("The call could not be parsed.")
        if calls := message.get("tool_calls"):
            message["tool_calls"] = list(map(_checked, calls))
        return message


def _shared_start(one: str, other: str) -> str:
    same = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    return "".join(character for character, _ in same)


def _checked(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Malformed("A call needs the name of a tool.")
    if not isinstance(arguments := function.get("arguments") or {}, dict):
        raise Malformed("The arguments of a call must map their names to their values.")
    return {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _exchange(outputs: Sequence[Output]) -> tuple[Chat, Chat]:
    """A chat up to a turn with these calls, and the same with their results."""
    calls, results = [], []
    for number, output in enumerate(outputs, 1):
        call_id = f"call{number:05}"  # Mistral's templates insist on nine characters
        arguments = _PROBE_ARGUMENTS if number == len(outputs) else {}
        function = {"name": output.name, "arguments": arguments}
        calls.append({"id": call_id, "type": "function", "function": function})
        results.append({"role": "tool", "tool_call_id": call_id, **vars(output)})
    called = [*_QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}]
    return called, [*called, *results]
