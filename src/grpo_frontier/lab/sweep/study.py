"""The Optuna study: the sampler's memory, and where a sweep's processes agree who runs what."""

import math
import os
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import optuna
from filelock import FileLock
from optuna.exceptions import UpdateFinishedTrialError
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.results.shareable import is_text_asked_for
from grpo_frontier.lab.results.sweep import PREDICTED, Trial, is_job_timeout
from grpo_frontier.lab.sweep.owner import SILENCE_S, has_died, this_machine
from grpo_frontier.lab.sweep.settings import SweepSettings
from grpo_frontier.lab.sweep.storage import Database
from grpo_frontier.records import FORMAT, RunResult
from grpo_frontier.spec.redact import redact

_NO_OBJECTIVE = {"memory/peak_mib": "minimize"}  # Optuna needs one, even for a plain grid
_INFEASIBLE = ("oom", "timeout", "diverged", "invalid", PREDICTED)
_FAILED = ("crashed", "duplicate", "interrupted")
_TRIALS_BEFORE_PRUNING = 3
_HEARTBEAT_S = 20
_WITHHELD = "Its run folder has the cause."


class Study:
    def __init__(self, folder: Path, database: Database, settings: SweepSettings) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._folder, self.database = folder, database
        self._objectives = settings.objectives or _NO_OBJECTIVE
        self._holds_messages = settings.storage is None or is_text_asked_for()
        self.mine: set[int] = set()  # the numbers of the trials that this process opened
        self._open: dict[int, optuna.Trial] = {}
        self._beat_at = 0.0
        with FileLock(folder / ".study.lock"):  # processes that create the tables at once collide
            self._study = optuna.create_study(
                storage=database.connect(),
                study_name=folder.name,
                directions=list(self._objectives.values()),  # type: ignore[arg-type]
                load_if_exists=True,
            )
            if self._study.user_attrs.get("format", FORMAT) != FORMAT:
                raise BadInput(f"The study {folder.name} is from a newer version. Upgrade.")
            self._study.set_user_attr("format", FORMAT)
            self._study.set_metric_names(list(self._objectives))

    def trials(self) -> list[Trial]:
        return [_as_trial(frozen) for frozen in self._stored()]

    def with_message(self, trial: Trial) -> Trial:
        """With the message that `note` withheld, if the run's folder is on this machine."""
        if trial.message == _WITHHELD:
            with suppress(BadInput):
                result = RunResult.read(self._folder / trial.folders[-1])
                return replace(trial, message=result.message)
        return trial

    def ask(self, sampler: BaseSampler) -> optuna.Trial:
        self._study.sampler = sampler
        handle = self.database.patiently(self._study.ask)
        self._open[handle.number] = handle
        self.mine.add(handle.number)
        self._sign(handle)
        return handle

    def beat(self) -> None:
        """Show the other processes that this one is still at work on its trials.

        Optuna's own heartbeat serves `Study.optimize` alone, and not trials from `Study.ask`.
        """
        if time.monotonic() > self._beat_at:
            self._beat_at = time.monotonic() + _HEARTBEAT_S
            for handle in self._open.values():
                self._sign(handle)

    def note(self, trial: Trial) -> None:
        """A worker's message may quote a row, so a storage outside the folder does not get it."""
        is_a_workers = trial.folders and trial.message and not is_job_timeout(trial)
        if is_a_workers and not self._holds_messages:
            trial = replace(trial, message=_WITHHELD)
        self._write(self._open[trial.number].set_user_attr, "trial", redact(asdict(trial)))

    def report(self, trial: Trial, step: int, reward: float) -> None:
        self._write(self._open[trial.number].report, reward, step)

    def tell(self, trial: Trial, excesses: Mapping[str, float]) -> None:
        """Close a trial. What cannot run is infeasible and steers the sampler; a bug fails."""
        self.note(trial)
        handle = self._open.pop(trial.number)
        values, state = None, TrialState.PRUNED if trial.pruned else TrialState.FAIL
        if trial.status == "ok" or trial.status in _INFEASIBLE:
            state = TrialState.COMPLETE
            measured = trial.summary if trial.status == "ok" else {}
            values = [
                measured.get(name, math.inf if direction == "minimize" else -math.inf)
                for name, direction in self._objectives.items()
            ]
            finished = all(map(math.isfinite, values))
            for name, excess in {"measured": 0.0 if finished else 1.0, **excesses}.items():
                self._write(handle.set_constraint, name, excess)
        self._write(self._study.tell, handle, values, state, skip_if_finished=True)

    def median_at(self, step: int) -> float:
        """Of the feasible trials' rewards. Optuna's own pruner would count the failed ones too."""
        rewards = [
            frozen.intermediate_values[step]
            for frozen in self._stored(TrialState.COMPLETE)
            if step in frozen.intermediate_values and _as_trial(frozen).feasible
        ]
        return statistics.median(rewards) if len(rewards) >= _TRIALS_BEFORE_PRUNING else -math.inf

    def fail_lost_trials(self) -> list[Trial]:
        """Fail the running trials whose process is gone, and return them."""
        lost = list(filter(self._is_lost, self._stored(TrialState.RUNNING)))
        for frozen in lost:
            self._write(
                self._study.tell, frozen.number, state=TrialState.FAIL, skip_if_finished=True
            )
        return [_as_trial(frozen) for frozen in lost]

    def _is_lost(self, frozen: FrozenTrial) -> bool:
        owner = frozen.user_attrs.get("owner")
        died = has_died(owner["machine"], owner["pid"], owner["seen"]) if owner else None
        if died is not None:  # one that lives may be silent for long, as after Ctrl-Z
            return died
        opened = frozen.datetime_start.timestamp() if frozen.datetime_start else 0
        # No process could write while the server was away, so that time is not silence.
        seen = max(owner["seen"] if owner else opened, self.database.away_at)
        return frozen.number not in self._open and time.time() - seen > SILENCE_S

    def _sign(self, handle: optuna.Trial) -> None:
        owner = {"machine": this_machine(), "pid": os.getpid(), "seen": time.time()}
        self._write(handle.set_user_attr, "owner", owner)

    def _stored(self, *states: TrialState) -> list[FrozenTrial]:
        return self.database.patiently(
            self._study.get_trials, deepcopy=False, states=states or None
        )

    def _write(self, call: Callable[..., object], *arguments: Any, **options: Any) -> None:
        with suppress(UpdateFinishedTrialError):  # another process took the trial for lost
            self.database.patiently(call, *arguments, **options)


def _as_trial(frozen: FrozenTrial) -> Trial:
    stored = frozen.user_attrs.get("trial", {"number": frozen.number})
    trial = Trial(**{item.name: stored[item.name] for item in fields(Trial) if item.name in stored})
    if frozen.state == TrialState.RUNNING:
        return replace(trial, status="running")
    if frozen.state == TrialState.FAIL and trial.status not in _FAILED:
        return replace(trial, status="interrupted", message="The sweep's process was killed.")
    return trial
