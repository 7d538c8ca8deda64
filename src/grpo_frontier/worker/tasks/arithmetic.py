"""Sums of two small numbers: a task that a 135M model learns in minutes on a CPU."""

import itertools
import random

from grpo_frontier.spec import TaskSpec
from grpo_frontier.spec.task import RESERVED
from grpo_frontier.worker.tasks.data.examples import Example, Examples, as_chat
from grpo_frontier.worker.tasks.data.prompt_template import PromptTemplate
from grpo_frontier.worker.tasks.generated import worded

_LARGEST = 20


def arithmetic_examples(spec: TaskSpec) -> Examples:
    """A held-out sum is never trained on in either order, and does not depend on the seed."""
    pairs = list(itertools.combinations_with_replacement(range(_LARGEST + 1), 2))
    random.Random(0).shuffle(pairs)
    reserved = max(spec.eval_size or 0, RESERVED["arithmetic"])
    held_out = [(b, a) if i % 2 else (a, b) for i, (a, b) in enumerate(pairs[: spec.eval_size])]
    train = sorted({order for a, b in pairs[reserved:] for order in ((a, b), (b, a))})
    template = PromptTemplate(spec.prompt_template) if spec.prompt_template else None
    return Examples([_sum(*p, template) for p in train], [_sum(*p, template) for p in held_out])


def _sum(a: int, b: int, template: PromptTemplate | None) -> Example:
    question, where = f"What is {a} + {b}?", f"the sum {a} + {b}"
    content = worded(question, where, template, "arithmetic")
    return Example(content or as_chat(question), {"answer": str(a + b)}, where)
