"""Calls and their results as the chat template writes them."""

from collections.abc import Mapping
from contextlib import suppress
from os.path import commonprefix
from typing import Any

from grpo_frontier.errors import BadInput
from grpo_frontier.worker.tasks.data.chat_template import BUILT_IN, ChatTemplate
from grpo_frontier.worker.tasks.data.examples import Chat, as_chat
from grpo_frontier.worker.tasks.data.readers.record import shown
from grpo_frontier.worker.tasks.tools.calculator import calculator
from grpo_frontier.worker.tasks.tools.formats import FORMATS
from grpo_frontier.worker.tasks.tools.functions import Malformed, schemas_of
from grpo_frontier.worker.tasks.tools.parser import Message, TurnParser
from grpo_frontier.worker.types import Completion

Arguments = Mapping[str, Any]  # for the chat template, with the schemas under `tools`

_WHERE = "a chat with a tool call"
_QUESTION = as_chat("a question")
_MARK = "last argument"  # by which the end of a call is found in a rendered chat
# A careless response template strips this text's first space, or ends the call at its bracket.
_PROBE_TEXT = f" f(x), g(y) {_MARK}"
_PROBE_NAME, _PROBE_TOOLS = "calculator", schemas_of({"calculator": calculator})
_PROBE_ARGUMENTS = {"digits": "all", "expression": _PROBE_TEXT}
_FIX = (
    "Give a task.chat_template that handles tools. For a model that uses ChatML, as SmolLM2 does, "
    f"task.chat_template={BUILT_IN} is built in."
)


class ToolChat:
    def __init__(self, template: ChatTemplate, tokenizer: Any) -> None:
        """Refuses a template that leaves out the schemas, the calls or their results."""
        self._template, self._tokenizer = template, tokenizer
        self._added = tokenizer.added_tokens_decoder
        self._special = {i for i, token in self._added.items() if token.special}
        if not template.exists:
            raise BadInput(f"The model has no chat template, which tools need. {_FIX}")
        arguments = {"tools": _PROBE_TOOLS}
        prompt = template.text(_QUESTION, arguments, _WHERE, goes_on=True)
        if _PROBE_NAME not in prompt:
            raise BadInput(f"{template.name} ignores tools: it never lists them. {_FIX}")
        output = {"role": "tool", "name": _PROBE_NAME, "content": "what it returned"}
        called, answered = _exchange([output])
        written = template.text(called, arguments, _WHERE, goes_on=False)
        whole = template.text(answered, arguments, _WHERE, goes_on=True)
        if _MARK not in written or _MARK not in whole:
            raise BadInput(f"{template.name} leaves out a message's tool_calls. {_FIX}")
        if output["content"] not in whole.partition(_MARK)[2]:
            raise BadInput(f"{template.name} leaves out what a tool returns. {_FIX}")
        chat = [*_QUESTION, {"role": "assistant", "content": "an answer"}]
        answer = template.text(chat, arguments, _WHERE, goes_on=False)
        self.parser = self._parser_for(prompt, written, answer)

    def parse(self, context: list[int], turn: Completion, arguments: Arguments) -> Message:
        """A turn as an assistant's message. Raises `Malformed` if a call in it cannot be read.

        The turn's text will not do: it lacks end tokens, and gpt-oss closes a thought with one.
        """
        ids, decode = list(turn.ids), self._tokenizer.decode
        while ids and ids[-1] in self._added and not turn.text.endswith(decode(ids[-1:])):
            ids.pop()
        text = decode(ids, clean_up_tokenization_spaces=False)
        return self.parser.parse(decode(context), text, arguments["tools"])

    def reply(self, outputs: Chat, last_id: int, arguments: Arguments) -> list[int]:
        """What comes between a turn that ended in `last_id` and the next one.

        It is cut from a stand-in chat, since a template may rewrite the real one's earlier turns.
        """
        called, answered = _exchange(outputs)
        arguments = {**arguments, "tools": _PROBE_TOOLS}  # real ones may spell control tokens
        closing = self._template.text(called, arguments, _WHERE, goes_on=False).partition(_MARK)[2]
        head, _, rest = self._template.text(answered, arguments, _WHERE, True).partition(_MARK)
        own = head + _MARK + commonprefix([closing, rest]).rstrip()  # noqa: RUF071
        own_ids = self._tokenizer.encode(own, add_special_tokens=False, verbose=False)
        ids = self._template.ids(answered, arguments, _WHERE)[len(own_ids) :]
        if ids[:1] == [last_id]:  # as in GLM, where a model stops on the token that opens a result
            return ids[1:]
        if own_ids[-1] in self._special and last_id not in self._special:
            return [own_ids[-1], *ids]  # rollout.stop ended the turn before its closing token
        return ids

    def _parser_for(self, prompt: str, written: str, answer: str) -> TurnParser:
        """`written` is the chat of `prompt` and a turn with a call; `answer` has one without."""
        question = _QUESTION[0]["content"]
        turn, answer = written.partition(question)[2], answer.partition(question)[2]
        opening = commonprefix([turn, prompt.partition(question)[2]])  # noqa: RUF071
        if opening.count("<") > opening.count(">"):  # they part inside a tag
            opening = opening[: opening.rindex("<")]
        call = turn[len(opening) :].rstrip().removesuffix(self._tokenizer.eos_token or "")
        prefix = written[: -len(turn)] + opening
        own = getattr(self._tokenizer, "response_template", None)
        formats = ({"the tokenizer's": own} if own else {}) | FORMATS
        for text in (_PROBE_TEXT, _PROBE_TEXT.strip()):  # one that strips is the last resort
            expected = {"name": _PROBE_NAME, "arguments": _PROBE_ARGUMENTS | {"expression": text}}
            for name, response_template in formats.items():
                parser = TurnParser(name, response_template, self._tokenizer)
                with suppress(Malformed):
                    calls = parser.learn(prefix, call, answer, _PROBE_TOOLS).get("tool_calls", [])
                    if [one["function"] for one in calls] == [expected]:
                        return parser
        raise BadInput(
            f"{self._template.name} writes a call as {shown(call.strip())}, which is none of the "
            f"formats that can be parsed ({', '.join(FORMATS)}). Add a response_template for it "
            "to the model's tokenizer_config.json, or give another task.chat_template."
        )


def _exchange(outputs: Chat) -> tuple[Chat, Chat]:
    """A chat up to a turn with these calls, and the same with their results."""
    calls, results = [], []
    for number, output in enumerate(outputs, 1):
        call_id = f"call{number:05}"  # Mistral's templates insist on nine characters
        arguments = _PROBE_ARGUMENTS if number == len(outputs) else {}
        function = {"name": output["name"], "arguments": arguments}
        calls.append({"id": call_id, "type": "function", "function": function})
        results.append({**output, "tool_call_id": call_id})
    called = [*_QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}]
    return called, [*called, *results]
