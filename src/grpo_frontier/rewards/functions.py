"""Each takes TRL's keywords and gives a float per completion, or None where it cannot judge."""

import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

from grpo_frontier.rewards.answers import final_answer, final_number

Text = str | Sequence[Mapping[str, Any]]  # plain text, or chat messages

_R1_TAG = re.compile(r"(</?(?:think|answer)>)")


def number(completions: Sequence[Text], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """1 where the completion's final number is the answer's."""
    return _judge(completions, answer, _same_number)


def exact(completions: Sequence[Text], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """1 where the completion's final answer is the answer's, but for the spacing between words."""
    return _judge(completions, answer, _same_text)


def math(completions: Sequence[Text], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """1 where math-verify finds the completion's answer equivalent to the reference."""
    from grpo_frontier.rewards.equivalence import equivalent

    return _judge(completions, answer, equivalent)


def r1_format(completions: Sequence[Text], **_: Any) -> list[float | None]:
    """1 for `<think>…</think><answer>…</answer>`. The prompt may have supplied the first tag."""
    return [float(_has_r1_format(_text(completion))) for completion in completions]


def length_penalty(
    completion_ids: Sequence[Sequence[int]], *, max_new_tokens: int, free_tokens: int = 0, **_: Any
) -> list[float | None]:
    """0 up to `free_tokens`, then falling evenly to -1 at `max_new_tokens`."""
    span = max(max_new_tokens - free_tokens, 1)
    return [max(min(free_tokens - len(ids), 0) / span, -1.0) for ids in completion_ids]


def _judge(
    completions: Sequence[Text], answers: Sequence[Any], same: Callable[[str, str], bool | None]
) -> list[float | None]:
    rewards: list[float | None] = []
    for completion, answer in zip(completions, answers, strict=True):
        text = _text(completion)
        accepted = answer if isinstance(answer, list | tuple) else [answer]
        verdicts = {same(text, str(one)) for one in accepted if one is not None} - {None}
        rewards.append(float(True in verdicts) if verdicts else None)
    return rewards


def _text(completion: Text) -> str:
    if isinstance(completion, str):
        return completion
    content = (completion[-1].get("content") if completion else None) or ""
    if isinstance(content, str):
        return content
    return "".join(part.get("text", "") for part in content)


def _same_number(text: str, answer: str) -> bool | None:
    if (wanted := final_number(answer)) is None:
        return None
    if (given := final_number(text)) is None:
        return False
    if wanted.denominator == given.denominator == 1:
        return given == wanted
    # An answer that was once a float, such as 0.1 + 0.2, is right to about 15 digits.
    return abs(given - wanted) <= abs(wanted) * Fraction(1, 10**14)


def _same_text(text: str, answer: str) -> bool | None:
    given, wanted = (unicodedata.normalize("NFC", final_answer(x)).split() for x in (text, answer))
    return given == wanted if wanted else None


def _has_r1_format(text: str) -> bool:
    parts = _R1_TAG.split(text.strip().removeprefix("<think>"))
    if parts[1::2] != ["</think>", "<answer>", "</answer>"]:
        return False
    _, between, answer, after = (part.strip() for part in parts[::2])
    return bool(answer) and not between and not after
