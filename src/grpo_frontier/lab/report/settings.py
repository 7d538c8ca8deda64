"""Runs that differ only in their seed as one setting, and settings by the hardware they ran on."""

import itertools
import shlex
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from grpo_frontier.lab.console.terminal import clean
from grpo_frontier.lab.report import knobs
from grpo_frontier.lab.report.knobs import Knobs
from grpo_frontier.lab.report.sources import Run
from grpo_frontier.lab.results.frontier import by_hardware, judged
from grpo_frontier.lab.results.sweep import MEASURED, Trial
from grpo_frontier.spec import RunSpec

SHARED, UNCAPTURED = "on a shared device", "without a captured graph"
_DATA = "task.data_hash"
_FOR_MEASURING = ("train.steps=", "train.save_model=", "task.eval_size=", "probe.", "model.init=")


@dataclass(frozen=True, eq=False)
class Setting:
    knobs: Knobs
    name: str
    label: str
    runs: list[Run]  # those that count: all that finished, or else the one that failed
    trial: Trial  # their outcome, judged as a sweep judges it

    @property
    def number(self) -> int:
        return self.trial.number

    @property
    def numbered(self) -> str:
        return f"#{self.number} {self.label}"

    @property
    def spec(self) -> RunSpec:
        return self.runs[0].spec

    @property
    def finished(self) -> bool:
        return self.trial.status == "ok"

    @cached_property
    def metrics(self) -> dict[str, float]:
        """Means over its runs. A run that stopped early gives none, as they would mislead."""
        return self.trial.summary if self.finished else {}

    @cached_property
    def seeds(self) -> list[int]:
        return sorted({run.spec.seed for run in self.runs})

    @cached_property
    def time_doubt(self) -> str | None:
        """Why its times do not compare with the others'. Where graph settings vary, a run that
        captured nothing has their padding and none of their gain, so any lead of its is noise."""
        if self.trial.shared_device:
            return SHARED
        varies = any(key.partition(".")[0] == "cuda_graph" for key in self.knobs)
        planned, captured = (self.metrics.get(f"cuda_graph/{n}") for n in ("planned", "captured"))
        return UNCAPTURED if varies and planned and not captured else None

    def by_seed(self, metric: str) -> dict[int, float]:
        values = defaultdict(list)
        for run in self.runs:
            values[run.spec.seed].append(run.result.summary[metric])
        return {seed: statistics.fmean(repeats) for seed, repeats in values.items()}

    @property
    def departures(self) -> int:
        """How many of the keys that vary are not at their default."""
        return sum(value != knobs.defaults().get(key) for key, value in self.knobs.items())

    @property
    def command(self) -> str:
        """It is for any machine, so it leaves out this one's output folder."""
        return self._command_without()

    @property
    def training_command(self) -> str | None:
        """Where the run could not learn: the command without what made it a mere measurement."""
        synthetic = {"task=synthetic", "task.name=synthetic"} & set(self.runs[0].overrides)
        if self.spec.train.lr and not synthetic:
            return None
        idle = () if self.spec.train.lr else ("train.lr=",)
        task = ("task=", "task.") if synthetic else ()
        return self._command_without(*_FOR_MEASURING, *idle, *task)

    def _command_without(self, *starts: str) -> str:
        dropped = (*starts, "output_dir=", "resume=", *(["seed="] if len(self.seeds) > 1 else []))
        words = [word for word in self.runs[0].overrides if not word.startswith(dropped)]
        return clean(shlex.join(["grpo-frontier", "run", *words]))


@dataclass(frozen=True)
class Section:
    """Settings that ran on like hardware, and so can be compared."""

    hardware: dict[str, Any]
    keys: list[str]  # those that vary
    settings: list[Setting]
    runs: list[Run]  # with those that count for no setting

    @property
    def on_gpu(self) -> bool:
        return str(self.hardware.get("device")).startswith("cuda")

    @property
    def finished(self) -> list[Setting]:
        return [setting for setting in self.settings if setting.finished]

    @property
    def feasible(self) -> list[Setting]:
        return [setting for setting in self.settings if setting.trial.feasible]

    @property
    def machine(self) -> str:
        if not self.hardware:
            return "unrecorded hardware"
        if self.on_gpu:
            return clean(str(self.hardware.get("gpu") or "a GPU"))
        cores = self.hardware.get("cores")
        counted = f", {cores} {'core' if cores == 1 else 'cores'}" if cores else ""
        return clean(f"{self.hardware.get('cpu') or 'a CPU'}{counted}, no GPU")

    @property
    def workload(self) -> str:
        """The model and the task, where all settings share them."""
        specs = [setting.spec for setting in self.settings]
        models = {(spec.model.name.rpartition("/")[2], spec.model.init) for spec in specs}
        tasks = {spec.task.name for spec in specs}
        model, init = min(models)
        model += " (random weights)" if init == "random" else ""
        task = f"the {min(tasks)} task" if len(tasks) == 1 else f"{len(tasks)} tasks"
        return clean(f"{model if len(models) == 1 else f'{len(models)} models'} on {task}")

    @property
    def versions(self) -> dict[str, list[str]]:
        seen = defaultdict(set)
        for run in self.runs:
            for name, version in run.result.versions.items():
                seen[clean(name)].add(clean(version))
        return {name: sorted(values) for name, values in seen.items()}

    def having(self, *metrics: str) -> list[Setting]:
        return [s for s in self.settings if all(name in s.metrics for name in metrics)]

    def budgets_mib(self, metric: str = "memory/peak_mib") -> list[float]:
        """The limits on a peak. On a CPU, the host is the device, and the lower budget holds."""
        limits = set()
        for budget in {run.budget for run in self.runs}:
            given = [budget.device_gib, budget.host_gib]
            if self.on_gpu:
                given = [budget.host_gib if metric == "memory/host_peak_mib" else budget.device_gib]
            if any(given):
                limits.add(1024 * min(filter(None, given)))
        return sorted(limits)


def sections(runs: Sequence[Run]) -> list[Section]:
    numbers = itertools.count(1)
    return [
        _section(hardware, alike, numbers)
        for hardware, alike in by_hardware(runs, lambda run: run.result.hardware)
    ]


def _section(hardware: dict[str, Any], runs: list[Run], numbers: Iterator[int]) -> Section:
    groups = _alike_but_for_the_seed(runs)
    typed = {word.partition("=")[0].lstrip("+") for run in runs for word in run.overrides}
    keys = knobs.varying([values for values, _ in groups], typed | {_DATA})
    settings = []
    for values, members in groups:
        counted = _counted(members)
        constraints = list(dict.fromkeys(item for run in counted for item in run.constraints))
        trial = judged(Trial(next(numbers)), [run.result for run in counted], {}, constraints)
        shown = {key: values[key] for key in keys if key in values}
        naming = shown or {key: values[key] for key in ("head", "entropy", "offload")}
        settings.append(Setting(shown, knobs.name(naming), knobs.label(naming), counted, trial))
    return Section(hardware, keys, settings, runs)


def _alike_but_for_the_seed(runs: list[Run]) -> list[tuple[Knobs, list[Run]]]:
    by_values = defaultdict(list)
    for run in runs:
        by_values[tuple(knobs.values_of(run.spec).items())].append(run)
    groups = []
    for values, members in by_values.items():
        data = [str(run.result.effective.get(_DATA, "")) for run in members]
        if len(set(filter(None, data))) < 2:
            groups.append((dict(values), members))
            continue
        for digest in dict.fromkeys(data):  # the data was edited between the runs
            same = [run for run, own in zip(members, data, strict=True) if own == digest]
            groups.append(({**dict(values), _DATA: digest}, same))
    return groups


def _counted(runs: list[Run]) -> list[Run]:
    """Running out of memory on one seed is a result. A crash beside a finished run is not."""
    finished = [run for run in runs if run.result.status == "ok"]
    stopped = [run for run in runs if run.result.status in set(MEASURED) - {"ok"}]
    return stopped[-1:] or finished or runs[-1:]
