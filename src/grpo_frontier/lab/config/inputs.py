"""The user's files that a run reads: that they exist, and whether they have changed."""

import functools
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.hub import adapter_base
from grpo_frontier.lab.config.imports import imported_files
from grpo_frontier.spec import RunSpec
from grpo_frontier.spec.objects import is_stored

_WEIGHTS = (".safetensors", ".bin", ".pt")
_WEIGHTS_SAMPLE = 2**20  # bytes read from each end of a file of weights


def fingerprints(spec: RunSpec) -> dict[str, str]:
    """A digest of each input file, by its path. Raises `BadInput` if one is missing.

    Stored objects are left out, since each run has its own copy, which is named for its content.
    """
    spec = spec.with_environment()
    digests = _digests(spec, [*_named_files(spec), *_indirect_files(spec)])
    return {name: x for name, x in digests.items() if not is_stored(name)}


def own_fingerprints(spec: RunSpec) -> dict[str, str]:
    """Only of the files that the settings name. Stored runs and sweeps are identified by these."""
    return _digests(spec, _named_files(spec.with_environment()))


def _digests(spec: RunSpec, files: list[tuple[str, str]]) -> dict[str, str]:
    spec.task.check_has_rows()
    digests = {}
    for key, name in files:
        try:
            digests[name] = _fingerprint(name)
        except FileNotFoundError:
            raise BadInput(
                f"{key} names {name}, which does not exist (looked for {Path(name).absolute()})."
            ) from None
        except OSError as error:
            raise BadInput(f"{key} names {name}, which cannot be read: {error.strerror}.") from None
    return digests


def changed_files(digests: Mapping[str, str]) -> list[str]:
    """Those of some earlier `fingerprints` that have been edited or removed since."""
    return [name for name, was in digests.items() if not _exists(name) or _fingerprint(name) != was]


def model_names(spec: RunSpec) -> set[str]:
    """The starting model, and its base if it is an adapter, as `fingerprints` names them."""
    base = adapter_base(spec.model)
    return {spec.model.name, base.name} if base else {spec.model.name}


def outdated(old: Mapping[str, str], new: Mapping[str, str]) -> bool:
    """Whether a file of the `old` fingerprints has other contents now. It may have moved."""
    return any(new.get(name, was) != was or was not in new.values() for name, was in old.items())


def identity(spec: RunSpec) -> str:
    """Equal for two runs that would do the same work on the files that they name."""
    return short_hash([spec.with_environment().hash(), *own_fingerprints(spec).values()])


def short_hash(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:12]


def _named_files(spec: RunSpec) -> list[tuple[str, str]]:
    task, model = spec.task, spec.model.name
    named = [("task.path", task.path), ("task.eval_path", task.eval_path)]
    if model.startswith(("/", "./", "../", "~")) or _exists(f"{model}/."):
        named.append(("model.name", model))
    if task.name != "synthetic":
        for key in ("chat_template", "prompt_template"):
            if (template := getattr(task, key)) and _exists(template):
                named.append((f"task.{key}", template))
    for key, source in _code(spec):
        module = f"{source.replace('.', '/')}.py"
        if source.endswith(".py"):
            named.append((key, source))
        elif _exists(module):
            named.append((key, module))
    return [(key, name) for key, name in named if name]


def _indirect_files(spec: RunSpec) -> list[tuple[str, str]]:
    """What the user's code imports, and the folders that stand where a hub id could."""
    base = adapter_base(spec.model)
    known = {Path(name).expanduser() for _, name in _named_files(spec)}
    folders = [("model.name", base and base.name), ("task.dataset", spec.task.dataset)]
    modules = imported_files([source for _, source in _code(spec)])
    return [(key, name) for key, name in folders if name and _exists(name)] + [
        ("An import", name) for name in modules if Path(name) not in known
    ]


def _code(spec: RunSpec) -> list[tuple[str, str]]:
    """Each key that names code of the user's, with that file or module."""
    task = spec.task
    entries = {
        "rewards": task.rewards,
        "tools": task.tools,
        "environment": [task.environment or ""],
    }
    return [
        (f"task.{key}", source)
        for key, names in entries.items()
        for name in names
        if task.name != "synthetic" and (source := name.rpartition(":")[0])
    ]


def _fingerprint(name: str) -> str:
    path = Path(os.path.expanduser(name))
    if is_stored(name) and path.exists():
        return path.parent.name
    files = _visible_files(path) if path.is_dir() else [path]
    return short_hash([_digest(file.resolve(), *_stamp(file)) for file in files])


def _exists(name: str) -> bool:
    return os.path.exists(os.path.expanduser(name))  # unlike Path.exists, it takes any long text


def _visible_files(folder: Path) -> list[Path]:
    return sorted(
        file
        for file in folder.rglob("*")
        if file.is_file() and not any(part[0] == "." for part in file.relative_to(folder).parts)
    )


def _stamp(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_ctime_ns


@functools.cache
def _digest(file: Path, size: int, changed_ns: int) -> str:
    with file.open("rb") as stream:
        if file.suffix not in _WEIGHTS or size <= 2 * _WEIGHTS_SAMPLE:
            return hashlib.file_digest(stream, "sha256").hexdigest()
        head = stream.read(_WEIGHTS_SAMPLE)
        stream.seek(-_WEIGHTS_SAMPLE, 2)
        return hashlib.sha256(head + stream.read() + str(size).encode()).hexdigest()
