"""Completions that a model might write for a row: one with its answer, and one with a wrong one."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from grpo_frontier.rewards.answers import final_answer
from grpo_frontier.rewards.references import accepted
from grpo_frontier.spec import TaskSpec
from grpo_frontier.spec.task import BUILT_IN_REWARDS
from grpo_frontier.worker.tasks.data.examples import reference_of
from grpo_frontier.worker.tasks.scoring import begins_in_thought
from grpo_frontier.worker.types import Completion, Prompt

_BARE, _BOXED, _STATED = "%s", "The answer is \\boxed{%s}.", "Answer: %s"
_TAGGED = "<think>\nLet me see.\n</think>\n<answer>%s</answer>"
_LAST_NUMBER = re.compile(r"(?s).*(?<![\d.,^{eE+-])(\d)")  # its first digit; no exponent's


def forms(spec: TaskSpec) -> list[str]:
    """The ways to write an answer that these rewards may expect, the likeliest first."""
    if "r1_format" in spec.rewards:
        return [_TAGGED]
    usual = _STATED if "choice" in spec.rewards else _BARE if "exact" in spec.rewards else _BOXED
    if all(name in BUILT_IN_REWARDS for name in spec.rewards):
        return [usual]
    return list(dict.fromkeys([usual, _BARE, _BOXED, "#### %s", _STATED, _TAGGED]))


def right_answers(prompt: Prompt) -> list[str]:
    """Of a worked solution, only its result."""
    return [final_answer(text) or text for text in accepted(reference_of(prompt.columns))]


def wrong_answer(right: Sequence[str], others: Sequence[str]) -> str:
    """Another number or letter, or else another row's answer."""
    taken = {text.casefold() for text in right}
    return next(text for text in _near(right[0], others) if text.casefold() not in taken)


def _near(answer: str, others: Sequence[str]) -> Iterator[str]:
    if digit := _LAST_NUMBER.match(answer) or re.match(r"(?s).*?(\d)", answer):
        at = digit.start(1)
        for step in range(9):
            yield f"{answer[:at]}{(int(answer[at]) + step) % 9 + 1}{answer[at + 1 :]}"
    if len(answer) == 1 and answer in ascii_uppercase:
        yield from ascii_uppercase
    yield from (other for other in others if answer not in other)
    yield from ("something else", "nothing of the kind")


@dataclass(frozen=True)
class Writer:
    form: str
    tokenizer: Any

    def completion(self, prompt: Prompt, answer: str) -> Completion:
        """As if the model had written it and stopped."""
        text = (self.form % answer).encode(errors="replace").decode()
        if begins_in_thought(prompt, self.tokenizer):
            thought = "" if self.form == _TAGGED else "Let me see.\n</think>\n"
            text = thought + text.removeprefix("<think>\n")
        ids = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        ids += [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]
        return Completion(ids, [0.0] * len(ids), text, truncated=False)
