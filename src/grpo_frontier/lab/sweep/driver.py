"""A sweep from start to finish: repair, choose, run, record, until nothing is left to run."""

import difflib
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from hydra.types import HydraContext
from omegaconf import DictConfig
from optuna.pruners import MedianPruner

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.composer import Composer, plain_data
from grpo_frontier.lab.console import interrupt, terminal
from grpo_frontier.lab.console.progress import Board
from grpo_frontier.lab.console.time_left import in_words, sweep_seconds_left
from grpo_frontier.lab.results.frontier import with_frontier
from grpo_frontier.lab.results.sweep import Trial
from grpo_frontier.lab.runs.outcome import Outcome
from grpo_frontier.lab.runs.process import POLL_S
from grpo_frontier.lab.sweep import answer, tuning
from grpo_frontier.lab.sweep.abandoned import at_work, close_abandoned
from grpo_frontier.lab.sweep.archive import Archive
from grpo_frontier.lab.sweep.fit.trials import with_fastest
from grpo_frontier.lab.sweep.foresight import Foresight
from grpo_frontier.lab.sweep.launchers import Placement
from grpo_frontier.lab.sweep.plan import Plan
from grpo_frontier.lab.sweep.running import Bench, RunningTrial
from grpo_frontier.lab.sweep.search import Search, current
from grpo_frontier.lab.sweep.settings import SweepSettings
from grpo_frontier.lab.sweep.storage import explained_storage_errors, storage_url
from grpo_frontier.lab.sweep.study import Study
from grpo_frontier.lab.tracking.live import Tracker, brief

_ASK_AGAIN_S = 1  # while the only trials left are other processes'


def run_sweep(context: HydraContext, config: DictConfig, arguments: Sequence[str]) -> Outcome:
    """The exit code is 0 if at least one setting ran and met the constraints."""
    settings = SweepSettings.from_dict(plain_data(config.hydra.sweeper))
    plan = Plan.make(
        Composer(context.config_loader, config.hydra.job.config_name), settings, arguments
    )
    tuning.check(plan)
    placement = Placement(context, config, settings.parallel)
    archive = Archive(plan.output_dir, plan.record())
    url = storage_url(archive.path, settings.storage)
    with explained_storage_errors(url), at_work(archive.path):
        study = Study(archive.path, settings.storage, settings.objectives)
        steps = plan.composer.values(plan.fixed)["train.steps"]
        study.optuna.pruner = MedianPruner(n_startup_trials=3, n_warmup_steps=max(2, steps // 3))
        with interrupt.Interrupt() as signals, Tracker(plan.output_dir, signals) as tracker:
            with Board() as board:
                foresight = Foresight(plan, placement.is_here, board.note_once)
                bench = Bench(plan, study, archive, placement, tracker, board, foresight)
                status = "interrupted"
                try:
                    status = _Sweep(bench, signals).run()
                finally:
                    foresight.predictor.close()
                    archive.save(archive.record.trials, status)
            has_runs = any(trial.runs for trial in archive.record.trials)
            page = _report(archive.path) if has_runs and status != "interrupted" else None
            tracker.finish(archive.path)  # after the report, which it attaches to the parent run
    tuning.show(archive.record)
    answer.show(archive.record, plan, archive.path, url, page, foresight.remedies)
    code = {"ok": 0, "interrupted": interrupt.EXIT_CODE}.get(status, 1)
    return Outcome(code, asdict(archive.record) | {"folder": str(archive.path.absolute())})


def _report(folder: Path) -> Path | None:
    try:
        from grpo_frontier.lab.report.write import report_sweep  # matplotlib is slow to import

        return report_sweep(folder)
    except Exception as error:  # whatever it is, it must not cost the user the sweep's answer
        terminal.note(f"The report was not written ({brief(error)}). The results are not affected.")
        return None


class _Sweep:
    def __init__(self, bench: Bench, signals: interrupt.Interrupt) -> None:
        self._bench, self._signals = bench, signals
        self._search = Search(bench.plan, bench.study, bench.foresight)
        self._active: list[RunningTrial] = []
        self._done = 0
        self._durations: list[float] = []  # of the trials that this process ran
        processes = bench.plan.composer.values(bench.plan.fixed)["train.processes"]
        self._slots = bench.placement.slots(processes)
        bench.study.storage.meanwhile = self._while_storage_is_away

    def run(self) -> str:
        """Returns the sweep's status."""
        self._begin()
        try:
            self._work()
        finally:
            for trial in self._active:
                trial.close()
        trials = self._save()
        if self._signals.count:
            return "interrupted"
        return "ok" if any(trial.feasible for trial in trials) else "failed"

    def _begin(self) -> None:
        bench = self._bench
        for path in close_abandoned(bench.plan.output_dir):
            bench.tracker.finish(path)
        self._repair()
        trials = self._save()
        bench.tracker.follow(bench.archive.path)
        in_hand = {name for trial in trials if trial.status == "running" for name in trial.folders}
        for path in bench.archive.run_folders():  # MLflow may have missed some of them
            if path.name not in in_hand and (path / "result.json").exists():
                bench.tracker.finish(path)
        done = [t for t in self._search.settled(trials).values() if t.status != "running"]
        for notice in bench.plan.notices():
            terminal.note(notice)
        answer.introduce(bench.plan, bench.archive, self._search.total, len(done))
        self._done = len(done)
        tuning.introduce(bench.plan)

    def _work(self) -> None:
        ask_at = 0.0
        while True:
            if total := self._search.total:
                self._bench.board.show_sweep(self._done, total, self._seconds_left())
            for running in list(self._active):
                if self._signals.count:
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
                self._bench.plan.check_data()
                busy = any(trial.status == "running" for trial in self._bench.study.trials())
                if claim := self._search.next():
                    self._active.append(RunningTrial(self._bench, claim))
                    continue
                if not busy and not self._active:
                    return
                ask_at = time.monotonic() + _ASK_AGAIN_S
            time.sleep(POLL_S)

    def _while_storage_is_away(self) -> None:
        if self._signals.count:
            raise KeyboardInterrupt
        for running in self._active:
            running.tend()

    def _repair(self) -> None:
        for lost in self._bench.study.repair():
            for path in self._bench.archive.close_runs_of(lost):
                self._bench.tracker.finish(path)
            if lost.key:
                terminal.note(f"The process that was running {lost.name} was killed.")

    def _save(self) -> list[Trial]:
        bench = self._bench
        trials = with_frontier(current(bench.study.trials()), bench.plan.settings.objectives)
        if bench.plan.worst_case and list(bench.plan.settings.objectives) == ["time/step_s"]:
            trials = with_fastest(trials, bench.archive.path)
        bench.archive.save(trials)
        return trials

    def _seconds_left(self) -> float | None:
        if not self._search.total or self._signals.count:
            return None
        running = [trial.seconds for trial in self._active]
        left = self._search.total - self._done
        return sweep_seconds_left(self._durations, running, left, self._slots)

    def _finished(self, trial: Trial, running: RunningTrial) -> None:
        settled = self._search.settled(self._save()).values()
        self._done = sum(other.status != "running" for other in settled)
        if not running.reused:
            self._durations.append(running.seconds)
        if caveat := answer.no_gpu_measured(self._bench.archive.record):
            self._bench.board.note_once(caveat)
        record = self._bench.archive.record
        answer.announce(trial, self._done, self._search.total, record, running.reused)
        if (left := in_words(self._seconds_left())) and not terminal.can_redraw():
            terminal.say(f"The sweep has {left}.")
        self._bench.placement.check_launcher()
        if trial.status == "ok":
            self._refuse_mistyped_metrics(trial)

    def _refuse_mistyped_metrics(self, trial: Trial) -> None:
        """Only a finished run says which metrics there are."""
        plan = self._bench.plan
        for name in (*plan.settings.objectives, *(item.metric for item in plan.constraints)):
            if any(name in other.summary for other in self._bench.archive.record.trials):
                continue
            if close := difflib.get_close_matches(name, trial.summary, n=1, cutoff=0.88):
                raise BadInput(f"Runs report no metric named {name}. Did you mean {close[0]}?")
            self._bench.board.note_once(
                f"A run did not measure {name}, so it cannot be on the frontier. "
                f"It measured: {', '.join(sorted(trial.summary))}."
            )
