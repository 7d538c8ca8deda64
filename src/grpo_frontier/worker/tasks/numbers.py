"""`task=numbers`: twelve small skills with answers of three digits, which a 135M model learns.

Each digit in its right place earns a share of the reward. So few groups are flat, and seeds differ
little enough to tell settings apart.
"""

import random
from collections.abc import Sequence

from grpo_frontier.spec import TaskSpec
from grpo_frontier.spec.task import RESERVED
from grpo_frontier.worker.tasks.data.examples import Example, Examples
from grpo_frontier.worker.tasks.generated import wording

_NUMBERS = range(110, 881)  # every answer about one of these has three digits
_SKILLS = 12


def numbers_examples(spec: TaskSpec) -> Examples:
    """The numbers that held-out questions are about are the subject of no training question."""
    numbers = random.Random(0).sample(_NUMBERS, len(_NUMBERS))
    reserved = RESERVED["numbers"] // _SKILLS
    held_out = _examples(numbers[:reserved], spec)[: spec.eval_size]
    return Examples(_examples(numbers[reserved:], spec), held_out)


def _examples(numbers: Sequence[int], spec: TaskSpec) -> list[Example]:
    """Every question about every number, with the skills in turn."""
    draws, worded = random.Random(0), wording(spec, usual=str)
    orders = [draws.sample(numbers, len(numbers)) for _ in range(_SKILLS)]
    examples = []
    for subjects in zip(*orders, strict=True):
        for skill, n in enumerate(subjects):
            question, answer = _questions(n, draws.choice(_NUMBERS))[skill]
            examples.append(Example(worded(question), {"answer": str(answer)}, question.strip()))
    return examples


def _questions(n: int, other: int) -> list[tuple[str, int]]:
    return [
        (f"The number after {n} is ", n + 1),
        (f"The number before {n} is ", n - 1),
        (f"Between {n - 1} and {n + 1} is ", n),
        (f"The larger of {n} and {other} is ", max(n, other)),
        (f"The smaller of {n} and {other} is ", min(n, other)),
        (f"The first three digits of {n}{other % 100:02} are ", n),
        (f"The last three digits of {other // 10}{n} are ", n),
        (f"{n} + 1 = ", n + 1),
        (f"{n} + 10 = ", n + 10),
        (f"{n} + 100 = ", n + 100),
        (f"{n + 100} - 100 = ", n),
        (f"{n - 4}, {n - 2}, ", n),
    ]
