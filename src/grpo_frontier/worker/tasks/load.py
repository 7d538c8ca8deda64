"""From a run's settings to its task."""

from typing import Any

from grpo_frontier.spec import RunSpec
from grpo_frontier.worker.tasks.arithmetic import arithmetic_examples
from grpo_frontier.worker.tasks.byte_lengths import byte_lengths_note
from grpo_frontier.worker.tasks.data.sources import source_examples
from grpo_frontier.worker.tasks.data.tokenize import PromptEncoder
from grpo_frontier.worker.tasks.dataset import DatasetTask
from grpo_frontier.worker.tasks.scoring import Scorer
from grpo_frontier.worker.tasks.synthetic import SyntheticTask
from grpo_frontier.worker.tasks.types import Task


def load_task(spec: RunSpec, tokenizer: Any) -> Task:
    """Read, check and encode every prompt, and load the rewards. Raises `BadInput`."""
    if spec.task.name == "synthetic":
        return SyntheticTask(spec, tokenizer)
    scorer = Scorer(spec, tokenizer)  # first: a mistyped function should not wait for a large file
    encoder = PromptEncoder(spec.task, tokenizer)
    examples = arithmetic_examples if spec.task.name == "arithmetic" else source_examples
    in_bytes = byte_lengths_note(spec.model, tokenizer)
    return DatasetTask(spec, examples(spec.task), encoder, scorer, in_bytes)
