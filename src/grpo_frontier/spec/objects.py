"""The names of Python objects that were stored as files: `objects/<digest of content>/<file>`.

A spec.json holds them in that form, relative to its run folder. So a run is known by the content of
its objects wherever it lies, and only what opens them needs their whole path.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

FOLDER, DIGEST_LENGTH = "objects", 16
MODEL, FUNCTIONS = "model", "functions.py"
BASE = "base"  # the folder in which a saved adapter may bring its own base
KEYS = ("model.name", "task.path", "task.eval_path", "task.rewards", "task.tools")

_FILES = rf"{MODEL}|{re.escape(FUNCTIONS)}|(?:eval_)?dataset\.jsonl"
_NAME = re.compile(
    rf"(?s)(?:.*/)?(?P<name>{FOLDER}/[0-9a-f]{{{DIGEST_LENGTH}}}/(?:{_FILES})(?::\w+)?)"
)


def is_stored(value: Any) -> bool:
    return isinstance(value, str) and bool(_NAME.fullmatch(value))


def moved(value: Any, folder: str | Path = "") -> Any:
    """A setting's value with its objects named in that folder, or else as spec.json names them."""
    if isinstance(value, list):
        return [moved(item, folder) for item in value]
    found = _NAME.fullmatch(value) if isinstance(value, str) else None
    return os.path.join(folder, found["name"]) if found else value


def by_name(value: Any) -> Any:
    """With each stored function as its bare name, which it keeps when it is moved or mended."""
    if isinstance(value, list):
        return list(map(by_name, value))
    return value.rpartition(f"/{FUNCTIONS}:")[2] if is_stored(value) else value


def folders_of(flat: Mapping[str, Any]) -> set[Path]:
    """The `objects/<digest>` folders that these settings name."""
    values = (flat.get(key) for key in KEYS)
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    return {Path(str(item)).expanduser().parent for item in items if is_stored(item)}


def folder_for(digest: str, parent: Path) -> Path:
    return parent / FOLDER / digest[:DIGEST_LENGTH]
