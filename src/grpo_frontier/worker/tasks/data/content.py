"""A cell's value as a prompt: text, or checked chat messages."""

import ast
import json
import unicodedata
from typing import Any

from grpo_frontier.worker.tasks.data.examples import BadRow, Content, as_chat, text_of
from grpo_frontier.worker.tasks.data.readers.record import check_limits, shown


def to_content(value: Any, column: str, where: str) -> Content:
    """Text under `prompt` is a whole prompt, as in TRL. Other text is a user's message."""
    if isinstance(value, str) and value.lstrip().startswith(("[{", "[\n")) and "role" in value:
        value = unpacked(value, where)
    if isinstance(value, str) and value.strip():
        text = _clean(value, where)
        return text if column == "prompt" else as_chat(text.strip())
    if isinstance(value, list) and value:
        messages = [_message(item, where) for item in value]
        # A last assistant turn is the solution. Under `prompt`, it is a start to go on from.
        while column != "prompt" and messages and messages[-1]["role"] == "assistant":
            messages.pop()
        if any(text_of(message).strip() for message in messages if message["role"] != "system"):
            return messages
        raise BadRow(f"{where}: {column} holds no message for the model to answer")
    if isinstance(value, str | list | None):
        raise BadRow(f"{where}: {column} is empty")
    raise BadRow(f"{where}: {column} must be text or a list of messages, not {shown(value)}")


def unpacked(text: str, where: str) -> Any:
    """A list or mapping that a table holds as text: JSON, or Python's notation as pandas writes."""
    for parse in (json.loads, ast.literal_eval):
        try:
            value = parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        check_limits(value, where)
        return value
    raise BadRow(f"{where}: {shown(text)} begins like JSON, but is not valid JSON")


def _message(item: Any, where: str) -> dict[str, Any]:
    if not isinstance(item, dict) or not isinstance(item.get("role"), str):
        raise BadRow(f'{where}: a message needs a "role" and a "content", unlike {shown(item)}')
    # Parquet gives every message the keys of all the others, as nulls.
    message = {key: value for key, value in item.items() if value is not None}
    message["role"] = message["role"].strip().lower()
    content = message.get("content", "" if "tool_calls" in message else None)
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise BadRow(f"{where}: a message's content must be text, not {shown(content)}")
    return message | {"content": _clean(content, where)}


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
