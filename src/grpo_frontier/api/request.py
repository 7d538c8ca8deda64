"""From a call's arguments to plain data. Each object becomes a file that a setting can name."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from grpo_frontier.api.models import save_model
from grpo_frontier.api.rows import save_rows
from grpo_frontier.errors import BadInput
from grpo_frontier.spec import objects
from grpo_frontier.spec.fields import MAPPING_KEYS, suggest

Overrides = Iterable[str] | Mapping[str, Any]

# Each argument, and the keys that would say the same.
_REPLACES = {
    "model": ("model", "model.name"),
    "dataset": ("task.path", "task.dataset"),
    "eval_dataset": ("task.eval_path",),
    "rewards": ("task.rewards",),
    "tools": ("task.tools",),
}


def request(
    overrides: Overrides, given: Mapping[str, Any], scratch: Path
) -> tuple[list[str], dict[str, Any]]:
    """Words as on a command line, and settings by dotted key. Raises `BadInput`."""
    words, settings = _plain(overrides)
    keys = {*(word.partition("=")[0].lstrip("+") for word in words), *settings}
    for name, value in given.items():
        if name not in _REPLACES:
            hint = suggest(name, [*_REPLACES, "on_step"])
            raise BadInput(f"There is no argument {name}=. Settings go in the first one. {hint}")
        if value is not None and (twice := keys.intersection(_REPLACES[name])):
            raise BadInput(f"{name}= and the setting {twice.pop()} are both given. Keep one.")

    if given.get("rewards") is not None or given.get("tools") is not None:
        from grpo_frontier.api.functions import stored_functions  # only this needs cloudpickle

        settings |= stored_functions(given.get("rewards"), given.get("tools"), scratch)
    if given.get("dataset") is not None and not keys & {"task", "task.name"}:
        settings["task"] = "file"
    for name, key in (("dataset", "task.path"), ("eval_dataset", "task.eval_path")):
        if isinstance(rows := given.get(name), str | os.PathLike):
            is_hub_id = isinstance(rows, str) and rows.count("/") == 1 and not _is_path(rows)
            settings["task.dataset" if is_hub_id and name == "dataset" else key] = os.fspath(rows)
        elif rows is not None:
            settings[key] = _stored(f"{name}.jsonl", partial(save_rows, name, rows), scratch)
    if isinstance(model := given.get("model"), str | os.PathLike):
        is_option = isinstance(model, str) and "/" not in model and not os.path.isdir(model)
        settings["model" if is_option else "model.name"] = os.fspath(model)
    elif model is not None:
        settings["model.name"] = _stored(objects.MODEL, partial(save_model, model, keys), scratch)
    return words, settings


def _plain(overrides: Overrides) -> tuple[list[str], dict[str, Any]]:
    if isinstance(overrides, Mapping):
        settings: dict[str, Any] = {}
        for key, value in _entries(overrides):
            if key in settings:
                raise BadInput(f"The settings give {key} twice. Keep one.")
            settings[key] = _as_json(key, value)
        return [], settings
    example = 'as in run(["model=tiny", "train.steps=2"]) or run({"train.steps": 2})'
    if isinstance(overrides, str) or not isinstance(overrides, Iterable):
        raise BadInput(f"Give a list of overrides or a dict, {example}, and not {overrides!r:.80}.")
    words = list(overrides)
    for word in words:
        if not isinstance(word, str) or "\0" in word:
            raise BadInput(f"Each override must be text without a NUL, {example}: {word!r} is not.")
    return words, {}


def _entries(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if not isinstance(value, Mapping) or key in MAPPING_KEYS:
            yield key, value
        elif value:
            yield from _entries(value, f"{key}.")
        else:
            raise BadInput(f"The setting {key} is an empty dict. Give it a value, or leave it out.")


def _as_json(key: str, value: Any) -> Any:
    def plain(item: Any) -> Any:
        if isinstance(item, os.PathLike | range):
            return list(item) if isinstance(item, range) else os.fspath(item)
        if hasattr(item, "tolist"):
            return item.tolist()
        name = next((name for name, keys in _REPLACES.items() if key in keys), None)
        fix = f"Give it as {name}=." if name else "Give text, a number or a list."
        raise BadInput(f"The setting {key} cannot hold a {type(item).__name__}. {fix}")

    return json.loads(json.dumps(value, default=plain))


def _is_path(name: str) -> bool:
    suffixes = (".json", ".jsonl", ".csv", ".tsv", ".parquet", ".gz")
    return name.startswith((".", "~", "/")) or name.endswith(suffixes) or os.path.exists(name)


def _stored(name: str, save: Callable[[Path], None], scratch: Path) -> str:
    """Gives the path of what `save` wrote, in a folder that is named for its content."""
    written, digest = scratch / "written", hashlib.sha256()
    written.mkdir()
    save(written / name)
    for file in sorted(filter(Path.is_file, written.rglob("*"))):
        digest.update(bytes(file.relative_to(written)))
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    folder = objects.folder_for(digest.hexdigest(), scratch)
    os.renames(written, folder)
    return str(folder / name)
