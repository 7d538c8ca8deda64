"""Where a task's rows come from: files, a folder or the hub."""

import os
from collections.abc import Iterator
from dataclasses import replace

from grpo_frontier.errors import BadInput
from grpo_frontier.spec import TaskSpec
from grpo_frontier.worker.tasks.data.examples import Example, Examples
from grpo_frontier.worker.tasks.data.layout import examples_from
from grpo_frontier.worker.tasks.data.prompt_template import PromptTemplate
from grpo_frontier.worker.tasks.data.readers.arrow import open_dataset
from grpo_frontier.worker.tasks.data.readers.columns import fold, prompt_names
from grpo_frontier.worker.tasks.data.readers.files import read_file
from grpo_frontier.worker.tasks.data.readers.reading import Reading
from grpo_frontier.worker.tasks.data.readers.record import Record

_ONLY_FOR = {
    "subset": "a hub dataset or a folder laid out like one",
    "split": "a source with splits",
    "eval_split": "a source with splits",
    "encoding": "a local text file",
    "delimiter": "a local CSV or TSV file",
}


def source_examples(given: TaskSpec) -> Examples:
    spec = given
    if spec.name == "gsm8k" and not spec.path and not spec.dataset:
        eval_split = spec.eval_split or (None if spec.eval_path else "test")
        spec = replace(
            spec, dataset="openai/gsm8k", subset=spec.subset or "main", eval_split=eval_split
        )
    template = PromptTemplate(spec.prompt_template) if spec.prompt_template else None
    if template and spec.prompt_column and fold(spec.prompt_column) not in template.columns:
        raise BadInput(
            f"task.prompt_template does not name task.prompt_column={spec.prompt_column}, which "
            f"would be ignored. Put {{{spec.prompt_column}}} in the template, or drop the key."
        )
    reading = Reading(spec, template.columns if template else prompt_names(spec))
    name = spec.dataset or spec.path or ""

    def examples(key: str, held_out: bool) -> Iterator[Example]:
        source = getattr(spec, key)
        # The hub's configuration of GSM8K means nothing to a local folder.
        subset = spec.subset if key == "dataset" else given.subset
        records = _records(key, source, subset, replace(reading, held_out=held_out))
        return examples_from(records, source, spec, template, reading.notices)

    def then_note_ignored_keys(rows: Iterator[Example]) -> Iterator[Example]:
        yield from rows
        unread = set() if spec.evaluates else {"eval_split"}  # which has a notice of its own
        for key in sorted(_ONLY_FOR.keys() - reading.keys_used - unread):
            if (value := getattr(given, key)) != getattr(TaskSpec(), key):
                reading.notices.append(
                    f"task.{key}={value} has no effect: it is only for {_ONLY_FOR[key]}."
                )

    main, held_out = "dataset" if spec.dataset else "path", None
    train = then_note_ignored_keys(examples(main, held_out=False))
    if spec.eval_path:
        held_out = examples("eval_path", held_out=True)
    elif spec.eval_split:
        if not spec.dataset and not os.path.isdir(os.path.expanduser(name)):
            raise BadInput(
                f"task.eval_split needs a dataset, and task.path={name} is one file. "
                "Give the held-out file as task.eval_path."
            )
        held_out = examples(main, held_out=True)
    return Examples(train, held_out, reading.notices)


def _records(key: str, name: str, subset: str | None, reading: Reading) -> Iterator[Record]:
    path = os.path.expanduser(name)
    if key == "dataset" or os.path.isdir(path):
        is_folder = key != "dataset"
        for part in open_dataset(path if is_folder else name, subset, reading, is_folder):
            yield from read_file(part, reading) if isinstance(part, str) else [part]
        return
    if not os.path.exists(path):
        raise BadInput(
            f"task.{key}={name} does not exist (looked from {os.getcwd()}). "
            "Give a file or a folder; a hub dataset goes in task.dataset."
        )
    if not os.path.isfile(path):
        raise BadInput(f"task.{key}={name} is a pipe or a device. Save the rows to a file.")
    yield from read_file(name, reading)
