"""From text or chat messages to exactly the token ids that the model sees."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from grpo_frontier.errors import BadInput
from grpo_frontier.spec import TaskSpec
from grpo_frontier.worker.tasks.data.examples import Content, Example, as_chat, text_of
from grpo_frontier.worker.tasks.data.readers.record import first_line, shown
from grpo_frontier.worker.types import Prompt

_PROBE = "a question"
_USUAL_ROLES = ("user", "assistant", "tool")  # templates may rightly rewrite these messages


class PromptEncoder:
    def __init__(self, spec: TaskSpec, tokenizer: Any) -> None:
        self._spec = spec
        self._tokenizer = tokenizer
        self._vocab_size = getattr(tokenizer, "model_vocab_size", len(tokenizer))
        self._start = _start_ids(tokenizer)
        self._template = _read_template(spec.chat_template) if spec.chat_template else None
        self._has_template = bool(self._template or tokenizer.chat_template)
        if self._template and _PROBE not in self._render([as_chat(_PROBE)], ["one message"])[0]:
            raise BadInput(
                "task.chat_template leaves the user's message out of the prompt. "
                "It must print each of `messages`, as in {{ messages[-1].content }}."
            )

    def encode(self, examples: Sequence[Example]) -> list[Prompt]:
        contents = [self._content(example.content) for example in examples]
        texts = self._render(contents, [example.where for example in examples])
        encoded = self._tokenizer(
            texts, add_special_tokens=False, return_attention_mask=False, verbose=False
        )
        prompts = []
        for example, content, ids in zip(examples, contents, encoded["input_ids"], strict=True):
            if not ids:
                raise BadInput(f"{example.where}: the prompt has no tokens. Fix or remove the row.")
            if ids[: len(self._start)] != self._start:
                ids = self._start + ids
            self._check_embedded(ids, example.where)
            prompts.append(Prompt(ids, content, example.columns))
        return prompts

    def _check_embedded(self, ids: list[int], where: str) -> None:
        if max(ids) >= self._vocab_size:
            token = self._tokenizer.convert_ids_to_tokens(max(ids))
            raise BadInput(
                f"{where}: the prompt has the token {shown(token)}, which the tokenizer knows but "
                "the model has no embedding for. Remove it from the prompt."
            )

    def _content(self, content: Content) -> Content:
        spec = self._spec
        wants_chat = spec.prompt_format == "chat" or spec.system_prompt or spec.chat_template
        if isinstance(content, str):
            if not wants_chat:
                return content
            content = as_chat(content)
        if spec.system_prompt:
            rest = content[1:] if content[0]["role"] == "system" else content
            content = [{"role": "system", "content": spec.system_prompt}, *rest]
        return "\n\n".join(map(text_of, content)) if spec.prompt_format == "text" else content

    def _render(self, contents: Sequence[Content], places: Sequence[str]) -> list[str]:
        """Rows of one kind go through the template together, which is faster."""
        texts: list[str] = []
        for kind, rows in itertools.groupby(contents, _kind):
            run: list[Any] = list(rows)
            if kind == "text":
                texts += run
            elif self._has_template:
                where = places[len(texts) : len(texts) + len(run)]
                texts += self._apply_template(run, where, prefilled=kind == "prefilled")
            else:
                end = "" if kind == "prefilled" else "\n"
                texts += ["\n\n".join(map(text_of, chat)) + end for chat in run]
        return texts

    def _apply_template(
        self, chats: Sequence[list[dict[str, Any]]], places: Sequence[str], prefilled: bool
    ) -> list[str]:
        try:
            texts: list[str] = self._tokenizer.apply_chat_template(
                chats,
                chat_template=self._template,
                tokenize=False,
                add_generation_prompt=not prefilled,
                continue_final_message=prefilled,
            )
        except Exception as error:  # a template is a program, and can raise anything
            for chat, where in zip(chats, places, strict=True) if len(chats) > 1 else ():
                self._apply_template([chat], [where], prefilled)  # raises for the row at fault
            name = "task.chat_template" if self._template else "The model's chat template"
            raise BadInput(
                f"{name} fails on {places[0]}: {first_line(error)}. "
                "Change the messages or task.system_prompt, or give another task.chat_template."
            ) from error
        for chat, text, where in zip(chats, texts, places, strict=True):
            for message in chat:  # many templates pass over a role they do not know, in silence
                if message["role"] not in _USUAL_ROLES and text_of(message).strip() not in text:
                    raise BadInput(
                        f"{where}: the chat template leaves out the message with the role "
                        f"{shown(message['role'])}. Change the role, or give another "
                        "task.chat_template."
                    )
        return texts


def _kind(content: Content) -> str:
    if isinstance(content, str):
        return "text"
    return "prefilled" if content[-1]["role"] == "assistant" else "chat"


def _start_ids(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before a text. What it puts after one would end the prompt."""
    bare = tokenizer.encode(_PROBE, add_special_tokens=False)
    full = tokenizer.encode(_PROBE)
    return next((full[:i] for i in range(len(full)) if full[i : i + len(bare)] == bare), [])


def _read_template(value: str) -> str:
    if "{{" in value or "{%" in value:
        return value
    try:
        return Path(os.path.expanduser(value)).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise BadInput(
            f"Cannot read task.chat_template={value}: {cause}. Give Jinja text, or a file of it."
        ) from None
