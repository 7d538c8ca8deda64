"""A sweep from start to finish: repair, choose, run, record, until nothing is left to run."""

import difflib
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from hydra.types import HydraContext
from omegaconf import DictConfig

from grpo_frontier.errors import BadInput, brief
from grpo_frontier.lab.config.composer import Composer, plain_data
from grpo_frontier.lab.console import interrupt, terminal
from grpo_frontier.lab.console.outcome import Outcome
from grpo_frontier.lab.console.progress import Board
from grpo_frontier.lab.console.time_left import in_words, sweep_seconds_left
from grpo_frontier.lab.report.analysis import Analysis, analyses
from grpo_frontier.lab.report.noise import Noise
from grpo_frontier.lab.report.sources import Sources, add_trials
from grpo_frontier.lab.report.wording import count
from grpo_frontier.lab.results.sweep import Trial
from grpo_frontier.lab.runs.process import POLL_S
from grpo_frontier.lab.sweep import answer, disk, introduction
from grpo_frontier.lab.sweep.abandoned import at_work, close_abandoned, close_killed, run_folders
from grpo_frontier.lab.sweep.archive import Archive, is_unfinished
from grpo_frontier.lab.sweep.fit.answer import no_gpu_measured
from grpo_frontier.lab.sweep.fit.plan import FitPlan
from grpo_frontier.lab.sweep.launchers import Dispatcher
from grpo_frontier.lab.sweep.naming import as_begun, first_record
from grpo_frontier.lab.sweep.plan import current
from grpo_frontier.lab.sweep.planning import make_plan
from grpo_frontier.lab.sweep.predictions import TrialPredictions
from grpo_frontier.lab.sweep.running import RunningTrial, SweepContext
from grpo_frontier.lab.sweep.search import Search
from grpo_frontier.lab.sweep.settings import SweepSettings
from grpo_frontier.lab.sweep.storage import Database
from grpo_frontier.lab.sweep.study import Study
from grpo_frontier.lab.tracking.live import Tracker
from grpo_frontier.lab.tracking.store import sqlite_url
from grpo_frontier.lab.tracking.trackers import require
from grpo_frontier.records import RunFolder

_ASK_AGAIN_S = 1  # while the only trials left are in hand
_COMPARING_SHARE = 0.02  # of a sweep's time, at most, goes into keeping its frontier up to date
_STOPPING = "Stopping. Each run saves its last whole step; a second Ctrl-C kills it."


def run_sweep(context: HydraContext, config: DictConfig, arguments: Sequence[str]) -> Outcome:
    """The exit code is 0 if at least one setting ran and met the constraints."""
    settings = SweepSettings.from_dict(plain_data(config.hydra.sweeper))
    composer = Composer(context.config_loader, config.hydra.job.config_name)
    plan = as_begun(make_plan(composer, settings, arguments), config.hydra.overrides.hydra)
    signals = interrupt.Interrupt()
    require(report_to := composer.values(plan.fixed)["report_to"])
    dispatcher = Dispatcher(context, config, settings.parallel, signals)
    archive = Archive(plan.output_dir, first_record(plan))
    forecast = disk.forecast(plan, archive)
    archive.path.mkdir(parents=True, exist_ok=True)
    database = Database(settings.storage or sqlite_url(archive.path / "study.db"), signals)
    with database.explained_errors(), at_work(archive.path):
        study = Study(archive.path, database, settings)
        with signals, Tracker(plan.output_dir, signals, report_to) as tracker:
            board, status = Board(), "interrupted"
            predictions = TrialPredictions(plan, dispatcher.is_here, board.note_once)
            sweep = SweepContext(plan, study, archive, dispatcher, tracker, board, signals)
            try:
                with board, predictions.predictor, dispatcher:
                    status = _Sweep(sweep, predictions).run(forecast)
            finally:
                archive.save(archive.record.trials, status)
            analysed = _compared(archive, terminal.note)
            has_runs = any(trial.runs for trial in archive.record.trials)
            page = _report(archive.path) if has_runs and status != "interrupted" else None
            tracker.finish(archive.path)  # after the report, which it attaches to the parent run
    answer.show(archive.record, analysed, archive.path, page, predictions.remedies)
    if settings.is_search:
        terminal.say(f"Optuna study {archive.record.name}:  {database.url}")
    code = {"ok": 0, "interrupted": interrupt.EXIT_CODE}.get(status, 1)
    return Outcome(code, asdict(archive.record) | {"folder": str(archive.path.absolute())})


def _compared(archive: Archive, note: Callable[[str], None]) -> list[Analysis]:
    """Mark the frontier in the record, by the comparison that the report makes."""
    found, record = Sources(), archive.record
    try:
        add_trials(found, record, archive.path)
        analysed = analyses(found, Noise())
    except Exception as error:  # whatever it is, it must not cost the user the runs and their table
        note(f"The settings were not compared ({brief(error)}). The results are not affected.")
        return []
    runs = (run for analysis in analysed for setting in analysis.frontier for run in setting.runs)
    on = {run.trial.number for run in runs if run.trial}
    archive.save([replace(t, frontier=t.number in on) for t in record.trials], record.status)
    return analysed


def _report(folder: Path) -> Path | None:
    try:
        from grpo_frontier.lab.report.write import report_sweep  # matplotlib is slow to import

        return report_sweep(folder)
    except Exception as error:  # whatever it is, it must not cost the user the sweep's answer
        terminal.note(f"The report was not written ({brief(error)}). The results are not affected.")
        return None


class _Sweep:
    def __init__(self, sweep: SweepContext, predictions: TrialPredictions) -> None:
        self._sweep, self._predictions, plan = sweep, predictions, sweep.plan
        choose = partial(predictions.next_of_fit, plan) if isinstance(plan, FitPlan) else None
        self._search = Search(plan, sweep.study, choose)
        self._active: list[RunningTrial] = []
        self._done = 0
        self._compare_at = 0.0
        self._durations: list[float] = []  # of the trials that this process ran
        self._workers = 0  # that those started
        self._runs_left = 0, 0  # with a resolution: those that are likely, and the most
        self._slots = sweep.dispatcher.slots(plan.composer.values(plan.fixed)["train.processes"])

    def run(self, forecast: str | None) -> str:
        """Returns the sweep's status."""
        sweep = self._sweep
        for path in close_abandoned(sweep.plan.output_dir):
            sweep.tracker.finish(path, is_own=False)
        self._repair()
        in_hand = {name for t in self._save() if t.status == "running" for name in t.folders}
        sweep.tracker.follow(sweep.archive.path)
        for folder in run_folders(sweep.archive.path):  # MLflow may have missed some of them
            if folder.path.name not in in_hand and folder.result_file.exists():
                self._mirror(folder)
        introduction.show(sweep.plan, sweep.archive, self._done, forecast)
        self._work()
        self._save()
        is_met = any(trial.feasible for trial in sweep.archive.record.trials)
        return "interrupted" if sweep.signals.count else "ok" if is_met else "failed"

    def _work(self) -> None:
        sweep, ask_at = self._sweep, 0.0
        while self._active or not sweep.signals.count:
            sweep.study.beat()
            if total := sweep.plan.total:
                sweep.board.show_sweep(self._done, total, self._seconds_left())
            for running in list(self._active):
                if sweep.signals.count:
                    sweep.board.note_once(_STOPPING)
                if trial := running.poll():
                    self._finished(trial, running)
                    ask_at = 0.0
            has_room = len(self._active) < self._slots and not sweep.signals.count
            if has_room and time.monotonic() >= ask_at:
                self._repair()
                sweep.plan.check_data()
                if claim := self._search.next():
                    trial = self._predictions.before_running(*claim, sweep.study.trials)
                    self._active.append(RunningTrial(sweep, trial, claim[1] | (trial.chosen or {})))
                    continue
                if not (self._search.is_waiting or self._active):
                    return
                ask_at = time.monotonic() + _ASK_AGAIN_S
            time.sleep(POLL_S)

    def _mirror(self, folder: RunFolder) -> None:
        """A run that will go on stays open in MLflow, at most until this command ends."""
        tracker = self._sweep.tracker
        (tracker.follow if is_unfinished(folder) else tracker.finish)(folder.path)

    def _repair(self) -> None:
        for lost in self._sweep.study.fail_lost_trials():
            for folder in (RunFolder(self._sweep.archive.path / name) for name in lost.folders):
                if folder.spec_file.exists():  # else it ran on a machine with its own output_dir
                    close_killed(folder)
                    self._mirror(folder)
            if lost.key:
                terminal.note(f"The process that was running {lost.name} was killed.")

    def _save(self) -> list[Trial]:
        study, archive = self._sweep.study, self._sweep.archive
        stored, resolution = study.trials(), self._search.resolution
        kept = [*map(study.with_message, current(stored, so_far=bool(resolution)))]
        if isinstance(plan := self._sweep.plan, FitPlan):
            archive.save(plan.with_choice(kept, archive.path))
        else:
            on = {trial.key for trial in archive.record.trials if trial.frontier}
            archive.save([replace(t, frontier=t.feasible and t.key in on) for t in kept])
        self._done = sum(t.status != "running" for t in self._search.settled(stored).values())
        self._runs_left = resolution.runs_left(stored) if resolution else (0, 0)
        return current(stored)

    def _seconds_left(self) -> float | None:
        if not self._sweep.plan.total or self._sweep.signals.count:
            return None
        if self._search.resolution:
            seconds = self._runs_left[0] * sum(self._durations) / self._slots
            return seconds / self._workers if seconds else None
        running = [time.monotonic() - trial.began for trial in self._active]
        left = self._sweep.plan.total - self._done
        return sweep_seconds_left(self._durations, running, left, self._slots)

    def _finished(self, trial: Trial, running: RunningTrial) -> None:
        sweep = self._sweep
        self._active.remove(running)
        if running.workers:
            self._workers += running.workers
            self._durations.append(time.monotonic() - running.began)
        measured = {name for other in self._save() for name in other.summary}
        if (began := time.monotonic()) >= self._compare_at:  # so that a killed sweep has one too
            _compared(sweep.archive, sweep.board.note_once)
            self._compare_at = began + (time.monotonic() - began) / _COMPARING_SHARE
        if caveat := no_gpu_measured(sweep.archive.record):
            sweep.board.note_once(caveat)
        answer.announce(
            trial, self._done, sweep.plan.total, sweep.archive.record, not running.workers
        )
        left, (likely, most) = in_words(self._seconds_left()), self._runs_left
        if likely and not sweep.signals.count:
            time_left = f", with {left}" if left else ""
            terminal.say(f"  Likely {count(likely, 'more run')}{time_left}; at most {most}.")
        elif left and not terminal.can_redraw():
            terminal.say(f"The sweep has {left}.")
        sweep.dispatcher.check_launcher()
        # Only a finished run says which metrics there are, and so whether one was mistyped.
        for name in [n for n in sweep.plan.metrics if trial.status == "ok" and n not in measured]:
            if close := difflib.get_close_matches(name, trial.summary, n=1, cutoff=0.88):
                raise BadInput(f"Runs report no metric named {name}. Did you mean {close[0]}?")
            sweep.board.note_once(
                f"A run did not measure {name}, so it cannot be on the frontier. "
                f"It measured: {', '.join(sorted(trial.summary))}."
            )
