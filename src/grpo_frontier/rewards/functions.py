"""Each takes TRL's keywords and gives a float per completion, or None where it cannot judge."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from grpo_frontier.rewards.answers import final_answer, without_fonts
from grpo_frontier.rewards.letters import USUAL_CHOICE_COLUMNS, letters_meant, picked_letter
from grpo_frontier.rewards.numerals import same_value
from grpo_frontier.rewards.one_number import final_number, gives_one_number
from grpo_frontier.rewards.references import accepted
from grpo_frontier.rewards.rivals import has_rival

Text = str | Sequence[Mapping[str, Any]]  # plain text, or chat messages

_R1_TAG = re.compile(r"(</?(?:think|answer)>)")


def number(completions: Sequence[Text], answer: Sequence[Any], **given: Any) -> list[float | None]:
    """1 where the completion's final number is the answer's."""
    return _judge(completions, map(accepted, answer), given, _same_number)


def exact(completions: Sequence[Text], answer: Sequence[Any], **given: Any) -> list[float | None]:
    """1 where the completion's final answer is the answer's, but for the spacing between words."""
    # Text that reads as a list may also be meant as it stands, as a program's output is.
    texts = ([*accepted(one), *([one] if isinstance(one, str) else [])] for one in answer)
    return _judge(completions, texts, given, _same_text)


def math(completions: Sequence[Text], answer: Sequence[Any], **given: Any) -> list[float | None]:
    """1 where the completion's answer is mathematically equivalent to the reference."""
    from grpo_frontier.rewards.equivalence import equivalent

    return _judge(completions, map(accepted, answer), given, equivalent)


def choice(completions: Sequence[Text], answer: Sequence[Any], **given: Any) -> list[float | None]:
    """1 where the completion picks the answer's letter, and no other.

    With a `choices` column, the answer may also be an index from 0, or an option's text.
    """
    options = next(
        (given[name] for name in USUAL_CHOICE_COLUMNS if name in given), [None] * len(answer)
    )
    letters = (
        [
            letter
            for one in (wanted if isinstance(wanted, list | tuple) else [wanted])
            for letter in list(letters_meant(one, choices).values())[:1]
        ]
        for wanted, choices in zip(answer, options, strict=True)
    )
    return _judge(completions, letters, given, lambda text, letter: picked_letter(text) == letter)


def r1_format(completions: Sequence[Text], **_: Any) -> list[float | None]:
    """1 for `<think>…</think><answer>…</answer>`. The prompt may have supplied the first tag."""
    return [float(_has_r1_format(_text(completion))) for completion in completions]


def length_penalty(
    completion_ids: Sequence[Sequence[int]], *, max_new_tokens: int, free_tokens: int = 0, **_: Any
) -> list[float | None]:
    """0 up to `free_tokens`, then falling evenly to -1 at `max_new_tokens`."""
    span = max(max_new_tokens - free_tokens, 1)
    return [max(min(free_tokens - len(ids), 0) / span, -1.0) for ids in completion_ids]


def opens_thought(prompt: Text) -> bool:
    """Whether the completion begins inside a `<think>` that the prompt has opened."""
    if not isinstance(prompt, str) and prompt and prompt[-1].get("role") == "assistant":
        return "<think>" in _text(prompt).rpartition("</think>")[2]
    return isinstance(prompt, str) and prompt.rstrip().endswith("<think>")


def _judge(
    completions: Sequence[Text],
    answers: Iterable[list[str]],
    given: Mapping[str, Any],
    same: Callable[[str, str], bool | None],
) -> list[float | None]:
    rewards: list[float | None] = []
    prompts = given.get("prompts") or [""] * len(completions)
    for prompt, completion, right in zip(prompts, completions, answers, strict=True):
        text = ("<think>" if opens_thought(prompt) else "") + _text(completion)
        verdicts = {same(text, one) for one in dict.fromkeys(right)} - {None}
        rewards.append(float(True in verdicts and not has_rival(text)) if verdicts else None)
    return rewards


def _text(completion: Text) -> str:
    if isinstance(completion, str):
        return completion
    content = (completion[-1].get("content") if completion else None) or ""
    if isinstance(content, str):
        return content
    return "".join(part.get("text", "") for part in content)


def _same_number(text: str, answer: str) -> bool | None:
    if not gives_one_number(answer) or (wanted := final_number(answer)) is None:
        return None
    return (given := final_number(text)) is not None and same_value(given, wanted)


def _same_text(text: str, answer: str) -> bool | None:
    given, wanted = (
        unicodedata.normalize("NFC", without_fonts(final_answer(x))).split() for x in (text, answer)
    )
    return given == wanted if wanted else None


def _has_r1_format(text: str) -> bool:
    parts = _R1_TAG.split(text.strip().removeprefix("<think>"))
    if parts[1::2] != ["</think>", "<answer>", "</answer>"]:
        return False
    _, between, answer, after = (part.strip() for part in parts[::2])
    return bool(answer) and not between and not after
