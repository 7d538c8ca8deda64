"""Functions as a Python file from which `task.rewards` and `task.tools` can name them.

They are pickled together, with the globals and closures that they use, so they share what they
shared before.
"""

import functools
import hashlib
import inspect
import io
import os
import re
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from grpo_frontier.errors import BadInput, first_line
from grpo_frontier.spec import objects
from grpo_frontier.spec.redact import REFERENCE, with_references

_LOADER = '''"""The functions that this run was given in Python. Importing this runs their code."""

import pickle
import sys
from pathlib import Path

if sys.version_info[:2] != {version}:
    raise ImportError("it was stored by Python {version[0]}.{version[1]}, which alone can load it")
globals().update(pickle.loads(Path(__file__).with_suffix(".pickle").read_bytes()))
'''
_FINDER = """import importlib.util, sys
for name in sys.argv[1:]: print(getattr(importlib.util.find_spec(name), "origin", "absent"))"""
_BUILT_IN = "grpo_frontier.rewards.functions"  # by name, these get the run's settings too
_CACHED = type(functools.cache(len))
_REGISTRY = threading.Lock()  # cloudpickle keeps one list of modules for the whole process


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
    with _own_modules_by_value():
        try:
            data = _pickled(functions)
        except Exception as error:  # an object's own __reduce__ may raise anything
            name = next(filter(lambda name: _fails(functions[name]), functions), min(functions))
            used = [key for key, value in _variables(functions[name]).items() if _fails(value)]
            raise BadInput(
                f"{labels[name]} cannot be stored{f', as it uses {used[0]}' if used else ''}: "
                f"{first_line(error)}. Make or read that inside the function, or put the function "
                'in a file and give "file.py:function".'
            ) from None
        digest = hashlib.sha256(_pickled(functions, _Content)).hexdigest()
    file = objects.folder_for(digest, scratch) / objects.FUNCTIONS
    file.parent.mkdir(parents=True)
    file.write_text(_LOADER.format(version=sys.version_info[:2]))
    file.with_suffix(".pickle").write_bytes(data)
    return file


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if value is os.environ:  # the run's own, and no copy of this one's secrets
            return getattr, (os, "environ")
        if isinstance(value, _CACHED) and _is_own(value):  # pickle would store only its name
            is_bounded = value.cache_parameters()["maxsize"] is not None
            return functools.lru_cache if is_bounded else functools.cache, (value.__wrapped__,)
        return super().reducer_override(value)


class _Content(_Pickler):
    """Only for a digest. It leaves out what differs when the same cells run in a new kernel."""

    def persistent_id(self, value: Any) -> Any:
        if type(value) is str:  # pickle writes equal strings differently if they are one object
            return value.encode(errors="surrogatepass")
        if type(value) in (set, frozenset):
            return sorted(map(repr, value))
        if isinstance(value, CodeType):  # without its file and its lines
            parts = ("code", "consts", "names", "varnames", "argcount", "flags", "exceptiontable")
            return [getattr(value, f"co_{part}") for part in parts]
        return None

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if not (isinstance(value, type) and isinstance(reduced, tuple)):
            return reduced
        # cloudpickle gives each class a random id.
        kept = (x for x in reduced[1] if not (type(x) is str and re.fullmatch("[0-9a-f]{32}", x)))
        return reduced[0], tuple(kept), *reduced[2:]


def _pickled(value: Any, pickler: type[_Pickler] = _Pickler) -> bytes:
    pickler(file := io.BytesIO()).dump(value)
    text = file.getvalue().decode("latin-1")
    if (masked := with_references(text)) != text:
        secret = min(set(REFERENCE.findall(masked)) & os.environ.keys())
        raise ValueError(f"the value of {secret} would be written to the run's folder")
    return file.getvalue()


def _fails(value: Any) -> bool:
    try:
        _pickled(value)
    except Exception:
        return True
    return False


def _variables(function: Any) -> dict[str, Any]:
    """The globals and the closure's variables that a plain function uses."""
    if not inspect.isfunction(function):
        return {}
    codes = [function.__code__]
    for code in codes:  # which grows meanwhile, by its comprehensions
        codes += filter(inspect.iscode, code.co_consts)
    names, known = (name for code in codes for name in code.co_names), function.__globals__
    enclosed = inspect.getclosurevars(function).nonlocals
    return {**enclosed, **{name: known[name] for name in names if name in known}}


def _is_own(function: Any) -> bool:
    by_value = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    return function.__module__ in by_value or "<locals>" in function.__qualname__


@contextmanager
def _own_modules_by_value() -> Iterator[None]:
    """Code from a module that a new process would not find is stored too, and not only named."""
    installed = re.compile(rf"{re.escape(sysconfig.get_path('stdlib'))}/|.*/(site|dist)-packages/")
    files = {
        name: str(vars(module).get("__file__"))
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType and name == vars(module).get("__name__")
    }
    tops = {
        name: name.partition(".")[0]
        for name, file in files.items()
        if file.endswith(".py") and not installed.match(file)
    }
    asked = sorted(set(tops.values()) - {"__main__", "grpo_frontier"})
    found = subprocess.check_output([sys.executable, "-P", "-c", _FINDER, *asked], text=True)
    origins = dict(zip(asked, found.splitlines()[-len(asked) :], strict=False))
    lost = {top for top, origin in origins.items() if origin != files.get(top, "None")}
    with _REGISTRY:
        registered = cloudpickle.list_registry_pickle_by_value()
        modules = [sys.modules[n] for n, top in tops.items() if top in lost and n not in registered]
        try:
            for module in modules:
                cloudpickle.register_pickle_by_value(module)
            yield
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)
