"""From text or chat messages to exactly the token ids that the model sees."""

import itertools
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from grpo_frontier.spec import TaskSpec
from grpo_frontier.worker.tasks.data.chat_template import ChatTemplate
from grpo_frontier.worker.tasks.data.examples import BadRow, Content, Example, as_chat, text_of
from grpo_frontier.worker.tasks.data.readers.record import shown
from grpo_frontier.worker.types import Prompt

DATE_FACT = "task.date"
_PROBE = "a question"


class PromptEncoder:
    def __init__(self, spec: TaskSpec, tokenizer: Any, date: datetime) -> None:
        """`date`: what a chat template that asks for the time is told."""
        self._spec = spec
        self._tokenizer = tokenizer
        self._date = date
        self._vocab_size = getattr(tokenizer, "model_vocab_size", len(tokenizer))
        self._start = _start_ids(tokenizer)
        self.template = ChatTemplate(spec, tokenizer, date)
        self._first_replaced: str | None = None

    @property
    def notices(self) -> list[str]:
        """About the rows encoded so far."""
        notices = list(self.template.notices.values())
        if where := self._first_replaced:
            notices.append(
                f"task.system_prompt replaces the rows' own system messages, from {where}."
            )
        return notices

    @property
    def facts(self) -> Mapping[str, Any]:
        printed = self.template.prints_date
        return {DATE_FACT: self._date.isoformat(timespec="seconds")} if printed else {}

    def encode(self, examples: Sequence[Example]) -> list[Prompt | BadRow]:
        contents = [self._content(example) for example in examples]
        encoded = self._tokenizer(
            self._render(contents, examples),
            add_special_tokens=False,
            return_attention_mask=False,
            verbose=False,
        )
        return list(map(self._prompt, examples, contents, encoded["input_ids"]))

    def extended(self, prompt: Prompt, text: str, where: str) -> Prompt | BadRow:
        """A chat with more text at the end of its last message."""
        assert not isinstance(prompt.content, str)
        *earlier, last = prompt.content
        content = [*earlier, last | {"content": text_of(last) + text}]
        example = Example(content, prompt.columns, where, prompt.template_arguments)
        (rendered,) = self._render([content], [example])
        ids = self._tokenizer.encode(rendered, add_special_tokens=False, verbose=False)
        return self._prompt(example, content, ids)

    def _prompt(self, example: Example, content: Content, ids: list[int]) -> Prompt | BadRow:
        if not ids:
            return BadRow(f"{example.where}: the prompt has no tokens")
        if ids[: len(self._start)] != self._start:
            ids = self._start + ids
        if max(ids) >= self._vocab_size:
            token = self._tokenizer.convert_ids_to_tokens(max(ids))
            return BadRow(
                f"{example.where}: the prompt has the token {shown(token)}, which the tokenizer "
                "knows but the model has no embedding for"
            )
        return Prompt(ids, content, example.columns, example.template_arguments)

    def _content(self, example: Example) -> Content:
        spec, content = self._spec, example.content
        wants_chat = spec.prompt_format == "chat" or spec.system_prompt or spec.chat_template
        if isinstance(content, str):
            if not (wants_chat or spec.has_tools):
                return content
            content = as_chat(content)
        if spec.system_prompt:
            if content[0]["role"] == "system":
                self._first_replaced, content = self._first_replaced or example.where, content[1:]
            content = [{"role": "system", "content": spec.system_prompt}, *content]
        return "\n\n".join(map(text_of, content)) if spec.prompt_format == "text" else content

    def _render(self, contents: Sequence[Content], examples: Sequence[Example]) -> list[str]:
        """Rows of one kind go through the template together, which is faster."""
        texts: list[str] = []
        for (kind, _), rows in itertools.groupby(zip(contents, examples, strict=True), _kind):
            run: Any
            run, sources = zip(*rows, strict=True)
            arguments = sources[0].template_arguments
            if kind != "text" and self.template.exists:
                texts += self.template.render(run, [row.where for row in sources], arguments)
                continue
            self.template.note_not_applied(arguments, sources[0].where)
            end = "" if kind == "prefilled" else "\n"
            texts += run if kind == "text" else ["\n\n".join(map(text_of, c)) + end for c in run]
        return texts


def _kind(row: tuple[Content, Example]) -> tuple[str, str]:
    content, example = row
    arguments = repr(example.template_arguments)  # 0 equals False, but not to a template
    if isinstance(content, str):
        return "text", arguments
    return "prefilled" if content[-1]["role"] == "assistant" else "chat", arguments


def _start_ids(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before a text. What it puts after one would end the prompt."""
    bare = tokenizer.encode(_PROBE, add_special_tokens=False)
    full = tokenizer.encode(_PROBE)
    return next((full[:i] for i in range(len(full)) if full[i : i + len(bare)] == bare), [])
