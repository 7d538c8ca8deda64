"""A run's events, and what they amount to."""

import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal

from grpo_frontier.records.metrics import METRICS, Summary, describe

_OF_THE_END = ("reward/eval_after", "reward/area")  # a resume outdates them
_WARM_MEDIANS = [name for name, metric in METRICS.items() if metric.summary is Summary.WARM_MEDIAN]

# Only `RunFolder.outcome` gives "running". No file holds it.
Status = Literal["ok", "oom", "diverged", "timeout", "crashed", "interrupted", "running"]
EventKind = Literal[
    "start", "resume", "setup", "phase", "peaks", "step", "eval", "summary", "notice",
    "checkpoint", "model", "stop", "end",
]  # fmt: skip


@dataclass(frozen=True)
class Event:
    """One line of `events.jsonl`. A last line without its newline is still being written.

    start       a worker began; a resumed run has several. info: format, and the pid to signal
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
    time: float = field(default_factory=time.time)  # Unix seconds


def by_step(events: list[Event], kind: EventKind) -> dict[int, Event]:
    """The events of that kind, less those that a resume went back behind."""
    found: dict[int, Event] = {}
    for event in events:
        if event.kind == "resume":
            found = {step: kept for step, kept in found.items() if step <= (event.step or 0)}
        elif event.kind == kind:
            found[event.step or 0] = event
    return found


def latest_worker(events: list[Event], kind: EventKind) -> list[dict[str, Any]]:
    """The `info` of each event of that kind since the latest `start`."""
    began = max((n for n, event in enumerate(events) if event.kind == "start"), default=0)
    return [event.info for event in events[began:] if event.kind == kind]


def last_phase(events: list[Event]) -> str | None:
    phases = latest_worker(events, "phase")
    return phases[-1]["phase"] if phases else None


def result_fields(events: list[Event], unrecorded_end: dict[str, Any]) -> dict[str, Any]:
    """Those of a `RunResult`, but for its spec."""
    end = [*latest_worker(events, "end"), unrecorded_end][0]  # the first to fail names the cause
    steps = [event.step or 0 for event in events if event.kind in ("resume", "step")]
    notices = [event.info["message"] for event in events if event.kind == "notice"]
    return setup(events) | {
        "status": end["status"],
        "summary": _summary(events),
        "steps": steps[-1] if steps else 0,
        "phase": None if end["status"] == "ok" else end.get("phase", last_phase(events)),
        "message": end.get("message"),
        "bad_input": end.get("bad_input", False),
        "notices": list(dict.fromkeys(notices)),
    }


def setup(events: list[Event]) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {"effective": {}, "hardware": {}, "versions": {}}
    for event in events:
        if event.kind == "setup":
            for name, values in event.info.items():
                found[name] |= values
    return found


def planned_steps(effective: Mapping[str, Any]) -> int | None:
    """From a run's effective settings. Under `train.epochs` only the worker knows the number."""
    return effective.get("train.steps")


def _summary(events: list[Event]) -> dict[str, float]:
    summary: dict[str, float] = {}
    for event in events:
        if event.kind == "start":
            summary = {
                name: value
                for name, value in summary.items()
                if name not in _OF_THE_END and describe(name).summary is not Summary.LAST_EVALUATION
            }
        elif event.kind == "peaks":
            summary |= {k: max(v, summary.get(k, v)) for k, v in event.metrics.items()}
        elif event.kind == "summary":
            summary |= event.metrics

    # A process's first step pays for allocation and graph capture, so it is in no median.
    marks = [event for event in events if event.kind in ("start", "step")]
    warm = {id(step) for before, step in pairwise(marks) if before.kind == "step"}
    timed = [step.metrics for step in by_step(events, "step").values() if id(step) in warm]
    for name in _WARM_MEDIANS:
        if values := [metrics[name] for metrics in timed if name in metrics]:
            summary[name] = statistics.median(values)
    return summary
