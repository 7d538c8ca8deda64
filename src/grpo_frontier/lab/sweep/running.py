"""A trial in progress: its tuning runs, and then its seeds in turn.

Several trials share one thread. So whatever waits is a generator, which yields to the other trials
and returns its result in the end.
"""

import math
import shutil
import statistics
import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace

from grpo_frontier.lab.config.space import Point, as_overrides
from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.console.progress import Board, RunProgress
from grpo_frontier.lab.results.comparison import with_curve
from grpo_frontier.lab.results.labels import RunLabel, name_from
from grpo_frontier.lab.results.sweep import Trial, is_job_timeout, is_measured
from grpo_frontier.lab.results.trials import excesses
from grpo_frontier.lab.runs.process import Worker
from grpo_frontier.lab.sweep import ladder, tuning
from grpo_frontier.lab.sweep.archive import Archive
from grpo_frontier.lab.sweep.launchers import Dispatcher
from grpo_frontier.lab.sweep.plan import Plan
from grpo_frontier.lab.sweep.study import Study
from grpo_frontier.lab.tracking.live import Tracker
from grpo_frontier.records import Event, RunFolder, RunResult, planned_steps
from grpo_frontier.records.metrics import describe
from grpo_frontier.records.stops import SignalLog
from grpo_frontier.spec.sizing import keeps_checkpoint

_PRUNED = "Pruned: its reward was below the median of the finished trials at the same step."


@dataclass(frozen=True)
class SweepContext:
    """What every trial of a sweep works with."""

    plan: Plan
    study: Study
    archive: Archive
    dispatcher: Dispatcher
    tracker: Tracker
    board: Board
    signals: SignalLog


class _CutOff(Exception):
    """The trial was ended from outside, which says nothing of its setting: (status, message)."""


class RunningTrial:
    def __init__(self, sweep: SweepContext, trial: Trial, point: Point) -> None:
        self._sweep, self._trial, self._point = sweep, trial, point
        self._rewards: dict[int, float] = {}  # by step, of the run that decides on pruning
        self._best_mean = -math.inf
        self._is_pruned = False
        self.workers = 0  # that it has started
        self.began = time.monotonic()
        self._work = self._from_start_to_finish()

    def poll(self) -> Trial | None:
        """The finished trial, once the study has been told of it."""
        return next(self._work)

    def _from_start_to_finish(self) -> Iterator[Trial | None]:
        plan = self._sweep.plan
        try:
            if self._trial.status == "running":  # a prediction may have ended it
                tuned, at_edge = self._trial.tuned, self._trial.at_edge
                if not self._trial.tuning:  # one that only gets another seed was tuned before
                    tuned, at_edge = yield from tuning.tune(plan, self._point, self._try)
                command = plan.command(self._point | tuned) if tuned else self._trial.overrides
                self._trial = replace(self._trial, tuned=tuned, at_edge=at_edge, overrides=command)
                yield from self._measure(self._point | tuned)
        except _CutOff as cut:
            self._trial = replace(self._trial, status=cut.args[0], message=cut.args[1])
        self._sweep.study.tell(self._trial, excesses(self._trial, plan.constraints))
        yield self._trial

    def _try(self, values: Point) -> Generator[None, None, ladder.Outcome]:
        """Run these values on each tuning seed, until one fails."""
        plan, earlier = self._sweep.plan, self._trial.tuning

        def record(status: str, folders: list[RunFolder], score: float | None = None) -> None:
            runs = [folder.path.name for folder in folders]
            entry = {"values": values, "status": status, "score": score, "runs": runs}
            self._trial = replace(self._trial, tuning=[*earlier, entry])

        if 0 in values.values() or not plan.key_if_valid(self._point | values):
            record("invalid", [])
            return ladder.Outcome("invalid")
        name = f"{self._trial.name} tuning {name_from(as_overrides(values))}"
        seeds, folders, scores = tuning.seeds(plan), list[RunFolder](), []
        for seed in seeds:
            overrides = tuning.overrides(plan, self._point, values, seed)
            folder, done = yield from self._folder(
                overrides, name + f" seed={seed}" * (len(seeds) > 1)
            )
            folders.append(folder)
            record("running", folders)
            result = yield from self._result(folder, done)
            if result.status != "ok" or tuning.SCORE not in result.summary:
                break
            scores.append(result.summary[tuning.SCORE])
        score = statistics.fmean(scores) if len(scores) == len(seeds) else None
        record(result.status, folders, score)
        if result.status == "interrupted" or is_job_timeout(result):
            raise _CutOff(result.status, result.message)
        outcome = result.status if score is None else f"{tuning.SCORE} {score:.3f}"
        terminal.say(f"  {name}: {outcome}")
        curves = (folder.curves().values() for folder in folders)
        rewards = ([m["reward/mean"] for m in curve if "reward/mean" in m] for curve in curves)
        noise = math.hypot(*map(ladder.standard_error, rewards)) / len(folders)
        return ladder.Outcome(result.status, score, noise)

    def _measure(self, point: Point) -> Generator[None, None, None]:
        """Run each seed, until one fails. The first seed's curve decides on pruning."""
        plan = self._sweep.plan
        results: list[RunResult] = []
        seeds = self._trial.seeds or [plan.spec(point).seed]
        for overrides in plan.runs(point, count=len(self._trial.seeds)):
            folder, done = yield from self._folder(overrides)
            runs = self._trial.runs | {folder.path.name: RunLabel.read(folder).id}
            self._trial = replace(self._trial, runs=runs)
            may_prune = plan.settings.prunes and not results
            results.append(with_curve((yield from self._result(folder, done, may_prune)), folder))
            if results[-1].status != "ok":
                break
        self._trial = plan.judged(replace(self._trial, seeds=seeds[: len(results)]), results)
        if self._is_pruned:
            self._trial = replace(self._trial, status="pruned", message=_PRUNED)

    def _folder(
        self, overrides: Sequence[str], tuning_name: str | None = None
    ) -> Generator[None, None, tuple[RunFolder, bool]]:
        """The run's folder once no worker is in it, and whether it already holds the result."""
        sweep, plan, trial = self._sweep, self._sweep.plan, self._trial
        plan.check_data()
        spec = plan.run_spec(overrides)
        earlier = sweep.archive.unfinished(spec)
        while earlier and earlier.is_being_run() and not sweep.signals.count:
            sweep.board.note_once(f"Waiting for the worker that is still at work in {earlier.path}")
            yield
        if sweep.signals.count:
            raise _CutOff("interrupted", sweep.signals.reason)
        # A process's first step is not timed, so two steps that are made apart give no time.
        steps = planned_steps(earlier.effective() if earlier else {}) or spec.train.steps
        is_untimed = earlier and (earlier.last_checkpoint(), steps) == (1, 2)
        if earlier and is_untimed and any(describe(name).unit == "s" for name in plan.metrics):
            shutil.rmtree(earlier.checkpoints_dir)
            sweep.tracker.finish(earlier.path)
        name = tuning_name or (f"{trial.name} seed={spec.seed}" if plan.seeds else trial.name)
        on_base = plan.composer.on_base(overrides)
        label = RunLabel.of(spec, name, on_base, sweep.archive.record.name, trial.number)
        return sweep.archive.folder_for(spec, replace(label, tuning=bool(tuning_name)))

    def _result(
        self, folder: RunFolder, done: bool, may_prune: bool = False
    ) -> Generator[None, None, RunResult]:
        self._sweep.study.note(self._trial)
        if may_prune:
            self._report(folder.read_events()[0])
        result = RunResult.read(folder.path) if done else None
        while result is None:
            result = yield from self._run(folder, may_prune)
        self._sweep.tracker.finish(folder.path)
        return result

    def _run(self, folder: RunFolder, may_prune: bool) -> Generator[None, None, RunResult | None]:
        """Run one worker. None if its job ran out of time, and another job is to take it up."""
        sweep, spec, name = self._sweep, folder.read_spec(), RunLabel.read(folder).name
        self.workers, resumed_at = self.workers + 1, folder.last_checkpoint() or 0
        if resumed_at:
            sweep.board.note_once(f"{name} resumes from step {resumed_at}.")
        progress = RunProgress(sweep.board, folder, name, spec.train.steps)
        worker = sweep.dispatcher.start(folder, spec, saves=sweep.plan.keeps_weights)
        sweep.tracker.follow(folder.path)
        result = None
        while result is None:
            yield
            result, events = sweep.dispatcher.poll(worker), progress.advance()
            step = self._report(events) if may_prune else 0
            is_due = result is None and step >= max(2, progress.steps // 3)
            if is_due and self._best_mean < sweep.study.median_at(step):
                self._is_pruned = True
                worker.stop(_PRUNED)
                if isinstance(worker, Worker):  # it needs no time to save
                    worker.kill()
        progress.close()
        self._is_pruned &= result.status == "interrupted"  # it may have finished just then
        # If a budget ended a run before it saved its model, the checkpoint stands for that.
        is_over = is_measured(result) and (folder.model_dir.exists() or not spec.train.save_model)
        if not sweep.plan.keeps_weights:
            for path in (folder.model_dir, folder.best_model_dir, folder.checkpoints_dir):
                shutil.rmtree(path, ignore_errors=True)
        elif (is_over or self._is_pruned) and not keeps_checkpoint(spec.train):
            shutil.rmtree(folder.checkpoints_dir, ignore_errors=True)
        has_advanced = (folder.last_checkpoint() or 0) > resumed_at
        if is_job_timeout(result) and has_advanced and not sweep.signals.count:
            sweep.plan.check_data()
            return None
        return _with_all_its_hardware(folder, result)

    def _report(self, events: Sequence[Event]) -> int:
        """Give the study the reward of each new step. Returns the last of those steps, or 0."""
        last = 0
        for event in events:
            # A resumed run makes the steps after its checkpoint again.
            is_new = event.kind == "step" and event.step not in self._rewards
            if is_new and event.step and "reward/mean" in event.metrics:
                last, self._rewards[event.step] = event.step, event.metrics["reward/mean"]
                # One step's reward is mostly the luck of its prompts; the mean so far is steadier.
                mean = statistics.fmean(self._rewards.values())
                self._best_mean = max(self._best_mean, mean)
                self._sweep.study.report(self._trial, last, mean)
        return last


def _with_all_its_hardware(folder: RunFolder, result: RunResult) -> RunResult:
    """A run that was resumed on unlike hardware compares with the runs of neither kind."""
    setups = [event.info for event in folder.read_events()[0] if event.kind == "setup"]
    kinds = [setup["hardware"] for setup in setups if "hardware" in setup]
    if all(kind == kinds[0] for kind in kinds):
        return result
    folder.emit("setup", hardware={"resumed": "from other hardware"})
    return folder.conclude()
