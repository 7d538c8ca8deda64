"""A trial in progress: its tuning runs, its seeds in turn, and the pruner's say after each step."""

import math
import shutil
import statistics
import time
from contextlib import suppress
from dataclasses import dataclass, replace

from optuna.exceptions import UpdateFinishedTrialError

from grpo_frontier.lab.config.space import as_overrides
from grpo_frontier.lab.console.progress import Board, RunProgress
from grpo_frontier.lab.results.frontier import excesses, judged
from grpo_frontier.lab.results.labels import RunLabel, name_from
from grpo_frontier.lab.results.sweep import JOB_TIMEOUT, NOT_EXACT, PREDICTED, Trial
from grpo_frontier.lab.runs.process import Worker
from grpo_frontier.lab.sweep.archive import Archive, is_measured
from grpo_frontier.lab.sweep.fit.trials import as_tried
from grpo_frontier.lab.sweep.launchers import Job, Placement
from grpo_frontier.lab.sweep.plan import Plan
from grpo_frontier.lab.sweep.predictions import TrialPredictions
from grpo_frontier.lab.sweep.search import Claim
from grpo_frontier.lab.sweep.study import Study
from grpo_frontier.lab.sweep.tuning import Tuning
from grpo_frontier.lab.tracking.live import Tracker
from grpo_frontier.records import Event, RunFolder, RunResult
from grpo_frontier.spec import RunSpec
from grpo_frontier.spec.sizing import keeps_checkpoint

_BEAT_S = 20
_PRUNED = "Pruned: its reward was below the median of the finished trials at the same step."


@dataclass(frozen=True)
class SweepContext:
    """What every trial of a sweep works with."""

    plan: Plan
    study: Study
    archive: Archive
    placement: Placement
    tracker: Tracker
    board: Board
    predictions: TrialPredictions


class RunningTrial:
    def __init__(self, sweep: SweepContext, claim: Claim) -> None:
        self._sweep, self._handle, self._point = sweep, claim.handle, claim.point
        self._tuning = Tuning(sweep.plan, claim.point)
        self._trial = sweep.predictions.before_running(claim.trial, claim.point)
        self._to_run = [] if self._trial.status == PREDICTED else sweep.plan.runs(claim.point)
        self._results: list[RunResult] = []
        self._run: tuple[Worker | Job, RunProgress] | None = None
        self._ended: RunResult | None = None  # of the run in hand
        self._resumed_at = 0  # the step from which the run in hand went on
        self._rewards: dict[int, float] = {}  # by step
        self._best_mean = -math.inf
        self._stop_reason: str | None = None
        self._beat_at = time.monotonic() + _BEAT_S
        self.reused = True  # until a worker is started
        self._began = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def poll(self) -> Trial | None:
        """The finished trial, once the study has been told of it."""
        if self._run:
            worker, progress = self._run
            result = self.tend()
            self._keep_study_posted(progress.advance())
            if result is None:
                return None
            self._end_run(worker, progress, result)
        while self._to_run and not self._stop_reason:
            if self._results and self._results[-1].status != "ok":
                break
            if not self._start_run():
                return None
        return self._finish()

    def tend(self) -> RunResult | None:
        """Keep the run in hand going, without touching the study. Its result, once it has one."""
        if self._run and self._ended is None:
            self._ended = self._run[0].poll()
        return self._ended

    def is_running(self) -> bool:
        return self._run is not None and self.tend() is None

    def stop(self, reason: str) -> None:
        self._stop_reason = self._stop_reason or reason
        if self._run:
            self._run[0].stop(reason)

    def kill(self) -> None:
        if self._run:
            self._run[0].kill()

    def close(self) -> None:
        if self._run:
            self._run[0].close()

    def _start_run(self) -> bool:
        """True if the run's result was there already."""
        sweep, trial, tried = self._sweep, self._trial, self._tuning.values
        sweep.plan.check_data()  # a trial's seeds must all see the same
        overrides = self._tuning.overrides() if tried else self._to_run[0]
        spec = sweep.plan.run_spec(overrides)
        name = f"{trial.name} seed={spec.seed}" if sweep.plan.seeds else trial.name
        name = f"{trial.name} tuning {name_from(as_overrides(tried))}" if tried else name
        on_base = sweep.plan.composer.on_base(overrides)
        label = RunLabel.of(spec, name, on_base, sweep.archive.record.name, trial.number)
        if (earlier := sweep.archive.unfinished(spec, label)) and earlier.is_being_run():
            sweep.board.note_once(f"Waiting for the worker that is still at work in {earlier.path}")
            self._keep_study_posted([])
            return False
        # A process's first step is not timed, so two steps that are made apart give no time.
        is_untimed = earlier and (earlier.last_checkpoint(), spec.train.steps) == (1, 2)
        if earlier and is_untimed and self.reused and sweep.plan.judges_time:
            shutil.rmtree(earlier.checkpoints_dir)
            sweep.tracker.finish(earlier.path)
        folder, done = sweep.archive.folder_for(spec, replace(label, tuning=bool(tried)))
        if tried:
            self._trial = self._tuning.started(trial, folder)
        else:
            runs = trial.runs | {folder.path.name: RunLabel.read(folder).id}
            self._trial = replace(trial, runs=runs)
        with suppress(UpdateFinishedTrialError):
            sweep.study.note(self._handle, self._trial)
        self._keep_study_posted(folder.read_events()[0])
        if done:
            self._take(folder, RunResult.read(folder.path))
            sweep.tracker.finish(folder.path)
            return True
        self.reused, self._resumed_at = False, folder.last_checkpoint() or 0
        if self._resumed_at:
            sweep.board.note_once(f"{name} resumes from step {self._resumed_at}.")
        progress = RunProgress(sweep.board, folder, name, spec.train.steps)
        self._run = sweep.placement.start(folder, spec, saves=not sweep.plan.worst_case), progress
        sweep.tracker.follow(folder.path)
        return False

    def _end_run(self, worker: Worker | Job, progress: RunProgress, result: RunResult) -> None:
        self._run = self._ended = None
        folder = worker.folder
        progress.close()
        self._sweep.placement.release(folder)
        self._remove_unwanted(folder, folder.read_spec())
        has_advanced = (folder.last_checkpoint() or 0) > self._resumed_at
        if result.message == JOB_TIMEOUT and has_advanced and not self._stop_reason:
            return  # another job takes it up
        self._take(folder, _with_all_its_hardware(folder, result))
        self._sweep.tracker.finish(folder.path)

    def _remove_unwanted(self, folder: RunFolder, spec: RunSpec) -> None:
        """If a budget ended a run before it saved its model, the checkpoint stands for that."""
        is_over = is_measured(folder) and (folder.model_dir.exists() or not spec.train.save_model)
        unwanted = []
        if self._sweep.plan.worst_case:  # written only for the memory that writing them takes
            unwanted = [folder.model_dir, folder.best_model_dir, folder.checkpoints_dir]
        elif (is_over or self._stop_reason == _PRUNED) and not keeps_checkpoint(spec.train):
            unwanted = [folder.checkpoints_dir]
        for path in unwanted:
            shutil.rmtree(path, ignore_errors=True)

    def _take(self, folder: RunFolder, result: RunResult) -> None:
        if not self._tuning.values:
            self._results.append(result)
            del self._to_run[0]
            return
        # A run that was cut off from outside says nothing of its value, and ends the trial.
        cut_off = result.status == "interrupted" or result.message == JOB_TIMEOUT
        self._trial = self._tuning.ended(self._trial, folder, result, counts=not cut_off)
        if cut_off:
            self._trial = replace(self._trial, status=result.status, message=result.message)
        self._to_run = [] if cut_off else self._sweep.plan.runs(self._point | self._trial.tuned)

    def _keep_study_posted(self, events: list[Event]) -> None:
        with suppress(UpdateFinishedTrialError):  # another process took this one for dead
            if time.monotonic() > self._beat_at:
                self._beat_at = time.monotonic() + _BEAT_S
                self._sweep.study.beat(self._handle)
            if not self._sweep.plan.prunes or self._results or self._tuning.values:
                return  # the first seed's curve decides
            for event in events:
                if event.kind == "step" and event.step and "reward/mean" in event.metrics:
                    self._prune_if_lagging(event.step, event.metrics["reward/mean"])

    def _prune_if_lagging(self, step: int, reward: float) -> None:
        if step in self._rewards:  # a resumed run makes the steps after its checkpoint again
            return
        self._rewards[step] = reward
        # One step's reward is mostly the luck of its prompts; the mean so far is steadier.
        mean = statistics.fmean(self._rewards.values())
        self._handle.report(mean, step)
        self._best_mean = max(self._best_mean, mean)
        if not self._run or step < max(2, self._sweep.plan.spec(self._point).train.steps // 3):
            return
        if self._best_mean < self._sweep.study.median_at(step):
            self.stop(_PRUNED)
            if isinstance(self._run[0], Worker):  # it needs no time to save
                self.kill()

    def _finish(self) -> Trial:
        plan, trial = self._sweep.plan, self._trial
        if self._results:
            trial = judged(trial, self._results, plan.settings.objectives, plan.constraints)
        if plan.worst_case and trial.status == "ok":
            command = as_tried(trial.overrides, plan.spec(self._point), trial.summary)
            trial = replace(trial, overrides=command)
        if plan.worst_case and plan.is_lossier(self._point):
            trial = replace(trial, broken=[*trial.broken, NOT_EXACT])
        cut_short = trial.status in ("running", "interrupted") or (
            trial.status == "ok" and self._to_run
        )
        if self._stop_reason and cut_short:
            status = "pruned" if self._stop_reason == _PRUNED else "interrupted"
            trial = replace(trial, status=status, message=self._stop_reason, broken=[])
        self._sweep.study.tell(self._handle, trial, excesses(trial, plan.constraints))
        return trial


def _with_all_its_hardware(folder: RunFolder, result: RunResult) -> RunResult:
    """A run that was resumed on unlike hardware compares with the runs of neither kind."""
    setups = [event.info for event in folder.read_events()[0] if event.kind == "setup"]
    kinds = [setup["hardware"] for setup in setups if "hardware" in setup]
    if all(kind == kinds[0] for kind in kinds):
        return result
    folder.emit("setup", hardware={"resumed": "from other hardware"})
    return folder.conclude()
