"""Prompts with their columns, before a tokenizer has seen them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from grpo_frontier.errors import BadInput

Chat = list[dict[str, Any]]
Content = str | Chat

# Among a row's columns: its answer as the built-in rewards read it, where `answer` is not that.
REFERENCE = "__reference__"


@dataclass(frozen=True, slots=True)
class Example:
    content: Content
    columns: Mapping[str, Any]
    where: str  # for messages, as in "train.csv, line 3"
    template_arguments: Mapping[str, Any] = field(default_factory=dict)  # the row's own
    words: str | None = None  # what tells it from other prompts, where that is not all of `content`
    size: int = 0  # of the whole row, in characters


@dataclass(frozen=True)
class Examples:
    """Both are read once, lazily. `notices` is complete when they have been."""

    train: Iterable[Example]
    held_out: Iterable[Example] | None  # None: hold some of `train` out
    notices: list[str] = field(default_factory=list)


def as_chat(text: str) -> Chat:
    return [{"role": "user", "content": text}]


def reference_of(columns: Mapping[str, Any]) -> Any:
    return columns.get(REFERENCE, columns.get("answer"))


class BadRow(BadInput):
    """A fault in one row, which `task.skip_bad_rows` may leave out."""


@dataclass
class BadRows:
    """Refuses the first bad row, or else counts those that are left out."""

    skip: bool
    count: int = 0
    first: str = ""

    def add(self, fault: str) -> None:
        if not self.skip:
            raise BadInput(
                f"{fault}. Fix the row, or set task.skip_bad_rows=true to leave such rows out."
            ) from None
        self.count, self.first = self.count + 1, self.first or fault

    def none_left(self, source: str) -> BadInput:
        cause = f" that can be used. The first: {self.first}" if self.count else ""
        return BadInput(f"{source} has no rows{cause}. Give data with at least one prompt.")

    def notices(self, kept: int) -> list[str]:
        share = f"{self.count:,} of {kept + self.count:,}"
        return [f"Left out {share} rows as bad. The first: {self.first}."] if self.count else []


def text_of(message: Mapping[str, Any]) -> str:
    return str(message["content"])


def all_text(content: Content) -> str:
    return content if isinstance(content, str) else " ".join(map(text_of, content))
