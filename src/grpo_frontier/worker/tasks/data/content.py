"""A cell's value as a prompt: text, or checked chat messages."""

import re
import unicodedata
from typing import Any

from grpo_frontier.rewards.cells import structured
from grpo_frontier.worker.tasks.data.cells import is_empty, unpacked, without_nulls
from grpo_frontier.worker.tasks.data.examples import BadRow, Chat, Content, as_chat, text_of
from grpo_frontier.worker.tasks.data.readers.record import shown

_LIKE_A_CHAT = re.compile(r"""\s*[\[{].*?["'](role|from)["']\s*:""", re.DOTALL)
_ROLES = {  # ShareGPT's names for them
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}


def to_content(value: Any, column: str, may_be_empty: bool = False) -> Content:
    """Text under `prompt` is a whole prompt, as in TRL. Other text is a user's message."""
    if is_empty(value):
        if may_be_empty:
            return as_chat("")
        raise BadRow(f"{column} is empty or missing")
    if (messages := to_messages(value)) is None:
        if not isinstance(value, str):
            raise BadRow(f"{column} must be text or a list of messages, not {shown(value)}")
        return from_text(value, is_whole=column == "prompt")
    while _ends_in_solution(messages, column):
        messages.pop()
    if not (asks_something(messages) or (may_be_empty and messages)):
        raise BadRow(f"{column} holds no message for the model to answer")
    return messages


def from_text(text: str, is_whole: bool) -> Content:
    return clean(text) if is_whole else as_chat(clean(text).strip())


def solution_in(value: Any, column: str) -> str | None:
    messages = to_messages(value) or []
    return text_of(messages[-1]) if _ends_in_solution(messages, column) else None


def _ends_in_solution(messages: Chat, column: str) -> bool:
    """Under `prompt`, a last assistant turn is no solution but a start to go on from."""
    return bool(column != "prompt" and messages and messages[-1]["role"] == "assistant")


def asks_something(messages: Chat) -> bool:
    return any(text_of(message).strip() for message in messages if message["role"] != "system")


def last_user_message(chat: Chat) -> dict[str, Any]:
    return next((message for message in reversed(chat) if message["role"] == "user"), chat[0])


def clean(text: str) -> str:
    if half := not text.isascii() and re.search(r"[\ud800-\udfff]", text):
        raise BadRow(f"the prompt holds {half[0]!r}, half of a character")
    return unicodedata.normalize("NFC", text)


def to_messages(value: Any) -> Chat | None:
    """None if the value is not meant as a chat."""
    if isinstance(value, str) and value.lstrip().startswith(("[{", "[\n")) and "role" in value:
        value = unpacked(value)  # even a broken one is no question
    elif isinstance(value, str) and _LIKE_A_CHAT.match(value):
        turns = _as_turns(structured(value))
        keys = set(turns[0]) if turns and isinstance(turns[0], dict) else set()
        value = turns if keys >= {"role", "content"} or keys >= {"from", "value"} else value
    if not (turns := _as_turns(value)):
        return None
    # A null `tool_calls` in the first message is Arrow's padding, which the calls then have too.
    if isinstance(turns[0], dict) and turns[0].get("tool_calls", ()) is None:
        turns = without_nulls(turns)
    return list(map(_message, turns))


def _as_turns(value: Any) -> list[Any]:
    """`datasets` stores a Sequence of mappings as a mapping of lists, and BFCL nests each round."""
    if isinstance(value, dict) and all(isinstance(v, list) for v in value.values()):
        return [dict(zip(value, turn, strict=True)) for turn in zip(*value.values(), strict=False)]
    turns = value if isinstance(value, list) else []
    first = turns[0] if turns and isinstance(turns[0], list) else []
    if not any(isinstance(message, dict) and "role" in message for message in first):
        return turns
    if len(turns) > 1:
        raise BadRow(f"the chat has {len(turns)} rounds, and a prompt can hold one")
    return first


def _message(item: Any) -> dict[str, Any]:
    # Parquet gives every message the keys of all the others, as nulls.
    message = {k: v for k, v in item.items() if v is not None} if isinstance(item, dict) else {}
    if "role" not in message and {"from", "value"} <= message.keys():
        message["role"], message["content"] = message.pop("from"), message.pop("value")
    if not isinstance(message.get("role"), str):
        raise BadRow(f'a message needs a "role" and a "content", unlike {shown(item)}')
    role = message["role"].strip().lower()
    content = message.get("content", "" if "tool_calls" in message else None)
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise BadRow(f"a message's content must be text, not {shown(content)}")
    if isinstance(calls := structured(message.get("tool_calls")), list):
        message["tool_calls"] = list(map(_call, calls))
    return message | {"role": _ROLES.get(role, role), "content": clean(content)}


def _call(call: Any) -> Any:
    """OpenAI's API gives a call's arguments as JSON text, which a template would encode again."""
    if not isinstance(call, dict):
        raise BadRow(f"a tool call must be a mapping, not {shown(call)}")
    if "function" in call:
        return call | {"function": _call(call["function"])}
    if isinstance(text := call.get("arguments"), str):
        return call | {"arguments": unpacked(text.strip() or "{}")}
    return call


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
