"""A sweep from start to finish: repair, choose, run, record, until nothing is left to run."""

import difflib
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from hydra.types import HydraContext
from omegaconf import DictConfig

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config import hub
from grpo_frontier.lab.config.composer import Composer, plain_data
from grpo_frontier.lab.console import interrupt, terminal
from grpo_frontier.lab.console.progress import Board
from grpo_frontier.lab.console.time_left import in_words, sweep_seconds_left
from grpo_frontier.lab.results.frontier import with_frontier
from grpo_frontier.lab.results.labels import RunLabel
from grpo_frontier.lab.results.sweep import JOB_TIMEOUT, MEASURED, Trial
from grpo_frontier.lab.runs.outcome import Outcome
from grpo_frontier.lab.runs.process import POLL_S
from grpo_frontier.lab.sweep import answer, disk, tuning
from grpo_frontier.lab.sweep.abandoned import at_work, close_abandoned
from grpo_frontier.lab.sweep.archive import Archive, close_killed, is_unfinished, run_folders
from grpo_frontier.lab.sweep.fit.trials import with_fastest
from grpo_frontier.lab.sweep.launchers import Placement
from grpo_frontier.lab.sweep.plan import Plan
from grpo_frontier.lab.sweep.predictions import TrialPredictions
from grpo_frontier.lab.sweep.running import RunningTrial, SweepContext
from grpo_frontier.lab.sweep.search import Search, current
from grpo_frontier.lab.sweep.settings import SweepSettings
from grpo_frontier.lab.sweep.storage import explained_storage_errors, storage_url
from grpo_frontier.lab.sweep.study import Study
from grpo_frontier.lab.tracking.live import Tracker, brief
from grpo_frontier.records import RunFolder

_ASK_AGAIN_S = 1  # while the only trials left are other processes'
_STOPPING = "Stopping. Each run saves its last whole step; a second Ctrl-C kills it."


def run_sweep(context: HydraContext, config: DictConfig, arguments: Sequence[str]) -> Outcome:
    """The exit code is 0 if at least one setting ran and met the constraints."""
    settings = SweepSettings.from_dict(plain_data(config.hydra.sweeper))
    plan = Plan.make(
        Composer(context.config_loader, config.hydra.job.config_name), settings, arguments
    )
    tuning.check(plan)
    placement = Placement(context, config, settings.parallel)
    archive = Archive(plan.output_dir, plan.record(hub.current_commits(plan.examples())))
    forecast = _check_disk(plan, archive)
    archive.path.mkdir(parents=True, exist_ok=True)
    url = storage_url(archive.path, settings.storage)
    with explained_storage_errors(url), at_work(archive.path):
        study = Study(archive.path, settings.storage, settings.objectives)
        with interrupt.Interrupt() as signals, Tracker(plan.output_dir, signals) as tracker:
            with Board() as board:
                predictions = TrialPredictions(plan, placement.is_here, board.note_once)
                sweep = SweepContext(plan, study, archive, placement, tracker, board, predictions)
                status = "interrupted"
                try:
                    status = _Sweep(sweep, signals).run(forecast)
                finally:
                    predictions.predictor.close()
                    archive.save(archive.record.trials, status)
            has_runs = any(trial.runs for trial in archive.record.trials)
            page = _report(archive.path) if has_runs and status != "interrupted" else None
            tracker.finish(archive.path)  # after the report, which it attaches to the parent run
    tuning.show(archive.record)
    answer.show(archive.record, plan, archive.path, url, page, predictions.remedies)
    code = {"ok": 0, "interrupted": interrupt.EXIT_CODE}.get(status, 1)
    return Outcome(code, asdict(archive.record) | {"folder": str(archive.path.absolute())})


def _check_disk(plan: Plan, archive: Archive) -> str | None:
    """Counts only the runs that are still to make. A fit deletes what each trial saved."""
    if plan.worst_case:
        return None
    trials = [trial for trial in archive.record.trials if trial.message != JOB_TIMEOUT]
    done = {t.key for t in trials if t.status in MEASURED or (t.pruned and plan.prunes)}
    if not plan.grid:
        runs = ((plan.total or 0) - len(done)) * max(1, len(plan.seeds))
        return disk.check(plan.examples(), runs, archive.path)
    points = [point for key, point in list(plan.grid.items())[: plan.total] if key not in done]
    specs = [plan.run_spec(overrides) for point in points for overrides in plan.runs(point)]
    specs = [spec for spec in specs if not archive.measured(spec, RunLabel.of(spec, "", []))]
    return disk.check(specs, len(specs), archive.path)


def _report(folder: Path) -> Path | None:
    try:
        from grpo_frontier.lab.report.write import report_sweep  # matplotlib is slow to import

        return report_sweep(folder)
    except Exception as error:  # whatever it is, it must not cost the user the sweep's answer
        terminal.note(f"The report was not written ({brief(error)}). The results are not affected.")
        return None


class _Sweep:
    def __init__(self, sweep: SweepContext, signals: interrupt.Interrupt) -> None:
        self._sweep, self._signals = sweep, signals
        self._search = Search(sweep.plan, sweep.study, sweep.predictions)
        self._active: list[RunningTrial] = []
        self._done = 0
        self._durations: list[float] = []  # of the trials that this process ran
        processes = sweep.plan.composer.values(sweep.plan.fixed)["train.processes"]
        self._slots = sweep.placement.slots(processes)
        sweep.study.storage.meanwhile = self._while_storage_is_away

    def run(self, forecast: str | None) -> str:
        """Returns the sweep's status."""
        self._begin()
        if forecast:
            terminal.note(forecast)
        try:
            self._work()
        finally:
            self._stop_the_rest()
        trials = self._save()
        if self._signals.count:
            return "interrupted"
        return "ok" if any(trial.feasible for trial in trials) else "failed"

    def _begin(self) -> None:
        sweep = self._sweep
        for path in close_abandoned(sweep.plan.output_dir):
            sweep.tracker.finish(path)
        self._repair()
        trials = self._save()
        sweep.tracker.follow(sweep.archive.path)
        in_hand = {name for trial in trials if trial.status == "running" for name in trial.folders}
        for folder in run_folders(sweep.archive.path):  # MLflow may have missed some of them
            if folder.path.name not in in_hand and folder.result_file.exists():
                self._mirror(folder)
        done = [t for t in self._search.settled(trials).values() if t.status != "running"]
        for notice in sweep.plan.notices():
            terminal.note(notice)
        answer.introduce(sweep.plan, sweep.archive, len(done))
        self._done = len(done)
        tuning.introduce(sweep.plan)

    def _work(self) -> None:
        ask_at = 0.0
        while True:
            if total := self._sweep.plan.total:
                self._sweep.board.show_sweep(self._done, total, self._seconds_left())
            for running in list(self._active):
                if self._signals.count:
                    self._sweep.board.note_once(_STOPPING)
                    running.stop(self._signals.reason)
                if self._signals.insists:
                    running.kill()
                if trial := running.poll():
                    self._active.remove(running)
                    self._finished(trial, running)
                    ask_at = 0.0
            if self._signals.count:
                if not self._active:
                    return
            elif len(self._active) < self._slots and time.monotonic() >= ask_at:
                self._repair()
                self._sweep.plan.check_data()
                busy = any(trial.status == "running" for trial in self._sweep.study.trials())
                if claim := self._search.next():
                    self._active.append(RunningTrial(self._sweep, claim))
                    continue
                if not busy and not self._active:
                    return
                ask_at = time.monotonic() + _ASK_AGAIN_S
            time.sleep(POLL_S)

    def _stop_the_rest(self) -> None:
        """If the sweep is failing. Their trials stay open, for the next process to repair."""
        for running in self._active:
            running.stop("The command that started it failed.")
        for running in self._active:
            while running.is_running() and not self._signals.insists:
                time.sleep(POLL_S)
            running.close()

    def _mirror(self, folder: RunFolder) -> None:
        """A run that will go on stays open in MLflow, at most until this command ends."""
        tracker = self._sweep.tracker
        (tracker.follow if is_unfinished(folder) else tracker.finish)(folder.path)

    def _while_storage_is_away(self) -> None:
        if self._signals.count:
            raise KeyboardInterrupt
        for running in self._active:
            running.tend()

    def _repair(self) -> None:
        for lost in self._sweep.study.repair():
            for folder in (RunFolder(self._sweep.archive.path / name) for name in lost.folders):
                if folder.spec_file.exists():  # else it ran on a machine with its own output_dir
                    close_killed(folder)
                    self._mirror(folder)
            if lost.key:
                terminal.note(f"The process that was running {lost.name} was killed.")

    def _save(self) -> list[Trial]:
        sweep = self._sweep
        trials = with_frontier(current(sweep.study.trials()), sweep.plan.settings.objectives)
        if sweep.plan.worst_case and list(sweep.plan.settings.objectives) == ["time/step_s"]:
            trials = with_fastest(trials, sweep.archive.path)
        sweep.archive.save(trials)
        return trials

    def _seconds_left(self) -> float | None:
        if not self._sweep.plan.total or self._signals.count:
            return None
        running = [trial.seconds for trial in self._active]
        left = self._sweep.plan.total - self._done
        return sweep_seconds_left(self._durations, running, left, self._slots)

    def _finished(self, trial: Trial, running: RunningTrial) -> None:
        settled = self._search.settled(self._save()).values()
        self._done = sum(other.status != "running" for other in settled)
        if not running.reused:
            self._durations.append(running.seconds)
        if caveat := answer.no_gpu_measured(self._sweep.archive.record):
            self._sweep.board.note_once(caveat)
        record = self._sweep.archive.record
        answer.announce(trial, self._done, self._sweep.plan.total, record, running.reused)
        if (left := in_words(self._seconds_left())) and not terminal.can_redraw():
            terminal.say(f"The sweep has {left}.")
        self._sweep.placement.check_launcher()
        if trial.status == "ok":
            self._refuse_mistyped_metrics(trial)

    def _refuse_mistyped_metrics(self, trial: Trial) -> None:
        """Only a finished run says which metrics there are."""
        plan = self._sweep.plan
        for name in (*plan.settings.objectives, *(item.metric for item in plan.constraints)):
            if any(name in other.summary for other in self._sweep.archive.record.trials):
                continue
            if close := difflib.get_close_matches(name, trial.summary, n=1, cutoff=0.88):
                raise BadInput(f"Runs report no metric named {name}. Did you mean {close[0]}?")
            self._sweep.board.note_once(
                f"A run did not measure {name}, so it cannot be on the frontier. "
                f"It measured: {', '.join(sorted(trial.summary))}."
            )
