"""Sums of two small numbers: a task that a 135M model learns in minutes on a CPU."""

import itertools
import random

from grpo_frontier.spec import TaskSpec
from grpo_frontier.spec.task import RESERVED
from grpo_frontier.worker.tasks.data.examples import Example, Examples
from grpo_frontier.worker.tasks.generated import wording

_LARGEST = 20


def arithmetic_examples(spec: TaskSpec) -> Examples:
    """A held-out sum is never trained on in either order, and does not depend on the seed."""
    pairs = list(itertools.combinations_with_replacement(range(_LARGEST + 1), 2))
    random.Random(0).shuffle(pairs)
    reserved = max(spec.eval_size or 0, RESERVED["arithmetic"])
    held_out = [(b, a) if i % 2 else (a, b) for i, (a, b) in enumerate(pairs[: spec.eval_size])]
    train = sorted({order for a, b in pairs[reserved:] for order in ((a, b), (b, a))})
    worded = wording(spec)

    def example(a: int, b: int) -> Example:
        return Example(worded(f"What is {a} + {b}?"), {"answer": str(a + b)}, f"the sum {a} + {b}")

    return Examples([example(*pair) for pair in train], [example(*pair) for pair in held_out])
