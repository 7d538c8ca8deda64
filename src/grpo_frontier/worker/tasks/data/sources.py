"""Where a task's rows come from: files, a folder or the hub."""

import os
from collections.abc import Iterator

from grpo_frontier.errors import BadInput
from grpo_frontier.spec import TaskSpec
from grpo_frontier.worker.tasks.data.examples import Examples
from grpo_frontier.worker.tasks.data.layout import examples_from
from grpo_frontier.worker.tasks.data.readers.arrow import read_dataset
from grpo_frontier.worker.tasks.data.readers.files import read_file
from grpo_frontier.worker.tasks.data.readers.record import Record


def source_examples(spec: TaskSpec) -> Examples:
    dataset, subset, eval_split = spec.dataset, spec.subset, spec.eval_split
    if spec.name == "gsm8k" and not spec.path and not dataset:
        dataset, subset, eval_split = "openai/gsm8k", subset or "main", eval_split or "test"
    notices: list[str] = []

    def local(key: str, name: str, split: str) -> Iterator[Record]:
        path = os.path.expanduser(name)
        if os.path.isdir(path):
            return read_dataset(path, subset, split)
        if not os.path.exists(path):
            raise BadInput(
                f"task.{key}={name} does not exist (looked from {os.getcwd()}). "
                "Give a file or a folder; a hub dataset goes in task.dataset."
            )
        if not os.path.isfile(path):
            raise BadInput(f"task.{key}={name} is a pipe or a device. Save the rows to a file.")
        return read_file(name, spec, split, notices)

    def main(split: str) -> Iterator[Record]:
        return read_dataset(dataset, subset, split) if dataset else local("path", name, split)

    name = dataset or spec.path or ""
    spec.check_has_rows()
    train = examples_from(main(spec.split), name, spec, notices)
    held_out = None
    if spec.eval_path:
        records = local("eval_path", spec.eval_path, spec.split)
        held_out = examples_from(records, spec.eval_path, spec, notices)
    elif eval_split:
        if not dataset and not os.path.isdir(os.path.expanduser(name)):
            raise BadInput(
                f"task.eval_split needs a dataset, and task.path={name} is one file. "
                "Give the held-out file as task.eval_path."
            )
        held_out = examples_from(main(eval_split), name, spec, notices)
    return Examples(train, held_out, notices)
