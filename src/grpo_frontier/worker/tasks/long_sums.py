"""`task=calculator`: sums that a small model gets right only with the calculator."""

import random
from typing import cast

from grpo_frontier.spec import TaskSpec
from grpo_frontier.spec.task import RESERVED
from grpo_frontier.worker.tasks.data.examples import Chat, Example, Examples
from grpo_frontier.worker.tasks.generated import wording

_NUMBERS = range(10_000, 100_000)
_TRAINING_ROWS = 2048
_WORKED = (48213, 27569)


def long_sum_examples(spec: TaskSpec) -> Examples:
    """No number comes twice, and the held-out sums do not depend on the seed."""
    reserved = RESERVED["calculator"]
    numbers = random.Random(0).sample(_NUMBERS, 2 * (reserved + _TRAINING_ROWS))
    pairs = list(zip(numbers[::2], numbers[1::2], strict=True))
    worded = wording(spec)

    def question(a: int, b: int) -> Chat:
        return cast(Chat, worded(f"What is {a} + {b}?"))  # Only a `prompt` column is plain text.

    worked = [*question(*_WORKED), *_solution(*_WORKED, "calculator" in spec.tools)]

    def example(a: int, b: int) -> Example:
        return Example([*worked, *question(a, b)], {"answer": str(a + b)}, f"the sum {a} + {b}")

    return Examples(
        [example(*pair) for pair in pairs[reserved:]],
        [example(*pair) for pair in pairs[: spec.eval_size]],
    )


def _solution(a: int, b: int, with_calculator: bool) -> Chat:
    function = {"name": "calculator", "arguments": {"expression": f"{a} + {b}"}}
    call = {"id": "call00000", "type": "function", "function": function}
    calling: Chat = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "calculator", "tool_call_id": call["id"], "content": str(a + b)},
    ]
    return [*(calling if with_calculator else []), {"role": "assistant", "content": str(a + b)}]
