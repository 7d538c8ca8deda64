"""The run folder: the worker appends events to it, and the result is computed from them."""

import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import IO, Any, Self, cast

from grpo_frontier.errors import BadInput, first_line
from grpo_frontier.records.display import as_html
from grpo_frontier.records.events import (
    Event,
    EventKind,
    Status,
    by_step,
    last_phase,
    latest_worker,
    result_fields,
    setup,
)
from grpo_frontier.records.files import is_disk_full, keep_objects, lock, replace_file
from grpo_frontier.records.json_files import (
    FORMAT,
    append_lines,
    read_json,
    read_versioned,
    write_json,
)
from grpo_frontier.spec import RunSpec, flatten

_NO_END = "The worker stopped without a result."
_CUT_SHORT = "The run was cut short, and recorded no end."


@dataclass(frozen=True)
class RunResult:
    status: Status
    spec: dict[str, Any]
    summary: dict[str, float] = field(default_factory=dict)
    steps: int = 0
    phase: str | None = None
    message: str | None = None
    bad_input: bool = False
    notices: list[str] = field(default_factory=list)
    effective: dict[str, Any] = field(default_factory=dict)
    hardware: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    format: int = FORMAT
    # Where it was read, as an absolute path. It is no field, since a folder may be moved: results
    # are stored and compared without it.
    folder = cast(Path | None, None)

    def found_in(self, folder: Path) -> Self:
        object.__setattr__(self, "folder", folder.absolute())
        return self

    @property
    def curves(self) -> dict[str, dict[int, float]]:
        """Each metric's values by step, the held-out ones included. They are read from `folder`."""
        events, _ = RunFolder(self.folder).read_events() if self.folder else ([], 0)
        curves: dict[str, dict[int, float]] = {}
        for step, event in (*by_step(events, "eval").items(), *by_step(events, "step").items()):
            for name, value in event.metrics.items():
                curves.setdefault(name, {})[step] = value
        return curves

    def _repr_html_(self) -> str:
        facts = {name: getattr(self, name) for name in ("status", "message", "steps", "folder")}
        return as_html(facts | {"device": self.effective.get("device")}, self.summary, self.curves)

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return asdict(self) | {"folder": self.folder and str(self.folder)}

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "RunResult":
        """The outcome of a run, given its folder or its `result.json`; or a copy of that file."""
        path = Path(path).expanduser()
        if path.is_dir():
            return RunFolder(path).outcome()
        folder = RunFolder(path.parent)
        return folder.outcome() if path == folder.result_file else cls._load(path)

    @classmethod
    def _load(cls, path: Path) -> "RunResult":
        data = read_versioned(path)
        if not isinstance(data.get("status"), str) or "spec" not in data:
            raise BadInput(f"{path} is not a run's result.json: it has no status or no spec.")
        return cls(**{item.name: data[item.name] for item in fields(cls) if item.name in data})


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = path = Path(path)
        self.spec_file = path / "spec.json"
        self.events_file = path / "events.jsonl"
        self.samples_file = path / "samples.jsonl"
        self.log_file = path / "worker.log"
        self.result_file = path / "result.json"
        self.model_dir = path / "model"
        self.best_model_dir = path / "best_model"
        self.best_score_file = self.best_model_dir / "evaluation.json"
        self.checkpoints_dir = path / "checkpoints"

    @classmethod
    def of_model(cls, name: str) -> "RunFolder | None":
        """The run that saved this model folder, if it still lies in one."""
        path = Path(os.path.realpath(os.path.expanduser(name)))
        run = cls(path.parent)
        is_saved = path in (run.model_dir, run.best_model_dir) or _exported_step(path) is not None
        return run if is_saved and run.spec_file.is_file() else None

    def exported_model_dir(self, step: int) -> Path:
        return self.path / f"model-step-{step}"

    def last_checkpoint(self) -> int | None:
        """The step that a resume would go on from."""
        names = (path.name.removeprefix("step-") for path in self.checkpoints_dir.glob("step-*"))
        return max((int(name) for name in names if name.isdecimal()), default=None)

    def checkpoint_dir(self, step: int) -> Path:
        return self.checkpoints_dir / f"step-{step}"

    def step_of(self, model: Path) -> int:
        """The steps that one of the run's saved models was trained for."""
        best = self.best_score() if model.name == self.best_model_dir.name else None
        return best[0] if best else _exported_step(model) or self.outcome().steps

    def model_step(self) -> int | None:
        """The step of the model in `model/`, where the run has recorded it."""
        steps = [event.step for event in self.read_events()[0] if event.kind == "model"]
        return steps[-1] if steps else None

    def write_spec(self, spec: RunSpec) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        keep_objects(flatten(spec.to_dict()), self.path)
        # It is not masked, which would change the run.
        data = {"format": FORMAT, **spec.with_objects_in("").to_dict()}
        replace_file(self.spec_file, (json.dumps(data, indent=2) + "\n").encode())

    def read_spec(self) -> RunSpec:
        data = read_versioned(self.spec_file)
        data.pop("format", None)
        return RunSpec.from_record(data)

    def spec_to_load(self) -> RunSpec:
        """The same, with the whole path of each object that is stored here."""
        return self.read_spec().with_objects_in(self.path.absolute())

    def emit(
        self,
        kind: EventKind,
        step: int | None = None,
        metrics: Mapping[str, float] | None = None,
        **info: Any,
    ) -> None:
        """Append an event. A metric that is not finite was not measured, and is left out."""
        finite = {name: value for name, value in (metrics or {}).items() if math.isfinite(value)}
        append_lines(self.events_file, [asdict(Event(kind, step, finite, info))])

    def read_events(self, offset: int = 0) -> tuple[list[Event], int]:
        """The whole events from byte `offset` on, and the offset to go on from."""
        try:
            with self.events_file.open("rb") as file:
                file.seek(offset)
                data = file.read()
        except FileNotFoundError:
            return [], offset
        whole = data[: data.rfind(b"\n") + 1]  # the rest is still being written
        events = []
        for line in whole.splitlines():
            try:
                events.append(Event(**json.loads(line)))
            except (ValueError, TypeError):  # cut short by a kill or a full disk
                continue
        return events, offset + len(whole)

    def curves(self) -> dict[int, dict[str, float]]:
        """Each recorded step's metrics."""
        return {n: event.metrics for n, event in by_step(self.read_events()[0], "step").items()}

    def evaluations(self) -> dict[int, dict[str, float]]:
        """The held-out curve: each evaluation's metrics, by the steps done before it."""
        return {n: event.metrics for n, event in by_step(self.read_events()[0], "eval").items()}

    def effective(self) -> dict[str, Any]:
        """The settings that took effect, as the run's workers have recorded them so far."""
        return setup(self.read_events()[0])["effective"]

    def best_score(self) -> tuple[int, float] | None:
        """The step and the held-out reward of the model in `best_model/`."""
        if not self.best_score_file.exists():
            return None
        data = read_versioned(self.best_score_file)
        return data["step"], data["reward"]

    def result(self, status: Status = "crashed", message: str = _NO_END) -> RunResult:
        """What the events amount to. The arguments apply only if the worker recorded no end."""
        spec, (events, _) = self.read_spec().to_dict(), self.read_events()
        return _result(spec, events, status, message).found_in(self.path)

    def outcome(self) -> RunResult:
        """How the run stands, for every reader. `result.json` counts while the events agree."""
        return self._outcome().found_in(self.path)

    def _outcome(self) -> RunResult:
        live = self.is_being_run()  # first, because a worker records its end before it lets go
        events, _ = self.read_events()
        if live and not latest_worker(events, "end"):
            running = result_fields(events, {"status": "running"})
            return RunResult(spec=self.read_spec().to_dict(), **running)
        if self.result_file.exists() or not self.spec_file.exists():
            stored = RunResult._load(self.result_file)
            if _agrees(stored, events):
                return stored
        spec = self.read_spec().to_dict() if self.spec_file.exists() else stored.spec
        return _result(spec, events, "interrupted", _CUT_SHORT)

    def claim(self) -> IO[bytes]:
        """Be the folder's only worker, until the returned file is closed or the process ends."""
        file = self.events_file.open("ab")
        if not lock(file.fileno(), wait_s=0.5):  # `is_being_run` holds the lock for a moment
            file.close()
            raise self.still_going()
        return file

    def is_being_run(self) -> bool:
        """Always False on a file system without locks, where a live run reads as interrupted."""
        try:
            with self.events_file.open("rb") as file:
                return not lock(file.fileno(), shared=True)
        except FileNotFoundError:
            return False

    def still_going(self) -> BadInput:
        return BadInput(f"The run in {self.path} is still going. Wait for it to end, or stop it.")

    def cannot_write(self, error: BaseException) -> str:
        """The message for a write that failed."""
        text = first_line(error)
        if is_disk_full(error):
            return f"The disk is full ({text}). Free some space."
        return f"Cannot write to {self.path} ({text})."

    def record_stop(self, status: Status, message: str, bad_input: bool = False) -> None:
        """Name the cause of an end that is still to come, unless it has been named."""
        events, _ = self.read_events()
        if not (latest_worker(events, "end") or latest_worker(events, "stop")):
            phase = last_phase(events)
            self.emit("stop", status=status, message=message, phase=phase, bad_input=bad_input)

    def record_end(
        self,
        status: Status,
        message: str | None = None,
        phase: str | None = None,
        bad_input: bool = False,
    ) -> None:
        """Append an `end`, unless the latest worker has one: the first to know names the cause."""
        events, _ = self.read_events()
        if latest_worker(events, "end"):
            return
        if status == "ok":
            self.emit("end", status=status)
        elif stops := latest_worker(events, "stop"):
            if status in ("oom", "diverged", "crashed"):
                self.emit("notice", message=f"The run failed while it was stopping. {message}")
            self.emit("end", **stops[0])
        else:
            phase = phase or last_phase(events)
            self.emit("end", status=status, phase=phase, message=message, bad_input=bad_input)

    def conclude(self, status: Status = "crashed", message: str = _NO_END) -> RunResult:
        """Write `result` to `result.json`."""
        result = self.result(status, message)
        write_json(self.result_file, asdict(result))
        return result


def _exported_step(model: Path) -> int | None:
    """The step of a model that `export` saved under its usual name."""
    match = re.fullmatch(r"model-step-([0-9]+)", model.name)
    return int(match[1]) if match else None


def checkpoint_state(checkpoint: Path) -> dict[str, Any]:
    """Its `state.json`, which has its `step` and the `release` that wrote it."""
    state = read_json(checkpoint / "state.json")
    if not isinstance(state.get("step"), int):
        raise BadInput(f"{checkpoint} is not a checkpoint: its state.json gives no step.")
    return state


def _result(spec: dict[str, Any], events: list[Event], status: Status, message: str) -> RunResult:
    """The status and the message apply only if the latest worker recorded no end and no stop."""
    end = [*latest_worker(events, "stop"), {"status": status, "message": message}][0]
    return RunResult(spec=spec, **result_fields(events, end))


def _agrees(stored: RunResult, events: list[Event]) -> bool:
    """Whether a `result.json` describes the latest worker, and not one that it resumed."""
    if not any(event.kind == "start" for event in events):
        return True
    latest = result_fields(events, {"status": stored.status})
    if (latest["status"], latest["steps"]) != (stored.status, stored.steps):
        return False
    # On a full disk, whoever saw the worker die may have had room for the result only.
    ends = [(e.info["status"], e.info.get("message")) for e in events if e.kind == "end"]
    is_news = stored.status != "ok" and (stored.status, stored.message) not in ends
    return bool(latest_worker(events, "end")) or is_news
