"""Functions as a Python file from which `task.rewards` and `task.tools` can name them.

They are pickled together, with the globals and closures that they use, so they share what they
shared before.
"""

import functools
import inspect
import re
import sys
from pathlib import Path
from typing import Any

from grpo_frontier.api.pickling import Pickler, code_of, digest_and_imports, own_modules_by_value
from grpo_frontier.errors import BadInput, first_line
from grpo_frontier.spec import objects

_LOADER = '''"""The functions that this run was given in Python. Importing this runs their code."""

import pickle
import sys
from pathlib import Path

if sys.version_info[:2] != {version}:
    raise ImportError("it was stored by Python {version[0]}.{version[1]}, which alone can load it")
globals().update(pickle.loads(Path(__file__).with_suffix(".pickle").read_bytes()))


def _imports():
    """Never called. What the functions import is listed, so that an edit to it is noticed."""
'''
_BUILT_IN = "grpo_frontier.rewards.functions"  # by name, these get the run's settings too


def stored_functions(rewards: Any, tools: Any, scratch: Path) -> dict[str, list[str]]:
    """The values of task.rewards and task.tools, for those of the two that are not None."""
    functions: dict[str, Any] = {}
    labels: dict[str, str] = {}

    def entry(argument: str, place: int, item: Any) -> str:
        """A stored function's is only its name, after a colon, until its file is known."""
        if isinstance(item, str):
            return item
        name = _name_of(item, f"{argument[:-1]}_{place + 1}")
        is_ours = inspect.isfunction(item) and item.__globals__.get("__name__") == _BUILT_IN
        if argument == "rewards" and is_ours:
            return name
        label = f"{argument}[{place}] ({name})"
        if not callable(item) or isinstance(item, type) or hasattr(item, "named_parameters"):
            raise BadInput(
                f"{label} is of type {type(item).__name__}. Give a function, which may call a "
                f"model or an object, or an entry of task.{argument}."
            )
        while name in functions:
            name = f"{name}_{place + 1}"
        functions[name], labels[name] = item, label
        return f":{name}"

    entries = {
        f"task.{argument}": [entry(argument, *placed) for placed in enumerate(_listed(given))]
        for argument, given in (("rewards", rewards), ("tools", tools))
        if given is not None
    }
    file = _save(functions, labels, scratch) if functions else ""
    return {
        key: [f"{file}{text}" if text.startswith(":") else text for text in texts]
        for key, texts in entries.items()
    }


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _name_of(function: Any, otherwise: str) -> str:
    while isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__)
    return name if re.fullmatch(r"\w+", name) else otherwise


def _save(functions: dict[str, Any], labels: dict[str, str], scratch: Path) -> Path:
    with own_modules_by_value():
        try:
            digest, imports = digest_and_imports(functions)
        except Exception:
            for name, function in functions.items():
                _refuse_if_at_fault(labels[name], function)
            raise
        file = objects.folder_for(digest, scratch) / objects.FUNCTIONS
        file.parent.mkdir(parents=True)
        with file.with_suffix(".pickle").open("wb") as stream:
            Pickler(stream).dump(functions)
    listed = "".join(f"    __import__({name!a})\n" for name in sorted(imports))
    file.write_text(_LOADER.format(version=sys.version_info[:2]) + listed)
    return file


def _refuse_if_at_fault(label: str, function: Any) -> None:
    """Names the variable too, if the function itself uses it."""
    used: dict[str, Any] = {}
    if inspect.isfunction(function):
        names = {name for code in code_of(function) for name in code.co_names}
        used = {name: x for name, x in function.__globals__.items() if name in names}
        used |= inspect.getclosurevars(function).nonlocals
    for name, value in (*used.items(), ("", function)):
        try:
            digest_and_imports({name: value})
        except Exception as error:  # an object's own __reduce__ may raise anything
            raise BadInput(
                f"{label} cannot be stored{name and f', as it uses {name}'}: {first_line(error)}. "
                "Make or read that inside the function, or put the function in a file and give "
                '"file.py:function".'
            ) from None
