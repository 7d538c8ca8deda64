"""Prompts with their columns, before a tokenizer has seen them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

Content = str | list[dict[str, Any]]  # text, or chat messages


@dataclass(frozen=True, slots=True)
class Example:
    content: Content
    columns: Mapping[str, Any]
    where: str  # for messages, as in "train.csv, line 3"


@dataclass(frozen=True)
class Examples:
    """Both are read once, lazily. `notices` is complete when they have been."""

    train: Iterable[Example]
    held_out: Iterable[Example] | None  # None: hold some of `train` out
    notices: list[str] = field(default_factory=list)


def as_chat(text: str) -> list[dict[str, Any]]:
    return [{"role": "user", "content": text}]


def text_of(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)
