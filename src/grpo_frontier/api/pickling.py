"""Pickling a user's functions, and what a pickle holds: its digest, its imports and any secret."""

import dis
import functools
import hashlib
import importlib.util
import inspect
import operator
import os
import re
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle

from grpo_frontier.spec.redact import first_secret

_INSTALLED = re.compile(rf"{re.escape(sysconfig.get_path('stdlib'))}/|.*/(site|dist)-packages/")
_CACHED = type(functools.cache(len))
_PYDANTIC_REFS = (" ref", " schema_ref", " cls_ref")  # these hold a class's name and its address
_LONGEST_KEY = 4096  # bytes; longer ones are arrays and the like
_REGISTRY = threading.Lock()  # cloudpickle keeps one list of modules for the whole process


class _LruCache(NamedTuple):
    """Loads as the decorator that `functools.lru_cache` returns, which cannot itself be named."""

    maxsize: int | None
    typed: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.lru_cache, (self.maxsize, self.typed)


class Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if value is os.environ:  # the run's own, and no copy of this one's secrets
            return getattr, (os, "environ")
        if inspect.ismethod(value) or inspect.isbuiltin(value):
            # `random.choice` is a method of the global generator, whose state must not be stored.
            name = value.__name__
            for module in map(sys.modules.get, ("random", "numpy.random")):
                if getattr(module, name, None) is value:
                    return getattr, (module, name)
        if isinstance(value, _CACHED) and _is_own(value):  # pickle would store only its name
            return operator.call, (_LruCache(**value.cache_parameters()), value.__wrapped__)
        return super().reducer_override(value)


class _Reader(Pickler):
    """Hashes a pickle, less what differs when the same cells run in a new kernel."""

    def __init__(self, texts: dict[str, str], imports: set[str]) -> None:
        self._hash, self._texts, self._imports = hashlib.sha256(), texts, imports
        super().__init__(SimpleNamespace(write=self._hash.update))

    def digest(self, value: Any) -> str:
        self.dump(value)
        return self._hash.hexdigest()

    def persistent_id(self, value: Any) -> Any:
        if type(value) is dict:  # globals, a module's variables and an object's attributes too
            for name, item in value.items():
                if type(name) is type(item) is str:
                    self._texts[item] = f"{self._texts.get(item, '')} {name}"
        elif type(value) is bytes and len(value) <= _LONGEST_KEY:
            self._texts.setdefault(value.decode("latin-1"), "")
        elif type(value) is str:  # pickle writes equal strings differently if they are one object
            if self._texts.setdefault(value, "").endswith(_PYDANTIC_REFS):
                value = re.sub(r":\d{7,}", "", value)
            return value.encode(errors="surrogatepass")
        elif type(value) in (set, frozenset):
            return sorted(_Reader(self._texts, self._imports).digest(item) for item in value)
        elif isinstance(value, CodeType):  # without its file and its lines
            parts = ("code", "consts", "names", "varnames", "argcount", "flags", "exceptiontable")
            return [getattr(value, f"co_{part}") for part in parts]
        elif (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            data = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
            return f"{value.dtype} {value.shape} {hashlib.sha256(data).hexdigest()}"  # no address
        return None

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if isinstance(value, FunctionType) and isinstance(reduced, tuple):
            self._imports.update(_imported_by(value))
        if not (isinstance(value, type) and isinstance(reduced, tuple)):
            return reduced
        # cloudpickle gives each class a random id.
        kept = (x for x in reduced[1] if not (type(x) is str and re.fullmatch("[0-9a-f]{32}", x)))
        return reduced[0], tuple(kept), *reduced[2:]


def digest_and_imports(value: Any) -> tuple[str, set[str]]:
    """The imports are those inside functions. Raises if it cannot be pickled, or holds a secret."""
    texts: dict[str, str] = {}
    imports: set[str] = set()
    digest = _Reader(texts, imports).digest(value)
    if secret := first_secret(texts):
        raise ValueError(f"{secret} would be written to the run's folder")
    return digest, imports


def code_of(function: FunctionType) -> list[CodeType]:
    """Its own, and that of the comprehensions and functions inside it."""
    codes = [function.__code__]
    for code in codes:  # which grows meanwhile
        codes += filter(inspect.iscode, code.co_consts)
    return codes


def _imported_by(function: FunctionType) -> Iterator[str]:
    for code in code_of(function):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                package = function.__globals__.get("__package__")
                module = importlib.util.resolve_name("." * level.argval + step.argval, package)
                yield from (module, *(f"{module}.{name}" for name in names.argval or ()))
        if {"import_module", "__import__"}.intersection(code.co_names):
            yield from (x for x in code.co_consts if type(x) is str and re.fullmatch(r"[\w.]+", x))


def _is_own(function: Any) -> bool:
    by_value = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    return function.__module__ in by_value or "<locals>" in function.__qualname__


@contextmanager
def own_modules_by_value() -> Iterator[None]:
    """Code that is not installed may be edited, so it is stored, and not only named."""
    with _REGISTRY:
        left_out = {"__main__", "grpo_frontier", *cloudpickle.list_registry_pickle_by_value()}
        modules = [
            module
            for name, module in list(sys.modules.items())
            if type(module) is ModuleType and name == vars(module).get("__name__")
            if left_out.isdisjoint((name, name.partition(".")[0]))
            if (file := str(vars(module).get("__file__"))).endswith(".py")
            if os.path.isabs(file) and not _INSTALLED.match(file)  # torch.ops gives a bare name
        ]
        try:
            for module in modules:
                cloudpickle.register_pickle_by_value(module)
            yield
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)
