"""Which columns hold the prompt and the answer."""

import functools
import re
import unicodedata
from collections.abc import Iterable

from grpo_frontier.errors import BadInput
from grpo_frontier.spec import TaskSpec
from grpo_frontier.worker.tasks.data.readers.record import shown

# In order of preference. A dot steps into a nested value.
USUAL_PROMPTS = ("prompt", "messages", "question", "problem", "query")
PROMPTS = (*USUAL_PROMPTS, "conversations", "conversation", "instruction")  # ShareGPT, Alpaca
FOR_THE_TEMPLATE = ("tools", "chat_template_kwargs")  # arguments for the chat template
_ANSWERS = ("reward_model.ground_truth", "ground_truth", "answer", "final_answer", "solution")


@functools.lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """` Ground Truth` and `ground_truth` are one name."""
    name = unicodedata.normalize("NFKC", name).replace("\ufeff", "")
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def prompt_names(spec: TaskSpec) -> tuple[str, ...]:
    return (fold(spec.prompt_column),) if spec.prompt_column else PROMPTS


def answer_names(spec: TaskSpec) -> tuple[str, ...]:
    return (fold(spec.answer_column),) if spec.answer_column else _ANSWERS


def no_such_column(where: str, kind: str, spec: TaskSpec, present: Iterable[str]) -> BadInput:
    """`kind` is "prompt" or "answer"."""
    given = getattr(spec, f"{kind}_column")
    known = ", ".join(PROMPTS if kind == "prompt" else _ANSWERS)
    wanted = f"task.{kind}_column={given}" if given else f"{kind} column ({known})"
    fix = f"Name one with task.{kind}_column."
    if kind == "prompt" and spec.prompt_template:
        wanted, fix = "column that task.prompt_template names", "Correct the template."
    return BadInput(f"{where}, has no {wanted}. Its columns: {listed(present)}. {fix}")


def listed(columns: Iterable[str]) -> str:
    return ", ".join(shown(name) for name in list(columns)[:20]) or "none"
