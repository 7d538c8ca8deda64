import json
from pathlib import Path

import pytest

from grpo_frontier.spec import RunSpec
from grpo_frontier.worker.model.shapes import byte_tokenizer
from grpo_frontier.worker.tasks import load_task
from grpo_frontier.worker.tasks.data.examples import reference_of
from grpo_frontier.worker.tasks.data.sources import source_examples


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "unused")  # so that sys.path is restored afterwards


@pytest.fixture
def offline(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")


@pytest.fixture(scope="session")
def bytes_tokenizer():
    return byte_tokenizer()


@pytest.fixture
def write():
    """Write bytes, text, or rows as JSON lines, and give the file's name."""

    def write(data, name="data.jsonl"):
        if isinstance(data, list):
            data = "".join(json.dumps(row) + "\n" for row in data)
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(data.encode() if isinstance(data, str) else data)
        return name

    return write


@pytest.fixture
def load(bytes_tokenizer, write):
    """A task from `task.*` keys. With rows or a path it is task=file, with nothing held out."""

    def load(rows=None, *, tokenizer=bytes_tokenizer, run=None, **keys):
        if rows is not None:
            keys["path"] = write(rows)
        if "path" in keys or "dataset" in keys:
            keys = {"name": "file", "eval_size": 0} | keys
        return load_task(RunSpec.from_dict({"task": keys, **(run or {})}), tokenizer)

    return load


@pytest.fixture
def read():
    """A source's (last message or text, answer) pairs. Its notices are left in `read.notices`."""

    def read(path, **keys):
        spec = RunSpec.from_dict({"task": {"name": "file", "path": path, **keys}})
        examples = source_examples(spec.task)
        read.notices = examples.notices
        return [
            (
                example.content
                if isinstance(example.content, str)
                else example.content[-1]["content"],
                reference_of(example.columns),
            )
            for example in examples.train
        ]

    return read
