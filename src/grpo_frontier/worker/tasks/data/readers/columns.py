"""Which columns hold the prompt and the answer."""

import functools
import re
import unicodedata
from collections.abc import Iterable

from grpo_frontier.errors import BadInput
from grpo_frontier.spec import TaskSpec
from grpo_frontier.worker.tasks.data.readers.record import shown

# In order of preference. A dot steps into a nested value.
_PROMPTS = ("prompt", "messages", "question", "problem", "query")
_ANSWERS = ("reward_model.ground_truth", "ground_truth", "answer", "final_answer", "solution")


@functools.lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """` Ground Truth` and `ground_truth` are one name."""
    name = unicodedata.normalize("NFKC", name).replace("\ufeff", "")
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def prompt_names(spec: TaskSpec) -> tuple[str, ...]:
    return (fold(spec.prompt_column),) if spec.prompt_column else _PROMPTS


def answer_names(spec: TaskSpec) -> tuple[str, ...]:
    return (fold(spec.answer_column),) if spec.answer_column else _ANSWERS


def no_such_column(where: str, kind: str, spec: TaskSpec, present: Iterable[str]) -> BadInput:
    """`kind` is "prompt" or "answer"."""
    given = getattr(spec, f"{kind}_column")
    known = ", ".join(_PROMPTS if kind == "prompt" else _ANSWERS)
    wanted = f"task.{kind}_column={given}" if given else f"{kind} column ({known})"
    names = ", ".join(shown(name) for name in list(present)[:20]) or "none"
    return BadInput(
        f"{where} has no {wanted}. Its columns: {names}. Name one with task.{kind}_column."
    )
