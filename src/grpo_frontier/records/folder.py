"""The run folder: the worker appends events to it, and the result is computed from them."""

import json
import math
import os
import re
import statistics
import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple, Self, cast

from grpo_frontier.errors import BadInput
from grpo_frontier.records.files import append_to_file, is_disk_full, lock, replace_file
from grpo_frontier.records.metrics import METRICS, Summary, describe
from grpo_frontier.spec import RunSpec
from grpo_frontier.spec.redact import redact

FORMAT = 1
_NO_END = "The worker stopped without a result."
_CUT_SHORT = "The run was cut short, and recorded no end."
_OF_THE_END = ("reward/eval_after", "reward/area")  # a resume outdates them
# Control characters that JSON leaves bare, and those at which `str.splitlines` would break.
_UNSAFE_IN_A_LINE = re.compile(r"[\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_WARM_MEDIANS = [name for name, metric in METRICS.items() if metric.summary is Summary.WARM_MEDIAN]

# Only `RunFolder.outcome` gives "running". No file holds it.
Status = Literal["ok", "oom", "diverged", "timeout", "crashed", "interrupted", "running"]
EventKind = Literal[
    "start", "resume", "setup", "phase", "peaks", "step", "eval", "summary", "notice",
    "checkpoint", "model", "stop", "end",
]  # fmt: skip


@dataclass(frozen=True)
class Event:
    """One line of `events.jsonl`.

    start       a worker began; a resumed run has several. info: format, pid
    resume      step: the checkpoint that it goes on from; the later steps so far no longer count
    setup       info: any of effective, hardware, versions, each a flat mapping
    phase       info: phase, which lasts until the next one
    peaks       metrics: memory peaks so far
    step        step (from 1) and its metrics
    eval        step (from 0) and the metrics of the held-out prompts after it
    summary     metrics: whole-run metrics
    notice      info: message, for the user
    checkpoint  step: a checkpoint is complete
    model       step: the model of that step is saved
    stop        the run is to save and end; any end but ok then has this event's info
    end         info: status, and on failure phase, message, bad_input
    """

    kind: EventKind
    step: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    info: dict[str, Any] = field(default_factory=dict)
    time: float = field(default_factory=time.time)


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
        data = _read_versioned(path)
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
        is_saved = path in (run.model_dir, run.best_model_dir) or exported_step(path) is not None
        return run if is_saved and run.spec_file.is_file() else None

    def exported_model_dir(self, step: int) -> Path:
        return self.path / f"model-step-{step}"

    def last_checkpoint(self) -> int | None:
        """The step that a resume would go on from."""
        names = (path.name.removeprefix("step-") for path in self.checkpoints_dir.glob("step-*"))
        return max((int(name) for name in names if name.isdecimal()), default=None)

    def checkpoint_dir(self, step: int) -> Path:
        return self.checkpoints_dir / f"step-{step}"

    def model_step(self) -> int | None:
        """The step of the model in `model/`, where the run has recorded it."""
        steps = [event.step for event in self.read_events()[0] if event.kind == "model"]
        return steps[-1] if steps else None

    def write_spec(self, spec: RunSpec) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        data = {"format": FORMAT, **spec.to_dict()}  # not masked, which would change the run
        replace_file(self.spec_file, (json.dumps(data, indent=2) + "\n").encode())

    def read_spec(self) -> RunSpec:
        data = _read_versioned(self.spec_file)
        data.pop("format", None)
        return RunSpec.from_record(data)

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
        return {number: step.metrics for number, step in _steps(self.read_events()[0]).items()}

    def evaluations(self) -> dict[int, dict[str, float]]:
        """The held-out curve: each evaluation's metrics, by the steps done before it."""
        found: dict[int, dict[str, float]] = {}
        for event in self.read_events()[0]:
            if event.kind == "resume":
                found = {n: metrics for n, metrics in found.items() if n <= (event.step or 0)}
            elif event.kind == "eval":
                found[event.step or 0] = event.metrics
        return found

    def effective(self) -> dict[str, Any]:
        """The settings that took effect, as the run's workers have recorded them so far."""
        return _fold({}, self.read_events()[0], {"status": "running"}).effective

    def best_score(self) -> tuple[int, float] | None:
        """The step and the held-out reward of the model in `best_model/`."""
        if not self.best_score_file.exists():
            return None
        data = _read_versioned(self.best_score_file)
        return data["step"], data["reward"]

    def result(self, status: Status = "crashed", message: str = _NO_END) -> RunResult:
        """What the events amount to. The arguments apply only if the worker recorded no end."""
        events, _ = self.read_events()
        end = _pending_stop(events) or {"status": status, "message": message}
        return _fold(self.read_spec().to_dict(), events, end).found_in(self.path)

    def outcome(self) -> RunResult:
        """How the run stands, for every reader. `result.json` counts while the events agree."""
        return self._outcome().found_in(self.path)

    def _outcome(self) -> RunResult:
        live = self.is_being_run()  # first, because a worker records its end before it lets go
        events, _ = self.read_events()
        if live and not _has_ended(events):
            return _fold(self.read_spec().to_dict(), events, {"status": "running"})
        if self.result_file.exists() or not self.spec_file.exists():
            stored = RunResult._load(self.result_file)
            if _agrees(stored, events):
                return stored
        spec = self.read_spec().to_dict() if self.spec_file.exists() else stored.spec
        end = _pending_stop(events) or {"status": "interrupted", "message": _CUT_SHORT}
        return _fold(spec, events, end)

    def claim(self) -> IO[bytes]:
        """Be the folder's only worker, until the returned file is closed or the process ends."""
        file = self.events_file.open("ab")
        if not lock(file.fileno(), wait_s=0.5):  # `is_being_run` holds the lock for a moment
            file.close()
            raise self.still_going()
        return file

    def is_being_run(self) -> bool:
        try:
            with self.events_file.open("rb") as file:
                return not lock(file.fileno(), shared=True)
        except FileNotFoundError:
            return False

    def still_going(self) -> BadInput:
        return BadInput(f"The run in {self.path} is still going. Wait for it to end, or stop it.")

    def cannot_write(self, error: BaseException) -> str:
        """The message for a write that failed."""
        text = str(error).strip().partition("\n")[0]
        if is_disk_full(error):
            return f"The disk is full ({text}). Free some space."
        return f"Cannot write to {self.path} ({text})."

    def record_stop(self, status: Status, message: str, bad_input: bool = False) -> None:
        """Name the cause of an end that is still to come, unless it has been named."""
        events, _ = self.read_events()
        if not (_has_ended(events) or _pending_stop(events)):
            phase = _fold({}, events, {"status": status}).phase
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
        if _has_ended(events):
            return
        phase = phase or _fold({}, events, {"status": status}).phase
        how: dict[str, Any] = {"phase": phase, "message": message, "bad_input": bad_input}
        if status != "ok" and (stop := _pending_stop(events)):
            if status in ("oom", "diverged", "crashed"):
                self.emit("notice", message=f"The run failed while it was stopping. {message}")
            self.emit("end", **stop)
        else:
            self.emit("end", status=status, **({} if status == "ok" else how))

    def conclude(self, status: Status = "crashed", message: str = _NO_END) -> RunResult:
        """Write `result` to `result.json`."""
        result = self.result(status, message)
        write_json(self.result_file, asdict(result))
        return result


def exported_step(model: Path) -> int | None:
    """The step of a model that `export` saved under its usual name."""
    match = re.fullmatch(r"model-step-([0-9]+)", model.name)
    return int(match[1]) if match else None


def _pending_stop(events: list[Event]) -> dict[str, Any] | None:
    """The first `stop` of the latest worker."""
    found = None
    for event in events:
        if event.kind == "start":
            found = None
        elif event.kind == "stop":
            found = found or event.info
    return found


def _has_ended(events: list[Event]) -> bool:
    marks = (event.kind for event in reversed(events) if event.kind in ("start", "end"))
    return next(marks, None) == "end"


def _agrees(stored: RunResult, events: list[Event]) -> bool:
    """Whether a `result.json` describes the latest worker, and not one that it resumed."""
    if not any(event.kind == "start" for event in events):
        return True
    latest = _fold({}, events, {"status": stored.status})
    if (latest.status, latest.steps) != (stored.status, stored.steps):
        return False
    # On a full disk, whoever saw the worker die may have had room for the result only.
    ends = [(e.info["status"], e.info.get("message")) for e in events if e.kind == "end"]
    is_news = stored.status != "ok" and (stored.status, stored.message) not in ends
    return _has_ended(events) or is_news


class _Step(NamedTuple):
    metrics: dict[str, float]
    warm: bool  # a process's first step pays for allocation and graph capture


def _steps(events: list[Event]) -> dict[int, _Step]:
    """The steps that count, by number."""
    steps: dict[int, _Step] = {}
    warm = False
    for event in events:
        match event.kind:
            case "start":
                warm = False
            case "resume":
                steps = {n: step for n, step in steps.items() if n <= (event.step or 0)}
            case "step":
                steps[event.step or 0], warm = _Step(event.metrics, warm), True
    return steps


def _fold(spec: dict[str, Any], events: list[Event], unrecorded_end: dict[str, Any]) -> RunResult:
    summary: dict[str, float] = {}
    setup: dict[str, dict[str, Any]] = {"effective": {}, "hardware": {}, "versions": {}}
    notices: list[str] = []
    end, phase, steps = None, None, 0
    for event in events:
        match event.kind:
            case "start":
                end, phase = None, None
                summary = {
                    name: value
                    for name, value in summary.items()
                    if name not in _OF_THE_END
                    and describe(name).summary is not Summary.LAST_EVALUATION
                }
            case "resume" | "step":
                steps = event.step or 0
            case "setup":
                for name, values in event.info.items():
                    setup[name] |= values
            case "phase":
                phase = event.info["phase"]
            case "peaks":
                summary |= {k: max(v, summary.get(k, v)) for k, v in event.metrics.items()}
            case "summary":
                summary |= event.metrics
            case "notice":
                notices.append(event.info["message"])
            case "end":
                end = end or event.info  # the first rank to fail names the cause
    timed = [step.metrics for step in _steps(events).values() if step.warm]
    for name in _WARM_MEDIANS:
        if values := [metrics[name] for metrics in timed if name in metrics]:
            summary[name] = statistics.median(values)
    end = end or unrecorded_end
    return RunResult(
        status=end["status"],
        spec=spec,
        summary=summary,
        steps=steps,
        phase=None if end["status"] == "ok" else end.get("phase", phase),
        message=end.get("message"),
        bad_input=end.get("bad_input", False),
        notices=list(dict.fromkeys(notices)),
        effective=setup["effective"],
        hardware=setup["hardware"],
        versions=setup["versions"],
    )


def append_lines(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """As UTF-8, with the letters of every language unescaped."""
    text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in redact(list(rows)))
    append_to_file(path, _UNSAFE_IN_A_LINE.sub(lambda m: f"\\u{ord(m[0]):04x}", text).encode())


def write_json(path: Path, data: Mapping[str, Any]) -> None:
    replace_file(path, (json.dumps(redact(data), indent=2) + "\n").encode())


def _read_versioned(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise BadInput(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(data, dict):
        raise BadInput(f"{path} must hold a JSON object.")
    if data.get("format", FORMAT) != FORMAT:
        raise BadInput(
            f"{path} has format {data['format']}, and this version reads format {FORMAT}. "
            "Upgrade grpo-frontier."
        )
    return data
