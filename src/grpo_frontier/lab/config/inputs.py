"""The user's files that a run reads: that they exist, and whether they have changed."""

import functools
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

from grpo_frontier.errors import BadInput
from grpo_frontier.spec import RunSpec

_WEIGHTS = (".safetensors", ".bin", ".pt")
_WEIGHTS_SAMPLE = 2**20  # bytes read from each end of a file of weights


def fingerprints(spec: RunSpec) -> dict[str, str]:
    """A digest of each input file, by its path. Raises `BadInput` if one is missing."""
    spec.task.check_has_rows()
    digests = {}
    for key, name in _named_files(spec.with_environment()):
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


def identity(spec: RunSpec) -> str:
    """Equal for two runs that would do the same work on the same files."""
    return short_hash([spec.with_environment().hash(), *fingerprints(spec).values()])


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
        code = {
            "task.rewards": task.rewards,
            "task.tools": task.tools,
            "task.environment": [task.environment or ""],
        }
        for key, entries in code.items():
            for source in (entry.rpartition(":")[0] for entry in entries):
                module = f"{source.replace('.', '/')}.py"
                if source.endswith(".py"):
                    named.append((key, source))
                elif source and _exists(module):
                    named.append((key, module))
    return [(key, name) for key, name in named if name]


def _fingerprint(name: str) -> str:
    path = Path(os.path.expanduser(name))
    files = _visible_files(path) if path.is_dir() else [path]
    return short_hash([_digest(file.resolve(), *_stamp(file)) for file in files])


def _exists(name: str) -> bool:
    return os.path.exists(os.path.expanduser(name))  # False too for a template, which is no path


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
