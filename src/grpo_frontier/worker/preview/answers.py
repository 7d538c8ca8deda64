"""Completions that a model might write for a row: one with its answer, and one with a wrong one."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from grpo_frontier.rewards.answers import final_answer
from grpo_frontier.rewards.references import accepted
from grpo_frontier.spec import TaskSpec
from grpo_frontier.spec.task import BUILT_IN_REWARDS, GYM
from grpo_frontier.worker.tasks.data.examples import reference_of
from grpo_frontier.worker.tasks.data.readers.record import shown
from grpo_frontier.worker.tasks.scoring import begins_in_thought
from grpo_frontier.worker.types import Completion, Prompt

_BARE, _BOXED, _STATED = "%s", "The answer is \\boxed{%s}.", "Answer: %s"
_TAGGED = "<think>\nLet me see.\n</think>\n<answer>%s</answer>"
_LETTERS = re.compile(r"[A-Z](?:, [A-Z])*")
_LAST_NUMBER = re.compile(r"(?s).*(?<![\d.,^{eE+-])(\d)")  # its first digit; no exponent's


def writers(spec: TaskSpec, tokenizer: Any) -> list["Writer"]:
    """The ways to write an answer that these rewards may expect, the likeliest first."""
    is_bare = {"exact", "characters"} & set(spec.rewards)
    usual = _STATED if "choice" in spec.rewards else _BARE if is_bare else _BOXED
    forms = [usual, _BARE, _BOXED, "#### %s", _STATED, _TAGGED]
    json_forms = [_BARE, "```json\n%s\n```", _TAGGED, _BOXED]
    if {"r1_format", GYM} & set(spec.rewards):
        forms = json_forms = [_TAGGED]
    if all(name in BUILT_IN_REWARDS for name in spec.rewards):
        forms, json_forms = forms[:1], []
    plain = [Writer(form, tokenizer, "choice" in spec.rewards) for form in dict.fromkeys(forms)]
    return plain + [Writer(form, tokenizer, as_json=True) for form in json_forms]


def wrong_answer(right: Sequence[str], others: Sequence[str]) -> str:
    """Another number or letter, or else another row's answer."""
    taken = {text.casefold() for text in right}
    return next(text for text in _near(right[0], others) if text.casefold() not in taken)


def _near(answer: str, others: Sequence[str]) -> Iterator[str]:
    if digit := _LAST_NUMBER.match(answer) or re.match(r"(?s).*?(\d)", answer):
        at = digit.start(1)
        for step in range(9):
            yield f"{answer[:at]}{(int(answer[at]) + step) % 9 + 1}{answer[at + 1 :]}"
    if _LETTERS.fullmatch(answer):
        yield from ascii_uppercase
    yield from (other for other in others if answer not in other)
    yield from ("something else", "nothing of the kind")


@dataclass(frozen=True)
class Writer:
    form: str
    tokenizer: Any
    joins_letters: bool = False  # to `choice`, a list of letters means all of them
    as_json: bool = False

    def __str__(self) -> str:
        return shown(self.form % ("JSON" if self.as_json else "ANSWER"))

    def right_answers(self, prompt: Prompt) -> list[str]:
        """Of a worked solution, only its result."""
        answer = reference_of(prompt.columns)
        if answer is not None and (self.as_json or isinstance(answer, dict)):
            return [json.dumps(answer, ensure_ascii=False, default=str)]
        texts = [final_answer(text) or text for text in accepted(answer)]
        are_letters = self.joins_letters and _LETTERS.fullmatch(", ".join(texts))
        return [", ".join(texts)] if are_letters else texts

    def completion(self, prompt: Prompt, answer: str) -> Completion:
        """As if the model had written it and stopped."""
        text = (self.form % answer).encode(errors="replace").decode()
        if begins_in_thought(prompt, self.tokenizer):
            thought = "" if self.form == _TAGGED else "Let me see.\n</think>\n"
            text = thought + text.removeprefix("<think>\n")
        ids = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        ids += [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]
        return Completion(ids, [0.0] * len(ids), text, truncated=False)
