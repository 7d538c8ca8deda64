"""Where a task's rows come from."""

import json
from collections.abc import Iterator

from grpo_frontier.errors import BadInput
from grpo_frontier.spec import TaskSpec
from grpo_frontier.worker.tasks.examples import Example, Examples, as_chat


def source_examples(spec: TaskSpec) -> Examples:
    if not spec.path:
        raise BadInput("Give task.path: a JSONL file with question and answer.")
    return Examples(_read(spec.path), _read(spec.eval_path) if spec.eval_path else None)


def _read(path: str) -> Iterator[Example]:
    with open(path, encoding="utf-8") as file:
        for number, line in enumerate(file, 1):
            row = json.loads(line)
            yield Example(as_chat(row.pop("question")), row, f"{path}, line {number}")
