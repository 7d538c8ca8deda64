"""A trial in progress: its tuning runs, its seeds in turn, and the pruner's say after each step."""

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
from grpo_frontier.lab.sweep.archive import Archive
from grpo_frontier.lab.sweep.fit.trials import as_tried
from grpo_frontier.lab.sweep.foresight import Foresight
from grpo_frontier.lab.sweep.launchers import Job, Placement
from grpo_frontier.lab.sweep.plan import Plan
from grpo_frontier.lab.sweep.search import Claim
from grpo_frontier.lab.sweep.study import Study
from grpo_frontier.lab.sweep.tuning import Tuning
from grpo_frontier.lab.tracking.live import Tracker
from grpo_frontier.records import Event, RunFolder, RunResult

_BEAT_S = 20
_PRUNED = "Pruned: its reward was below the median of the finished trials at the same step."


@dataclass(frozen=True)
class Bench:
    """What every trial of a sweep works with."""

    plan: Plan
    study: Study
    archive: Archive
    placement: Placement
    tracker: Tracker
    board: Board
    foresight: Foresight


class RunningTrial:
    def __init__(self, bench: Bench, claim: Claim) -> None:
        self._bench, self._handle, self._point = bench, claim.handle, claim.point
        self._tuning = Tuning(bench.plan, claim.point)
        self._trial = bench.foresight.before_running(claim.trial, claim.point)
        self._to_run = [] if self._trial.status == PREDICTED else bench.plan.runs(claim.point)
        self._results: list[RunResult] = []
        self._run: tuple[Worker | Job, RunProgress] | None = None
        self._ended: RunResult | None = None  # of the run in hand
        self._rewards: list[float] = []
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
            with suppress(UpdateFinishedTrialError):  # another process took this one for dead
                self._keep_study_posted(progress.advance())
            if result is None:
                return None
            self._end_run(worker, progress, result)
        while self._to_run and not self._stop_reason:
            if self._results and self._results[-1].status != "ok":
                break
            self._start_run()
            if self._run:
                return None
        return self._finish()

    def tend(self) -> RunResult | None:
        """Keep the run in hand going, without touching the study. Its result, once it has one."""
        if self._run and self._ended is None:
            self._ended = self._run[0].poll()
        return self._ended

    def stop(self, reason: str) -> None:
        self._stop_reason = self._stop_reason or reason
        if self._run:
            self._run[0].stop(reason)

    def kill(self) -> None:
        if self._run:
            self._run[0].kill()

    def close(self) -> None:
        """The sweep is failing. The trial stays open, and the next process to look repairs it."""
        if self._run:
            self._run[0].close()

    def _start_run(self) -> None:
        bench, trial, tried = self._bench, self._trial, self._tuning.values
        bench.plan.check_data()  # a trial's seeds must all see the same
        overrides = self._tuning.overrides() if tried else self._to_run.pop(0)
        spec = bench.plan.composer.spec(overrides)
        name = f"{trial.name} seed={spec.seed}" if bench.plan.seeds else trial.name
        name = f"{trial.name} tuning {name_from(as_overrides(tried))}" if tried else name
        on_base = bench.plan.composer.on_base(overrides)
        label = RunLabel.of(spec, name, on_base, bench.archive.record.name, trial.number)
        folder, done = bench.archive.folder_for(spec, replace(label, tuning=bool(tried)))
        if tried:
            self._trial = self._tuning.started(trial, folder)
        else:
            runs = trial.runs | {folder.path.name: RunLabel.read(folder).id}
            self._trial = replace(trial, runs=runs)
        with suppress(UpdateFinishedTrialError):
            bench.study.note(self._handle, self._trial)
            if done:
                self._keep_study_posted(folder.read_events()[0])
        if done:
            self._take(folder, RunResult.read(folder.path))
            bench.tracker.finish(folder.path)
            return
        self.reused = False
        progress = RunProgress(bench.board, folder, name, spec.train.steps)
        self._run = bench.placement.start(folder, spec), progress
        bench.tracker.follow(folder.path)

    def _end_run(self, worker: Worker | Job, progress: RunProgress, result: RunResult) -> None:
        self._run = self._ended = None
        progress.close()
        self._take(worker.folder, result)
        self._bench.placement.release(worker.folder)
        self._bench.tracker.finish(worker.folder.path)
        if self._bench.plan.worst_case:  # written only for the memory that writing them takes
            shutil.rmtree(worker.folder.model_dir, ignore_errors=True)
            shutil.rmtree(worker.folder.best_model_dir, ignore_errors=True)
            shutil.rmtree(worker.folder.checkpoints_dir, ignore_errors=True)

    def _take(self, folder: RunFolder, result: RunResult) -> None:
        if not self._tuning.values:
            self._results.append(result)
            return
        # A run that was cut off from outside says nothing of its value, and ends the trial.
        cut_off = result.status == "interrupted" or result.message == JOB_TIMEOUT
        self._trial = self._tuning.ended(self._trial, folder, result, counts=not cut_off)
        if cut_off:
            self._trial = replace(self._trial, status=result.status, message=result.message)
        self._to_run = [] if cut_off else self._bench.plan.runs(self._point | self._trial.tuned)

    def _keep_study_posted(self, events: list[Event]) -> None:
        if time.monotonic() > self._beat_at:
            self._beat_at = time.monotonic() + _BEAT_S
            self._bench.study.beat(self._handle)
        if not self._bench.plan.prunes or self._results or self._tuning.values:
            return  # the first seed's curve decides
        for event in events:
            if event.kind == "step" and event.step and "reward/mean" in event.metrics:
                self._rewards.append(event.metrics["reward/mean"])
                # One step's reward is mostly the luck of its prompts; the mean so far is steadier.
                self._handle.report(statistics.fmean(self._rewards), event.step)
                if self._run and self._handle.should_prune():
                    self.stop(_PRUNED)

    def _finish(self) -> Trial:
        plan, trial = self._bench.plan, self._trial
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
        self._bench.study.tell(self._handle, trial, excesses(trial, plan.constraints))
        return trial
