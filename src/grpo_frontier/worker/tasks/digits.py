"""Picking a digit out of a number: four small skills, which a 135M model learns steadily.

A prompt is 11 tokens and its answer one, so a run is cheap enough to repeat many times.
"""

import itertools
import random
from collections.abc import Callable, Sequence
from operator import itemgetter

from grpo_frontier.spec import TaskSpec
from grpo_frontier.worker.tasks.data.examples import Example, Examples
from grpo_frontier.worker.tasks.generated import wording

_PICKS: dict[str, Callable[[str], str]] = {
    "first": itemgetter(0),
    "last": itemgetter(-1),
    "largest": max,
    "smallest": min,
}
_RESERVED = 26  # of the 126 sets of four digits; each makes 24 numbers


def digits_examples(spec: TaskSpec) -> Examples:
    """A held-out number's digits are never trained on in any order, whatever the settings."""
    sets = list(itertools.combinations("123456789", 4))
    random.Random(0).shuffle(sets)
    held_out = _questions(sets[:_RESERVED], spec)[: spec.eval_size]
    return Examples(_questions(sets[_RESERVED:], spec), held_out)


def _questions(sets: Sequence[Sequence[str]], spec: TaskSpec) -> list[Example]:
    """One for each number, of the four kinds in turn."""
    numbers = ["".join(order) for digits in sets for order in itertools.permutations(digits)]
    random.Random(0).shuffle(numbers)
    examples, worded = [], wording(spec, usual=str)
    for number, (which, pick) in zip(numbers, itertools.cycle(_PICKS.items())):
        question, where = f"The {which} digit of {number} is ", f"the {which} digit of {number}"
        examples.append(Example(worded(question), {"answer": pick(number)}, where))
    return examples
