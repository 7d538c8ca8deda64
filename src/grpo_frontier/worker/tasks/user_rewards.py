"""Importing a user's reward, tool or environment, named as `module:name` or `file.py:name`."""

import importlib
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, cast

from grpo_frontier.errors import BadInput, first_line
from grpo_frontier.rewards.files import run_file
from grpo_frontier.spec.fields import suggest

_KEYS = {"reward": "task.rewards", "tool": "task.tools", "environment": "task.environment"}


def import_function(kind: str, entry: str, files: dict[Path, ModuleType]) -> Callable[..., Any]:
    found = import_named(kind, entry, files)
    if not callable(found) or isinstance(found, type):
        raise BadInput(
            f"{_KEYS[kind]} names {entry}, which is not a function but of type "
            f"{type(found).__name__}. Name a function, or an object that can be called."
        )
    return cast(Callable[..., Any], found)


def import_named(kind: str, entry: str, files: dict[Path, ModuleType]) -> Any:
    """`files` holds the files already run, so that two functions of one share its state."""
    key, what = _KEYS[kind], "Class" if kind == "environment" else "function"
    source, _, name = entry.rpartition(":")
    path = Path(os.path.expanduser(source)).resolve() if source.endswith(".py") else None
    if path and not path.is_file():
        raise BadInput(
            f"{key} names {entry}, but {source} does not exist (looked from {os.getcwd()}). "
            "Give the path of a Python file."
        )
    # Last on the path, so that a user's random.py or datasets/ hides no library.
    if (folder := str(path.parent) if path else os.getcwd()) not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()
    try:
        if path and path not in files:
            files[path] = run_file(path)
        found: Any = files[path] if path else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise BadInput(
            f"Cannot import the {kind} {entry}: {describe(error)}. "
            f"Fix it, and name it as module:{what} or file.py:{what}."
        ) from error
    for part in name.split("."):
        if not hasattr(found, part):
            public = [own for own in dir(found) if own[0] != "_" and callable(getattr(found, own))]
            hint = suggest(part, public) if public else "It defines no function."
            raise BadInput(f"{key} names {entry}, but {source} has no {name}. {hint}")
        found = getattr(found, part)
    return found


def describe(error: BaseException) -> str:
    """An exception on one line, with the place in the user's code instead of a traceback."""
    text = type(error).__name__ + (f": {first_line(error)}" if str(error).strip() else "")
    ours = (str(Path(__file__).parents[2]), os.path.dirname(os.__file__), "<frozen")
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not frame.filename.startswith(ours)]
    frames_of_first_file = [frame for frame in theirs if frame.filename == theirs[0].filename]
    if not frames_of_first_file:
        return text
    frame = frames_of_first_file[-1]
    return f"{text} ({Path(frame.filename).name}, line {frame.lineno})"
