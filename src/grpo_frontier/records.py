"""The run folder: the worker appends events to it, and the result is computed from them."""

import json
import math
import os
import statistics
import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, NamedTuple

from grpo_frontier.errors import BadInput
from grpo_frontier.metrics import METRICS, Summary
from grpo_frontier.metrics import OVER_THE_RUN as OVER_THE_RUN
from grpo_frontier.redact import redact
from grpo_frontier.spec import RunSpec

FORMAT = 1
_NO_END = "The worker stopped without a result."
_WARM_MEDIANS = [name for name, metric in METRICS.items() if metric.summary is Summary.WARM_MEDIAN]

Status = Literal["ok", "oom", "diverged", "timeout", "crashed", "interrupted"]
EventKind = Literal[
    "start", "resume", "setup", "phase", "peaks", "step", "summary", "notice", "checkpoint", "end"
]


@dataclass(frozen=True)
class Event:
    """One line of `events.jsonl`.

    start       a worker began; a resumed run has several. info: format, pid
    resume      step: the checkpoint that it goes on from; the later steps so far no longer count
    setup       info: any of effective, hardware, versions, each a flat mapping
    phase       info: phase, which lasts until the next one
    peaks       metrics: memory peaks so far
    step        step (from 1) and its metrics
    summary     metrics: whole-run metrics
    notice      info: message, for the user
    checkpoint  step: a checkpoint is complete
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

    @classmethod
    def read(cls, path: Path) -> "RunResult":
        """Load a `result.json`, given the file or its run folder."""
        path = path / "result.json" if path.is_dir() else path
        data = _read_versioned(path)
        if not {"status", "spec"} <= data.keys():
            raise BadInput(f"{path} is not a run's result.json: it has no status or no spec.")
        return cls(**{item.name: data[item.name] for item in fields(cls) if item.name in data})


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.spec_file = path / "spec.json"
        self.events_file = path / "events.jsonl"
        self.samples_file = path / "samples.jsonl"
        self.log_file = path / "worker.log"
        self.result_file = path / "result.json"
        self.model_dir = path / "model"
        self.checkpoints_dir = path / "checkpoints"

    def write_spec(self, spec: RunSpec) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        write_json(self.spec_file, {"format": FORMAT, **spec.to_dict()})

    def read_spec(self) -> RunSpec:
        data = _read_versioned(self.spec_file)
        data.pop("format", None)
        return RunSpec.from_dict(data)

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
            except ValueError:  # cut short by a kill or a full disk
                continue
        return events, offset + len(whole)

    def curves(self) -> dict[int, dict[str, float]]:
        """Each recorded step's metrics."""
        return {number: step.metrics for number, step in _steps(self.read_events()[0]).items()}

    def result(self, status: Status = "crashed", message: str = _NO_END) -> RunResult:
        """What the events amount to. The arguments apply only if the worker recorded no end."""
        events, _ = self.read_events()
        return _fold(self.read_spec(), events, {"status": status, "message": message})

    def conclude(self, status: Status = "crashed", message: str = _NO_END) -> RunResult:
        """Write `result` to `result.json`."""
        result = self.result(status, message)
        write_json(self.result_file, asdict(result))
        return result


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


def _fold(spec: RunSpec, events: list[Event], unrecorded_end: dict[str, Any]) -> RunResult:
    summary: dict[str, float] = {}
    setup: dict[str, dict[str, Any]] = {"effective": {}, "hardware": {}, "versions": {}}
    notices: list[str] = []
    end, phase, steps = None, None, 0
    for event in events:
        match event.kind:
            case "start":
                end, phase = None, None
                summary.pop("reward/eval_after", None)  # it described weights that now move on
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
        spec=spec.to_dict(),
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
    """Append JSON lines in one write, on a fresh line even if the last writer was cut short."""
    text = "".join(json.dumps(row) + "\n" for row in redact(list(rows))).encode()
    with path.open("a+b") as file:
        if file.tell():
            file.seek(-1, os.SEEK_END)
            text = text if file.read(1) == b"\n" else b"\n" + text
        file.write(text)


def write_json(path: Path, data: Mapping[str, Any]) -> None:
    """Replace a file in one step, so that a reader sees the old or the new and never a part."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_text(json.dumps(redact(data), indent=2) + "\n")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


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
