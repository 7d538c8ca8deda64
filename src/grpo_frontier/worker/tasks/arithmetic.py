"""Sums of two small numbers: a task that a 135M model learns in minutes on a CPU."""

import itertools
import random

from grpo_frontier.errors import BadInput
from grpo_frontier.spec import TaskSpec
from grpo_frontier.worker.tasks.data.examples import BadRow, Example, Examples, as_chat
from grpo_frontier.worker.tasks.data.prompt_template import PromptTemplate

_LARGEST = 20
_RESERVED = 64  # never trained on, so that a smaller task.eval_size changes no training prompt


def arithmetic_examples(spec: TaskSpec) -> Examples:
    """A held-out sum is never trained on in either order, and does not depend on the seed."""
    pairs = list(itertools.combinations_with_replacement(range(_LARGEST + 1), 2))
    random.Random(0).shuffle(pairs)
    reserved = max(spec.eval_size, _RESERVED)
    held_out = [(b, a) if i % 2 else (a, b) for i, (a, b) in enumerate(pairs[: spec.eval_size])]
    train = sorted({order for a, b in pairs[reserved:] for order in ((a, b), (b, a))})
    template = PromptTemplate(spec.prompt_template) if spec.prompt_template else None
    return Examples([_sum(*p, template) for p in train], [_sum(*p, template) for p in held_out])


def _sum(a: int, b: int, template: PromptTemplate | None) -> Example:
    question, where = f"What is {a} + {b}?", f"the sum {a} + {b}"
    try:
        content = template.content({"question": question}, where)[0] if template else None
    except BadRow as fault:
        raise BadInput(f"{fault}. With task=arithmetic, use {{question}}.") from None
    return Example(content or as_chat(question), {"answer": str(a + b)}, where)
