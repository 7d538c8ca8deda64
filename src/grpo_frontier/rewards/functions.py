"""Each takes TRL's keywords and gives a float per completion, or None where it cannot judge."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from grpo_frontier.rewards.answers import final_answer, find_answer, stated_answer
from grpo_frontier.rewards.letters import picked_letters
from grpo_frontier.rewards.numerals import same_value, without_fonts
from grpo_frontier.rewards.options import read_options, right_letters
from grpo_frontier.rewards.reading import read_value, reference_number, stands_alone
from grpo_frontier.rewards.references import accepted
from grpo_frontier.rewards.units import same_unit

Text = str | Sequence[Mapping[str, Any]]  # plain text, or chat messages

_UNTAGGED = r"(?:(?!</?(?:think|answer)>).)"
_R1 = re.compile(
    rf"(?s)(?:<think>)?(?>{_UNTAGGED}*)</think>\s*<answer>\s*+(?>{_UNTAGGED}+)</answer>"
)


def number(completions: Sequence[Text], answer: Sequence[Any], **given: Any) -> list[float | None]:
    """1 where the completion's final number is the answer's."""
    return _judge(completions, map(accepted, answer), given, _same_number)


def exact(completions: Sequence[Text], answer: Sequence[Any], **given: Any) -> list[float | None]:
    """1 where the completion's final answer is the answer's, but for the spacing between words."""
    # Text that reads as a list may also be meant as it stands, as a program's output is.
    texts = ([*accepted(one), *([one] if isinstance(one, str) else [])] for one in answer)
    return _judge(completions, texts, given, _same_text)


def characters(completions: Sequence[Text], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """The share of the answer's characters that the completion has in the same places.

    Places count from the completion's start, and what it writes beyond the answer is not judged.
    """
    rewards: list[float | None] = []
    for text, right in zip(map(_text, completions), map(accepted, answer), strict=True):
        shares = (sum(map(str.__eq__, text, one)) / len(one) for one in right if one)
        rewards.append(max(shares, default=None))
    return rewards


def math(completions: Sequence[Text], answer: Sequence[Any], **given: Any) -> list[float | None]:
    """1 where the completion's answer is mathematically equivalent to the reference."""
    from grpo_frontier.rewards.equivalence import equivalent

    return _judge(completions, map(accepted, answer), given, equivalent)


def choice(completions: Sequence[Text], answer: Sequence[Any], **given: Any) -> list[float | None]:
    """1 where the completion picks the answer's letter, or all of a list's, and no other.

    With a `choices` column, the answer may also be an index from 0, or an option's text.
    """
    choices = given.get("choices", given.get("options", [None] * len(answer)))
    letters = (right_letters(*row) for row in zip(answer, map(read_options, choices), strict=True))
    answers = (["".join(one)] if one else [] for one in letters)
    return _judge(completions, answers, given, lambda text, all_: picked_letters(text) == set(all_))


def r1_format(completions: Sequence[Text], **_: Any) -> list[float | None]:
    """1 for `<think>…</think><answer>…</answer>`. The prompt may have supplied the first tag."""
    return [float(bool(_R1.fullmatch(_text(completion).strip()))) for completion in completions]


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
    if not (wanted := reference_number(answer)):
        return None
    value, unit = read_value(find_answer(text)) or (None, ())
    return value is not None and same_value(value, wanted.value) and same_unit(unit, wanted.unit)


def _same_text(text: str, answer: str) -> bool | None:
    if not (wanted := _words(final_answer(answer))):
        return None
    spans = [find_answer(text)]
    if stated := stated_answer(spans[0]):  # it ends with its sentence, and may be bold or quoted
        first, *rest = re.split(r"([.!](?= [A-Z]|\Z))", stated.text, maxsplit=1)
        after = "".join([*rest, stated.after])
        spans.append(replace(stated, text=first.strip("*`\"' ").removesuffix("."), after=after))
    return any(_words(one.text) == wanted and (not one.mark or stands_alone(one)) for one in spans)


def _words(text: str) -> list[str]:
    return unicodedata.normalize("NFC", without_fonts(text)).split()
