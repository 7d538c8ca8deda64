"""`sweep.json`: what a sweep asked and what it found. It is rewritten after each trial."""

import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.results.labels import read_record
from grpo_frontier.records import FORMAT, RunResult, write_json

SWEEP_FILE = "sweep.json"
MEASURED = ("ok", "oom", "timeout", "diverged")  # running it again would say the same
NOT_EXACT = "it is lossy"  # in `Trial.broken`: a fit measured it, and leaves the choice to the user
CONTROL = "control"
PREDICTED = "predicted"  # as a status: it was skipped, as it was predicted far above the budget
JOB_TIMEOUT = "The job reached its time limit. Raise hydra.launcher.timeout_min, and run it again."


@dataclass(frozen=True)
class Trial:
    """One setting, run once for each seed."""

    number: int  # Optuna's
    key: str | None = None  # equal for identical settings on the same data
    status: str = "running"  # a run's status, or running, pruned, predicted, invalid or duplicate
    name: str = ""  # the values that vary
    point: dict[str, Any] = field(default_factory=dict)  # the swept keys that have an effect
    overrides: list[str] = field(default_factory=list)  # on conf/config.yaml, to run it alone
    runs: dict[str, str] = field(default_factory=dict)  # folder in the sweep's: its run.json id
    summary: dict[str, float] = field(default_factory=dict)  # the mean over seeds
    by_seed: dict[str, list[float]] = field(
        default_factory=dict
    )  # of objectives and held-out reward
    broken: list[str] = field(default_factory=list)  # constraints not met, metrics not measured
    phase: str | None = None  # with `message`, of the first seed that failed, which ends the trial
    message: str | None = None
    hardware: dict[str, Any] = field(default_factory=dict)
    shared_device: bool = False
    frontier: bool = False
    work: dict[str, Any] = field(default_factory=dict)  # its values of the keys in work.py
    tuned: dict[str, Any] = field(default_factory=dict)  # the chosen value of each tuned key
    tuning: list[dict[str, Any]] = field(default_factory=list)  # values, status, score and runs
    at_edge: list[str] = field(default_factory=list)  # tuned keys whose best may lie further out
    setting: str | None = None  # its name in hydra.sweeper.compare
    predicted: dict[str, float] = field(default_factory=dict)  # never mixed into `summary`
    slower_kernels: list[str] = field(default_factory=list)  # than its device's fastest
    chosen: dict[str, Any] | None = None  # by preset=auto
    seeds: list[int] = field(default_factory=list)  # in the order of `runs` and `by_seed`
    steps: int | None = None  # that train.epochs came to

    @property
    def feasible(self) -> bool:
        return self.status == "ok" and not self.broken

    @property
    def folders(self) -> list[str]:
        """Of all its runs, those made only for tuning included."""
        return [*(name for entry in self.tuning for name in entry["runs"]), *self.runs]

    @property
    def summaries(self) -> list[tuple[int, dict[str, float]]]:
        """Each seed that finished, with its own values where they were kept, or else the means."""
        kept = map(len, self.by_seed.values())
        return [
            (seed, self.summary | {name: values[place] for name, values in self.by_seed.items()})
            for place, seed in enumerate(self.seeds[: min(kept, default=None)])
            if self.status == "ok" or (self.by_seed and place < len(self.seeds) - 1)
        ]

    @property
    def pruned(self) -> bool:
        return self.status == "pruned"


def is_sweep(folder: Path) -> bool:
    return os.path.exists(folder / SWEEP_FILE)  # unlike Path.exists, it takes a name of any length


def is_job_timeout(outcome: Trial | RunResult) -> bool:
    """A launcher's time limit and `budget.minutes` are stored with one status, `timeout`."""
    return outcome.message == JOB_TIMEOUT


def is_measured(outcome: Trial | RunResult) -> bool:
    """Whether running it again would say the same. A job's limit says nothing of the setting."""
    return outcome.status in MEASURED and not is_job_timeout(outcome)


@dataclass(frozen=True)
class SweepRecord:
    name: str  # of its folder, its Optuna study and its MLflow parent
    title: str
    sampler: str
    overrides: list[str]  # those that every run has
    settings: dict[str, Any]  # every key, before the space is applied
    space: dict[str, str]  # each swept key's values as written; `setting` has the named settings
    objectives: dict[str, str]  # by metric: minimize or maximize
    constraints: list[str]
    budget: dict[str, float | None]
    seeds: list[int]
    data: dict[str, str]  # a digest of each input file
    started: float  # Unix seconds, as `updated` is
    updated: float
    status: str = "running"  # also if killed; or ok, failed (no setting feasible), interrupted
    trials: list[Trial] = field(default_factory=list)  # the latest of each setting
    options: dict[str, str] = field(default_factory=dict)  # a digest of each swept group option
    format: int = FORMAT
    tune: list[str] = field(default_factory=list)  # keys whose best value stands for each setting
    tune_runs: int | None = None  # the most values tried for one key of one setting
    commits: dict[str, str] = field(default_factory=dict)  # of each model and data set on the hub
    question: str | None = None  # the name that it would have without commits and imported modules
    tune_seeds: int = 1  # that each of those values runs on
    control: bool = False  # whether the named setting `CONTROL` is the first one on other seeds
    planned: int = 0  # the settings of its whole grid, of which `trials` may be a part
    resolution: float | None = None
    max_seeds: int | None = None  # with a resolution, for one setting
    baseline: str | None = None  # with `resolution` or `only`, the key of the baseline's trial
    untuned: list[str] = field(default_factory=list)  # named settings that keep their own values

    @property
    def looks(self) -> range:
        """The numbers of seeds at which a setting may have been stopped."""
        return range(len(self.seeds), self.max_seeds + 1) if self.max_seeds else range(0)

    def write(self, folder: Path) -> None:
        write_json(folder / SWEEP_FILE, asdict(self))

    @classmethod
    def read(cls, folder: str | Path) -> Self:
        file = Path(folder, SWEEP_FILE)
        record = read_record(cls, file)
        try:
            return replace(record, trials=[Trial(**trial) for trial in record.trials])
        except TypeError as error:
            raise BadInput(f"{file} is damaged: {error}.") from None
