"""The Optuna study: the sampler's memory, and where a sweep's processes agree who runs what."""

import math
import statistics
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, fields, replace
from pathlib import Path

import optuna
from filelock import FileLock
from optuna.exceptions import UpdateFinishedTrialError
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.results.labels import FORMAT
from grpo_frontier.lab.results.shareable import is_text_asked_for
from grpo_frontier.lab.results.sweep import JOB_TIMEOUT, PREDICTED, Trial
from grpo_frontier.lab.sweep.owner import SILENCE_S, Owner
from grpo_frontier.lab.sweep.storage import connect, storage_url
from grpo_frontier.records import RunResult
from grpo_frontier.spec.redact import redact

_NO_OBJECTIVE = {"memory/peak_mib": "minimize"}  # Optuna needs one, even for a plain grid
_INFEASIBLE = ("oom", "timeout", "diverged", "invalid", PREDICTED)
_TRIALS_BEFORE_PRUNING = 3
_AT_HOME = "Its run folder has the cause."
_NAMING_S = 10  # the longest that a process may take between opening a trial and naming it


class Study:
    def __init__(self, folder: Path, storage: str | None, objectives: Mapping[str, str]) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._objectives = dict(objectives) or _NO_OBJECTIVE
        self._folder, self._messages = folder, dict[int, str | None]()
        self._holds_messages = storage is None or is_text_asked_for()
        with FileLock(folder / ".study.lock"):  # processes that create the tables at once collide
            self.storage = connect(storage_url(folder, storage))
            self.optuna = optuna.create_study(
                storage=self.storage,
                study_name=folder.name,
                directions=[StudyDirection[way.upper()] for way in self._objectives.values()],
                load_if_exists=True,
            )
            if self.optuna.user_attrs.get("format", FORMAT) != FORMAT:
                raise BadInput(f"The study {folder.name} is from a newer version. Upgrade.")
            self.optuna.set_user_attr("format", FORMAT)
            self.optuna.set_metric_names(list(self._objectives))

    def trials(self) -> list[Trial]:
        trials = map(_as_trial, self.optuna.get_trials(deepcopy=False))
        return [
            replace(t, message=self._message(t)) if t.message == _AT_HOME else t for t in trials
        ]

    def _message(self, trial: Trial) -> str | None:
        if trial.number not in self._messages:
            self._messages[trial.number] = _AT_HOME  # if it ran on another machine
            with suppress(BadInput):
                result = RunResult.read(self._folder / trial.folders[-1])
                self._messages[trial.number] = result.message
        return self._messages[trial.number]

    def claim(self, handle: optuna.Trial, trial: Trial) -> list[Trial] | None:
        """Name an opened trial, and return the earlier ones once each of them is named too.

        Of two processes that choose the same setting, both then see whose trial came first.
        None if this process was so slow that another gave the trial up.
        """
        try:
            self.beat(handle)
            self.note(handle, trial)
        except UpdateFinishedTrialError:
            return None
        deadline = time.monotonic() + _NAMING_S
        while True:
            earlier = [other for other in self.trials() if other.number < trial.number]
            unnamed = [t for t in earlier if t.status == "running" and t.key is None]
            if not unnamed:
                return earlier
            if time.monotonic() > deadline:
                self._give_up(unnamed[0].number)
            time.sleep(0.05)

    def beat(self, handle: optuna.Trial) -> None:
        handle.set_user_attr("owner", asdict(Owner.me()) | {"seen": time.time()})

    def note(self, handle: optuna.Trial, trial: Trial) -> None:
        is_a_workers = trial.folders and trial.message not in (None, JOB_TIMEOUT)
        if is_a_workers and not self._holds_messages:  # it may quote a row
            trial = replace(trial, message=_AT_HOME)
        handle.set_user_attr("trial", redact(asdict(trial)))

    def tell(self, handle: optuna.Trial, trial: Trial, excesses: Mapping[str, float]) -> None:
        """Close a trial. What cannot run is infeasible and steers the sampler; a bug fails."""
        with suppress(UpdateFinishedTrialError):  # another process took this one for dead
            self.note(handle, trial)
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
                    handle.set_constraint(name, excess)
            self.optuna.tell(handle, values, state, skip_if_finished=True)

    def median_at(self, step: int) -> float:
        """Of the feasible trials' rewards. Optuna's own pruner would count the failed ones too."""
        rewards = [
            frozen.intermediate_values[step]
            for frozen in self.optuna.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
            if step in frozen.intermediate_values and _as_trial(frozen).feasible
        ]
        return statistics.median(rewards) if len(rewards) >= _TRIALS_BEFORE_PRUNING else -math.inf

    def repair(self) -> list[Trial]:
        """Fail the running trials whose process is gone, and return them."""
        running = self.optuna.get_trials(deepcopy=False, states=[TrialState.RUNNING])
        lost = [frozen for frozen in running if _is_lost(frozen, self.storage.away_at)]
        for frozen in lost:
            self._give_up(frozen.number)
        return [_as_trial(frozen) for frozen in lost]

    def _give_up(self, number: int) -> None:
        with suppress(UpdateFinishedTrialError):
            self.optuna.tell(number, state=TrialState.FAIL, skip_if_finished=True)


def _as_trial(frozen: FrozenTrial) -> Trial:
    stored = frozen.user_attrs.get("trial", {"number": frozen.number})
    trial = Trial(**{item.name: stored[item.name] for item in fields(Trial) if item.name in stored})
    if frozen.state == TrialState.WAITING:  # queued by hand, and not yet anyone's
        return replace(trial, status="waiting")
    if frozen.state == TrialState.RUNNING:
        return replace(trial, status="running")
    if frozen.state == TrialState.FAIL and trial.status not in (
        "crashed",
        "duplicate",
        "interrupted",
    ):
        return replace(trial, status="interrupted", message="The sweep's process was killed.")
    return trial


def _is_lost(frozen: FrozenTrial, away_at: float) -> bool:
    """Silence counts from when the storage was last away, since no process could write then."""
    owner = dict(frozen.user_attrs.get("owner", {}))
    if not owner:
        opened = frozen.datetime_start.timestamp() if frozen.datetime_start else 0
        return time.time() - max(opened, away_at) > _NAMING_S
    seen = max(owner.pop("seen"), away_at)
    alive = Owner(**owner).is_alive()
    return time.time() - seen > SILENCE_S if alive is None else not alive
