"""Finding and reading the runs of a report. A folder that cannot be read is named and left out."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.lab.config.overrides import literal
from grpo_frontier.lab.results.comparison import with_curve
from grpo_frontier.lab.results.constraints import Constraint
from grpo_frontier.lab.results.labels import RunLabel
from grpo_frontier.lab.results.shareable import shareable_result
from grpo_frontier.lab.results.sweep import CONTROL, SWEEP_FILE, SweepRecord, Trial, is_sweep
from grpo_frontier.records import RunFolder, RunResult, Status
from grpo_frontier.records.metrics import Summary, describe
from grpo_frontier.spec import BudgetSpec, RunSpec

_RUN_FILES = ("spec.json", "result.json")
_COPIES = ("mlartifacts", "mlruns")  # MLflow keeps a spec.json of each run there
_POSITIVE = (Summary.PEAK, Summary.WARM_MEDIAN)
_WRONG_SHAPE = (TypeError, ValueError, KeyError, AttributeError)  # valid JSON, but not ours


@dataclass(frozen=True)
class Run:
    path: Path
    spec: RunSpec
    result: RunResult  # its status may also be pruned
    overrides: list[str]  # that run it again; for a trial of `fit`, the training that it stands for
    budget: BudgetSpec  # what it is judged against, which `fit` lifts for its last trial
    constraints: tuple[Constraint, ...] = ()
    trial: Trial | None = None  # that it is a seed of, as its sweep recorded it
    sweep: SweepRecord | None = None

    @property
    def is_fit(self) -> bool:
        return bool(self.sweep and self.sweep.sampler == "fit")

    @property
    def is_control(self) -> bool:
        return bool(self.sweep and self.trial and self.sweep.control) and self._setting == CONTROL

    @property
    def is_named_baseline(self) -> bool:
        named = self.sweep and self.sweep.baseline
        return bool(named and self.trial and self.trial.key == named)

    @property
    def is_listed_first(self) -> bool:
        names = self.sweep.space.get("setting", "") if self.sweep else ""
        return f"{names},".startswith(f"{literal(self._setting)},")

    @property
    def _setting(self) -> str | None:
        return self.trial.setting if self.trial else None

    def curves(self, held_out: bool = False) -> dict[int, dict[str, float]]:
        """Each step's metrics. Without readable events there is no curve, and the rest stands."""
        with suppress(OSError, *_WRONG_SHAPE):
            folder = RunFolder(self.path)
            steps = folder.evaluations() if held_out else folder.curves()
            return {int(step): _numbers(metrics) for step, metrics in steps.items()}
        return {}


@dataclass(frozen=True)
class Sources:
    runs: list[Run] = field(default_factory=list)
    sweeps: list[SweepRecord] = field(default_factory=list)
    unreadable: list[tuple[Path, str]] = field(default_factory=list)
    evaluations: list[Path] = field(default_factory=list)  # left out, as other runs trained
    elsewhere: list[Trial] = field(default_factory=list)  # known only from their sweep's record
    withheld: int | None = None  # the runs that had text before `shareable` took it out

    def shareable(self) -> "Sources":
        runs = [replace(run, result=shareable_result(run.result)) for run in self.runs]
        had_text = sum(new.result != old.result for new, old in zip(runs, self.runs, strict=True))
        return replace(self, runs=runs, withheld=had_text)

    @property
    def objectives(self) -> dict[str, str]:
        return {name: aim for sweep in self.sweeps for name, aim in sweep.objectives.items()}


def latest(output_dir: Path) -> Path:
    """The sweep that was last worked on; or else the folder of single runs."""
    updated = {}
    for file in output_dir.glob(f"sweeps/*/{SWEEP_FILE}"):
        updated[file.parent] = file.stat().st_mtime
        with suppress(BadInput, *_WRONG_SHAPE):  # copying a folder changes the file's own time
            updated[file.parent] = float(SweepRecord.read(file.parent).updated)
    if updated:
        return max(updated, key=lambda folder: updated[folder])
    if any(_folders(output_dir)):
        return output_dir
    raise BadInput(
        f"There is no run or sweep in {output_dir}. Make one first, or name its folder, as in "
        "grpo-frontier report <folder>."
    )


def read(paths: Sequence[Path]) -> Sources:
    """Every run and sweep under `paths`, each once. Raises `BadInput` if there is none to show."""
    for path in paths:
        if not path.is_dir():
            raise BadInput(f"{path} is not a folder. Name the folder of a sweep or of a run.")
    found = {folder.resolve(): folder for path in paths for folder in _folders(path)}
    if not found:
        raise BadInput(f"There is no run folder under {', '.join(map(str, paths))}.")

    sources = Sources()
    for resolved, folder in found.items():
        if is_sweep(folder):
            _add_sweep(sources, folder)
        elif resolved.parent not in found:
            with _noting_damage(sources, folder):
                sources.runs.append(_run(folder))
    if trained := [run for run in sources.runs if not run.spec.eval.only]:
        scored = [run.path for run in sources.runs if run.spec.eval.only]
        sources = replace(sources, runs=trained, evaluations=scored)
    if sources.unreadable and not sources.runs:
        raise BadInput(f"No run could be read. {sources.unreadable[0][1]}")
    if not sources.runs:
        record = sources.sweeps[0]
        tuning = " Runs made only for tuning are not reported." if record.tune else ""
        raise BadInput(f"The sweep {record.name} has no run to report yet.{tuning}")
    return sources


def _folders(root: Path) -> Iterator[Path]:
    """Each run or sweep at any depth, without the runs inside a sweep."""
    for folder, inside, files in os.walk(root):
        inside[:] = sorted(name for name in inside if name not in _COPIES and name[0] != ".")
        if {SWEEP_FILE, *_RUN_FILES}.intersection(files):
            inside.clear()
            yield Path(folder)


def _add_sweep(sources: Sources, folder: Path) -> None:
    with _noting_damage(sources, folder / SWEEP_FILE):
        add_trials(sources, SweepRecord.read(folder), folder)
        return
    for path in sorted({file.parent for name in _RUN_FILES for file in folder.glob(f"*/{name}")}):
        with _noting_damage(sources, path):
            if not RunLabel.read(RunFolder(path)).tuning:
                sources.runs.append(_run(path))


def add_trials(sources: Sources, record: SweepRecord, folder: Path) -> None:
    """Only the runs that the sweep lists: the others were attempts that it has made again."""
    constraints = tuple(map(Constraint.parse, record.constraints))
    budget = RunSpec.from_dict({"budget": record.budget}).budget
    for trial in record.trials:
        runs, paths = [], [folder / name for name in trial.runs]
        if all(path.is_dir() for path in paths):
            for path in paths:
                with _noting_damage(sources, path):
                    runs.append(_run(path))
        else:
            with _noting_damage(sources, paths[0]):
                runs = _as_recorded(trial, paths)
                sources.elsewhere.append(trial)
        for run in runs:
            if record.sampler == "fit":
                run = replace(run, overrides=[*map(str, trial.overrides)], budget=budget)
            if trial.pruned:
                ended = replace(run.result, status=cast(Status, "pruned"), message=None, phase=None)
                run = replace(run, result=ended)
            sources.runs.append(replace(run, constraints=constraints, trial=trial, sweep=record))
    sources.sweeps.append(record)


def _as_recorded(trial: Trial, paths: list[Path]) -> list[Run]:
    """From `sweep.json` alone, for a trial whose folders are on another machine, or gone."""
    spec, runs = Composer.open().spec(trial.overrides), []
    ends = [("ok", seed, summary) for seed, summary in trial.summaries]
    if trial.status != "ok" or not ends:
        ends.append((trial.status, [spec.seed, *trial.seeds][-1], trial.summary))
    for path, (status, seed, summary) in zip(paths, ends, strict=False):
        own = spec.with_values({"seed": seed})
        result = RunResult(cast(Status, status), own.to_dict(), _numbers(summary))
        effective = {"shared_device": trial.shared_device, "train.steps": trial.steps}
        result = replace(result, phase=trial.phase, hardware=trial.hardware, effective=effective)
        runs.append(Run(path, own, result, trial.overrides, own.budget))
    return runs


def _run(path: Path) -> Run:
    folder = RunFolder(path)
    result = folder.outcome()
    try:
        spec = RunSpec.from_record(result.spec)
    except BadInput as error:
        raise BadInput(f"{path} has settings that this version cannot read: {error}") from None
    if not isinstance(result.status, str):
        raise TypeError(f"its status is {result.status!r}")
    result = replace(
        result,
        summary=_numbers(result.summary),
        effective=dict(result.effective),
        hardware=dict(result.hardware),
        versions={name: str(version) for name, version in result.versions.items()},
        notices=[*map(str, result.notices)],
    )
    with suppress(*_WRONG_SHAPE):  # damaged events cost only the curve
        result = with_curve(result, folder)
    return Run(path, spec, result, _overrides(folder, spec), spec.budget)


def _overrides(folder: RunFolder, spec: RunSpec) -> list[str]:
    """As the user wrote them, and then whatever else differs from today's defaults."""
    typed = []
    with suppress(BadInput, *_WRONG_SHAPE):
        typed = [*map(str, RunLabel.read(folder).overrides)]
    return Composer.open().repeating(spec, typed)


def _numbers(metrics: dict[str, float]) -> dict[str, float]:
    for name, value in metrics.items():
        if type(value) not in (int, float) or (value <= 0 and describe(name).summary in _POSITIVE):
            raise ValueError(f"it gives {name} as {value!r}")
    return {name: value for name, value in metrics.items() if math.isfinite(value)}


@contextmanager
def _noting_damage(sources: Sources, path: Path) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        sources.unreadable.append((path, str(error)))
    except OSError as error:
        sources.unreadable.append((path, f"Cannot read {path}: {error.strerror}."))
    except _WRONG_SHAPE as error:
        sources.unreadable.append((path, f"{path} is damaged: {error}."))
