"""`task=calculator`: sums that a small model gets right only with the calculator."""

import random
from typing import Any

from grpo_frontier.spec import TaskSpec
from grpo_frontier.spec.task import RESERVED
from grpo_frontier.worker.tasks.data.examples import Example, Examples, as_chat
from grpo_frontier.worker.tasks.data.prompt_template import PromptTemplate
from grpo_frontier.worker.tasks.generated import worded

_NUMBERS = range(10_000, 100_000)
_TRAINING_ROWS = 2048
_WORKED = ((48213, 27569),)


def long_sum_examples(spec: TaskSpec) -> Examples:
    """No number comes twice, and the held-out sums do not depend on the seed."""
    reserved = RESERVED["calculator"]
    numbers = random.Random(0).sample(_NUMBERS, 2 * (reserved + _TRAINING_ROWS))
    pairs = list(zip(numbers[::2], numbers[1::2], strict=True))
    template = PromptTemplate(spec.prompt_template) if spec.prompt_template else None
    worked = [
        message
        for a, b in _WORKED
        for message in (*_question(a, b, template), *_solution(a, b, "calculator" in spec.tools))
    ]

    def example(a: int, b: int) -> Example:
        content = [*worked, *_question(a, b, template)]
        return Example(content, {"answer": str(a + b)}, f"the sum {a} + {b}")

    return Examples(
        [example(*pair) for pair in pairs[reserved:]],
        [example(*pair) for pair in pairs[: spec.eval_size]],
    )


def _question(a: int, b: int, template: PromptTemplate | None) -> list[dict[str, Any]]:
    question = f"What is {a} + {b}?"
    content = worded(question, f"the sum {a} + {b}", template, "calculator") or question
    return as_chat(content) if isinstance(content, str) else content


def _solution(a: int, b: int, with_calculator: bool) -> list[dict[str, Any]]:
    function = {"name": "calculator", "arguments": {"expression": f"{a} + {b}"}}
    call = {"id": "call00000", "type": "function", "function": function}
    calling: list[dict[str, Any]] = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "calculator", "tool_call_id": call["id"], "content": str(a + b)},
    ]
    return [*(calling if with_calculator else []), {"role": "assistant", "content": str(a + b)}]
