"""The user's modules that a reward, tool or environment imports, found without running it."""

import ast
import functools
import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


def imported_files(sources: Sequence[str]) -> list[str]:
    """The files of these sources (`file.py` or `a.module`) and of all that they import in turn.

    Installed packages are left out. A name that fits a file in several folders counts for each.
    """
    scripts = [Path(source).expanduser() for source in sources if source.endswith(".py")]
    folders = [*(_real_folder(script) for script in scripts), Path()]
    modules = [source for source in sources if not source.endswith(".py")]
    waiting = [*scripts, *(file for name in modules for file in _absolute_import(name, folders))]
    found: dict[Path, str] = {}
    for file in waiting:  # which grows meanwhile
        if not os.access(file, os.R_OK) or file.is_dir() or file.resolve() in found:
            continue
        found[file.resolve()] = str(file)
        for level, name in _imports(file.read_bytes()):
            package = Path(os.path.normpath(file.joinpath(*[".."] * level)))
            waiting += _files_of(name, package) if level else _absolute_import(name, folders)
    return list(found.values())


def _real_folder(script: Path) -> Path:
    """The worker imports from beside the file that a link points to."""
    return (script.resolve() if script.is_symlink() else script).parent


def _absolute_import(name: str, folders: Sequence[Path]) -> list[Path]:
    top = name.partition(".")[0]
    if top in ("grpo_frontier", "__main__") or top in sys.stdlib_module_names:
        return []
    # For a top-level name this imports nothing. It knows PYTHONPATH and editable installs.
    found = None
    with suppress(ImportError, ValueError):
        found = importlib.util.find_spec(top)
    places = (found.submodule_search_locations or [found.origin or ""]) if found else []
    own = [Path(place).parent for place in places if place and not place.startswith(_INSTALLED)]
    return [file for folder in (*folders, *own) for file in _files_of(name, folder)]


def _files_of(name: str, folder: Path) -> Iterator[Path]:
    """Those that importing a dotted name from this folder would run, if they exist."""
    for part in name.split("."):
        yield from (folder / part / "__init__.py", folder / f"{part}.py")
        folder /= part


@functools.cache
def _imports(code: bytes) -> list[tuple[int, str]]:
    """Each import's leading dots and dotted name, wherever in the file it stands."""
    found = []
    with suppress(SyntaxError, ValueError):  # the worker says what is wrong with it
        for node in ast.walk(ast.parse(code)):
            match node:
                case ast.Import(names):
                    found += [(0, item.name) for item in names]
                case ast.ImportFrom(module, names, level):
                    found += [(level, f"{module or ''}.{item.name}") for item in names]
                case ast.Call(function, [ast.Constant(str(name)), *_]):
                    if ast.unparse(function).endswith(("import_module", "__import__")):
                        found.append((0, name))
    return found
