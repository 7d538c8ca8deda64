"""A cell's value as a prompt: text, or checked chat messages."""

import re
import unicodedata
from typing import Any

from grpo_frontier.worker.tasks.data.cells import structured, unpacked, without_nulls
from grpo_frontier.worker.tasks.data.examples import BadRow, Content, as_chat, text_of
from grpo_frontier.worker.tasks.data.readers.record import MAX_PROMPT_CHARACTERS, shown

_LIKE_A_CHAT = re.compile(r"""\s*[\[{].*?["'](role|from)["']\s*:""", re.DOTALL)
_ROLES = {  # ShareGPT's names for them
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function_response": "tool",
}


def to_content(
    value: Any, column: str, where: str, may_be_empty: bool = False
) -> tuple[Content, str | None]:
    """The prompt, and the solution that a chat ends with, if it does.

    Text under `prompt` is a whole prompt, as in TRL. Other text is a user's message.
    """
    if (messages := to_messages(value, where)) is None:
        if isinstance(value, str) and value.strip():
            return from_text(value, column == "prompt", where), None
        if isinstance(value, str | list | None):
            if may_be_empty:
                return as_chat(""), None
            raise BadRow(f"{where}: {column} is empty")
        raise BadRow(f"{where}: {column} must be text or a list of messages, not {shown(value)}")
    solution = None
    # A last assistant turn is the solution. Under `prompt`, it is a start to go on from.
    while column != "prompt" and messages and messages[-1]["role"] == "assistant":
        last = text_of(messages.pop())
        solution = solution or last
    if not (asks_something(messages) or (may_be_empty and messages)):
        raise BadRow(f"{where}: {column} holds no message for the model to answer")
    check_prompt_size(sum(len(text_of(message)) for message in messages), where)
    return messages, solution


def asks_something(messages: list[dict[str, Any]]) -> bool:
    return any(text_of(message).strip() for message in messages if message["role"] != "system")


def from_text(text: str, is_whole: bool, where: str) -> Content:
    check_prompt_size(len(text), where)
    text = _clean(text, where)
    return text if is_whole else as_chat(text.strip())


def to_messages(value: Any, where: str) -> list[dict[str, Any]] | None:
    """None if the value is not meant as a chat."""
    if isinstance(value, str) and value.lstrip().startswith(("[{", "[\n")) and "role" in value:
        value = unpacked(value, where)  # even a broken one is no question
    elif isinstance(value, str) and _LIKE_A_CHAT.match(value):
        found = _as_turns(structured(value, where), where)
        first = found[0] if isinstance(found, list) and found else None
        keys = set(first) if isinstance(first, dict) else set()
        value = found if keys >= {"role", "content"} or keys >= {"from", "value"} else value
    if not (isinstance(turns := _as_turns(value, where), list) and turns):
        return None
    # A null `tool_calls` in the first message is Arrow's padding, which the calls then have too.
    if isinstance(turns[0], dict) and turns[0].get("tool_calls", ()) is None:
        turns = without_nulls(turns)
    return [_message(item, where) for item in turns]


def _as_turns(value: Any, where: str) -> Any:
    """`datasets` stores a Sequence of mappings as a mapping of lists, and BFCL nests each round."""
    if isinstance(value, list) and value and _is_round(value[0]):
        if len(value) > 1:
            raise BadRow(f"{where}: the chat has {len(value)} rounds, and a prompt can hold one")
        return value[0]
    if isinstance(value, dict) and value and all(isinstance(v, list) for v in value.values()):
        return [dict(zip(value, turn, strict=True)) for turn in zip(*value.values(), strict=False)]
    return value


def _is_round(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(m, dict) and "role" in m for m in value)


def check_prompt_size(size: int, where: str) -> None:
    if size > MAX_PROMPT_CHARACTERS:
        raise BadRow(
            f"{where}: the prompt is over the limit of {MAX_PROMPT_CHARACTERS:,} characters"
        )


def _message(item: Any, where: str) -> dict[str, Any]:
    # Parquet gives every message the keys of all the others, as nulls.
    message = {k: v for k, v in item.items() if v is not None} if isinstance(item, dict) else {}
    if "role" not in message and {"from", "value"} <= message.keys():
        message["role"], message["content"] = message.pop("from"), message.pop("value")
    if not isinstance(message.get("role"), str):
        raise BadRow(f'{where}: a message needs a "role" and a "content", unlike {shown(item)}')
    role = message["role"].strip().lower()
    content = message.get("content", "" if "tool_calls" in message else None)
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise BadRow(f"{where}: a message's content must be text, not {shown(content)}")
    if isinstance(calls := structured(message.get("tool_calls"), where), list):
        message["tool_calls"] = [_call(call, where) for call in calls]
    return message | {"role": _ROLES.get(role, role), "content": _clean(content, where)}


def _call(call: Any, where: str) -> Any:
    """OpenAI's API gives a call's arguments as JSON text, which a template would encode again."""
    if not isinstance(call, dict):
        raise BadRow(f"{where}: a tool call must be a mapping, not {shown(call)}")
    if "function" in call:
        return call | {"function": _call(call["function"], where)}
    if isinstance(text := call.get("arguments"), str):
        return call | {"arguments": unpacked(text.strip() or "{}", where)}
    return call


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _clean(text: str, where: str) -> str:
    if text.isascii():
        return text
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = text[error.start]
        raise BadRow(f"{where}: the prompt holds {half!r}, half of a character") from None
    return unicodedata.normalize("NFC", text)
