"""`run.json`: what the lab knows about a run that the worker does not."""

import os
import re
import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.inputs import fingerprints, identity, short_hash
from grpo_frontier.records import FORMAT, RunFolder, write_json
from grpo_frontier.records.json_files import read_versioned
from grpo_frontier.spec import RECORD_KEYS, RunSpec
from grpo_frontier.spec.redact import redact

_LONGEST_VALUE = 40


@dataclass(frozen=True)
class RunLabel:
    name: str
    overrides: list[str] = field(default_factory=list)  # on conf/config.yaml; they give the spec
    identity: str | None = None  # of the settings and the input files
    sweep: str | None = None
    trial: int | None = None
    inputs: dict[str, str] = field(default_factory=dict)  # a digest of each input file
    id: str = field(default_factory=lambda: uuid.uuid4().hex)  # ties the folder to its MLflow run
    format: int = FORMAT
    tuning: bool = False  # made only to choose a value for its trial, and not to be reported
    working_dir: str | None = None  # where its relative paths start

    @classmethod
    def of(
        cls,
        spec: RunSpec,
        name: str,
        overrides: Sequence[str],
        sweep: str | None = None,
        trial: int | None = None,
    ) -> Self:
        given = name, list(overrides), identity(spec), sweep, trial, fingerprints(spec)
        return cls(*given, working_dir=os.getcwd())

    def home(self, folder: RunFolder) -> Path:
        """Where the run's relative paths start. A project may be moved or copied with its runs."""
        output_dir, path = Path(folder.read_spec().output_dir), folder.path.resolve()
        around = [place for place in path.parents if place / output_dir in path.parents[1:3]]
        places = [] if output_dir.is_absolute() else around
        places += [Path(self.working_dir)] if self.working_dir else []
        holding = (
            place
            for place in places
            if place.is_dir() and all((place / os.path.expanduser(n)).exists() for n in self.inputs)
        )
        return next(holding, Path.cwd())

    def write(self, folder: RunFolder) -> None:
        write_json(folder.path / "run.json", asdict(self))

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        """A folder that a bare worker made has no label, and gets the same one wherever it lies."""
        file = folder.path / "run.json"
        if file.exists():
            return read_record(cls, file)
        events, _ = folder.read_events()
        origin = [folder.read_spec().hash(), events[0].time if events else folder.path.name]
        return cls(folder.path.resolve().name, id=short_hash(origin))


def read_record(cls: Any, file: Path) -> Any:
    """One of the lab's JSON files as the dataclass that wrote it."""
    data = read_versioned(file)
    try:
        return cls(**{item.name: data[item.name] for item in fields(cls) if item.name in data})
    except TypeError as error:
        raise BadInput(f"{file} is damaged: {error}.") from None


def name_from(overrides: Sequence[str]) -> str:
    """A run's name: the overrides that set it apart, with long values cut."""
    parts = []
    for text in redact(list(overrides)):
        key, _, value = " ".join(text.split()).partition("=")
        if len(value) > _LONGEST_VALUE:
            value = f"{value[: _LONGEST_VALUE // 2]}…{value[-_LONGEST_VALUE // 2 :]}"
        if key not in RECORD_KEYS and not key.startswith(("hydra.", "hydra/")):
            parts.append(f"{key}={value}")
    return " ".join(parts)[:250] or "default"


def slug(name: str) -> str:
    """A name as part of a path that needs no quoting, in a shell or in an override."""
    return re.sub(r"[^A-Za-z0-9_.]+", "-", name)[:60].strip("-.") or "run"
