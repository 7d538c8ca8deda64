"""Equal prompts with different answers, which show that a part of the question is left out."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from grpo_frontier import rewards
from grpo_frontier.errors import BadInput
from grpo_frontier.spec import TaskSpec
from grpo_frontier.worker.tasks.data.examples import REFERENCE, reference_of
from grpo_frontier.worker.tasks.data.readers.columns import answer_names, fold, listed, prompt_names
from grpo_frontier.worker.tasks.data.store import PromptStore
from grpo_frontier.worker.types import Prompt

_Row = tuple[Prompt, str]
_ROW_ID = re.compile(r"(.*_)?(u?u?id|idx|index)")


def refuse_conflicts(stores: Sequence[PromptStore], spec: TaskSpec) -> None:
    """A column in which two equal prompts differ is one that the model does not see."""
    answers = {name.partition(".")[0] for name in (*answer_names(spec), "answer", fold(REFERENCE))}
    for (first, first_place), (other, place) in _repeats(stores):
        given = reference_of(first.columns), reference_of(other.columns)
        unseen = [
            name
            for name in {**first.columns, **other.columns}
            if fold(name) not in answers
            and first.columns.get(name) != other.columns.get(name)
            # A chat differs in the solution that it ends with.
            and not (fold(name) in prompt_names(spec) and isinstance(first.columns.get(name), list))
        ]
        # To a reward of the user's own, an answer may be one of many solutions.
        if not spec.needs_answers and all(_ROW_ID.fullmatch(fold(name)) for name in unseen):
            continue
        if unseen and not agree(*given, as_math="math" in spec.rewards):
            raise BadInput(
                f"{first_place} and {place} have one prompt, but the answers {listed(given)}. "
                f"They differ in {listed(unseen)}, which the model does not see. If that is part "
                "of the question, name it in task.prompt_template. If not, correct the answers, "
                "or set task.join_columns=false to train on them as they are."
            )


def _repeats(stores: Sequence[PromptStore]) -> Iterator[tuple[_Row, _Row]]:
    """Each row whose prompt an earlier one has, after that row. Only such rows are loaded."""
    keys = np.concatenate([np.asarray(store.keys) for store in stores])
    order = keys.argsort(kind="stable")
    keys.sort()

    def row(index: int) -> _Row:
        held_out = index - len(stores[0])
        return stores[0].row(index) if held_out < 0 else stores[1].row(held_out)

    for place in np.flatnonzero(keys[1:] == keys[:-1]):
        first, other = row(order[place]), row(order[place + 1])
        if first[0].ids == other[0].ids:  # a key ignores spacing and the row's tools
            yield first, other


def agree(first: Any, other: Any, as_math: bool = False) -> bool:
    """Two worked solutions may reach one answer."""
    if not (isinstance(first, str) and isinstance(other, str)) or first == other:
        return bool(first == other)
    judges = (rewards.exact, rewards.number, *[rewards.math] * as_math)
    return any(judge(completions=[first], answer=[other])[0] for judge in judges)
