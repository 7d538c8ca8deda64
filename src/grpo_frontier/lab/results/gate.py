"""`grpo-frontier gate`: is a run worse than its baseline? Every check is one-sided."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.console.outcome import Outcome
from grpo_frontier.lab.console.terminal import format_metric, say
from grpo_frontier.records import RunResult
from grpo_frontier.records.metrics import MEMORY, METRICS, PHASES, REWARD, TIME, Metric
from grpo_frontier.spec import RECORD_KEYS, RunSpec, flatten

MEANINGS = {
    "memory": "share by which a peak may grow",
    "time": "share by which the step time may grow; inf skips the check",
    "error": "share by which entropy and gradient error may grow",
    "reward": "amount by which held-out reward may fall",
}
_GATED = {name: metric for name, metric in METRICS.items() if metric.gated}


@dataclass(frozen=True)
class Tolerances:
    memory: float = 0.10
    time: float = 0.25
    error: float = 0.10
    reward: float = 0.10


@dataclass(frozen=True)
class Check:
    metric: str
    baseline: float | None
    run: float | None
    limit: float | None
    verdict: str  # ok, REGRESSED, NOT MEASURED or skipped
    why_skipped: str = ""

    @property
    def failed(self) -> bool:
        return self.verdict not in ("ok", "skipped")


def compare(baseline: RunResult, run: RunResult, tolerances: Tolerances) -> list[Check]:
    """A check for each gated metric of either run. Raises `BadInput` if they do not compare."""
    for name, tolerance in asdict(tolerances).items():
        if not tolerance >= 0:
            raise BadInput(f"--{name} {tolerance} must be 0 or more.")
    if baseline.status != "ok":
        raise BadInput(f"The baseline ended as {baseline.status}. A baseline must have finished.")
    unlike = run.hardware != baseline.hardware and (run.hardware or run.status == "ok")
    mixed = _only_evaluated(baseline) != _only_evaluated(run)
    if unlike and not mixed and min(tolerances.memory, tolerances.time) < math.inf:
        differences = "; ".join(_differences(baseline.hardware, run.hardware))
        raise BadInput(
            f"These runs are from unlike hardware ({differences}), so their memory and time do "
            "not compare. Record a baseline on this hardware, or compare only reward and error "
            "with --memory inf --time inf."
        )
    if not _GATED.keys() & baseline.summary.keys():
        raise BadInput(f"The baseline holds none of {', '.join(_GATED)}.")
    shared = any(result.effective.get("shared_device") for result in (baseline, run))
    return [
        Check(name, *values, None, "skipped", "only one of the two trained")
        if mixed and metric.quantity is not REWARD
        else _check(metric, *values, tolerances, shared)
        for name, metric in _GATED.items()
        if (values := (baseline.summary.get(name), run.summary.get(name))) != (None, None)
    ]


def _only_evaluated(result: RunResult) -> bool:
    return bool(_settings(result)["eval.only"])


def _check(
    metric: Metric, before: float | None, after: float | None, tolerances: Tolerances, shared: bool
) -> Check:
    quantity, sign = metric.quantity, 1 if metric.better == "lower" else -1
    tolerance = getattr(tolerances, quantity.name)
    skipped = partial(Check, metric.name, before, after, None, "skipped")
    if tolerance == math.inf:
        return skipped(f"--{quantity.name} inf")
    if quantity is TIME and shared:
        return skipped("a run shared its device")
    if before is None:
        return skipped("not in the baseline")
    # A reward has no natural zero, so its tolerance is an amount and not a share.
    allowed = tolerance if quantity is REWARD else before * tolerance + quantity.floor
    limit = before + sign * allowed
    if after is None:
        return Check(metric.name, before, after, limit, "NOT MEASURED")
    verdict = "REGRESSED" if sign * after > sign * limit else "ok"
    return Check(metric.name, before, after, limit, verdict)


def check(
    baseline_path: Path, run_path: Path, tolerances: Tolerances, strict: bool = False
) -> Outcome:
    """Print the comparison."""
    baseline, run = _read(baseline_path), _read(run_path)
    checks = compare(baseline, run, tolerances)
    header = ["metric", "verdict", "baseline", "run", "change", "limit"]
    terminal.table(header, [_row(item) for item in checks], text_columns=2)
    say()
    if any(result.effective.get("shared_device") for result in (baseline, run)):
        say("Time is not checked: one of the runs shared its device with another.")
    if any(item.failed and _GATED[item.metric].quantity is MEMORY for item in checks):
        say(_grown_phases(baseline, run, tolerances.memory))
    sections = {
        "Settings that differ": (_settings(baseline), _settings(run)),
        "What took effect differently": (baseline.effective, run.effective),
        "Hardware that differs": (baseline.hardware, run.hardware or baseline.hardware),
        "Versions that differ": (baseline.versions, run.versions),
    }
    for title, pair in sections.items():
        if differences := _differences(*pair):
            say("\n  ".join([f"{title}:", *differences]))

    verdict, passed = _verdict(run, checks, strict)
    say(verdict, "bold green" if passed else "bold red")
    rows = [asdict(item) for item in checks]
    document = {"passed": passed, "verdict": verdict.strip(), "status": run.status, "checks": rows}
    return Outcome(0 if passed else 1, document)


def _verdict(run: RunResult, checks: list[Check], strict: bool) -> tuple[str, bool]:
    if run.status != "ok":
        where = f" in the {run.phase} phase" if run.phase else ""
        return f"Regression: the run ended as {run.status}{where}. {run.message or ''}", False
    reasons = [f"{item.metric} ({item.why_skipped})" for item in checks if item.why_skipped]
    skipped = f" Skipped: {', '.join(reasons)}." if reasons else ""
    if failed := [item.metric for item in checks if item.failed]:
        return f"Regression in {', '.join(failed)}.{skipped}", False
    if not skipped:
        return "No regression.", True
    if strict:
        return f"Failed, because --strict allows no skipped check.{skipped}", False
    if len(reasons) == len(checks):
        return f"Nothing was checked.{skipped}", True
    return f"No regression in what was checked.{skipped}", True


def _read(path: Path) -> RunResult:
    result = RunResult.read(path)
    if result.status == "running":
        raise BadInput(f"The run in {path} is still going. Compare it once it has ended.")
    parts = (result.spec, result.summary, result.effective, result.hardware, result.versions)
    if not all(isinstance(part, dict) for part in parts):
        raise BadInput(f"{path} is not a run's result: one of its sections is not a JSON object.")
    for name, value in result.summary.items():
        if type(value) not in (int, float) or value != value:
            raise BadInput(f"{path} gives {name} as {value!r}, which is not a number.")
    return result


def _row(item: Check) -> list[str]:
    if item.run is None or item.baseline is None:
        change = "-"
    elif _GATED[item.metric].quantity in (MEMORY, TIME) and item.baseline:
        change = f"{item.run / item.baseline - 1:+.1%}"
    else:
        change = f"{item.run - item.baseline:+.3g}"
    before, after = format_metric(item.metric, item.baseline), format_metric(item.metric, item.run)
    limit = format_metric(item.metric, item.limit)
    return [item.metric, item.verdict, before, after, change, limit]


def _grown_phases(baseline: RunResult, run: RunResult, tolerance: float) -> str:
    growth = {}
    for phase in PHASES.values():
        before, after = baseline.summary.get(phase.peak), run.summary.get(phase.peak, 0)
        if before is not None and after > before * (1 + tolerance):
            growth[phase.name] = after - before
    if not growth:
        return "No phase that both runs have grew by more than the tolerance."
    ranked = sorted(growth.items(), key=lambda item: -item[1])
    return f"Memory grew in: {', '.join(f'{phase} (+{mib:,.0f} MiB)' for phase, mib in ranked)}."


def _settings(result: RunResult) -> dict[str, Any]:
    """A baseline from before a key was added ran with the value that its absence stands for."""
    settings = flatten(RunSpec().to_dict()) | flatten(result.spec)
    return {key: value for key, value in settings.items() if key not in RECORD_KEYS}


def _differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    def shown(values: Mapping[str, Any], key: str) -> str:
        return str(values.get(key, "absent"))[:80]

    keys = sorted(key for key in {*before, *after} if before.get(key) != after.get(key))
    return [f"{key}: {shown(before, key)} → {shown(after, key)}" for key in keys]
