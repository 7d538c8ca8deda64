"""Mirroring while runs go. Each tracker has a thread, so none can hold up a run or another."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.console.interrupt import Interrupt
from grpo_frontier.lab.results.sweep import SWEEP_FILE
from grpo_frontier.lab.tracking import trackers
from grpo_frontier.lab.tracking.mirror import Mirror
from grpo_frontier.spec import RunSpec

_EVERY_S = 3
_PATIENCE_S = 60  # at the end, for one folder; also the longest wait after a failure


def ui_command(output_dir: Path) -> str:
    return _command_for("ui", output_dir)


def brief(error: BaseException) -> str:
    """MLflow's errors run to many lines of SQL or of retries."""
    if isinstance(error, BadInput):
        return str(error)
    return " ".join(str(error).split())[:200] or type(error).__name__


@dataclass
class _Backlog:
    """What one tracker has still to get."""

    name: str
    pending: dict[Path, bool] = field(default_factory=dict)  # whether the folder is still live
    wake: threading.Event = field(default_factory=threading.Event)
    progress_at: float = 0.0
    mirror: Mirror | None = None


class Tracker:
    """A folder goes to MLflow, and to the trackers that its settings name.

    Every run of a sweep that is followed also goes to `report_to`, though it was made without.
    """

    def __init__(self, output_dir: Path, signals: Interrupt, report_to: Sequence[str] = ()) -> None:
        self._output_dir, self._signals, self._report_to = output_dir, signals, report_to
        self._guard = threading.Lock()
        self._closing = False
        self._noted: set[str] = set()
        self._followed: set[Path] = set()
        self._backlogs = [_Backlog(name) for name in trackers.TITLES]
        self._threads = [
            threading.Thread(target=self._work, args=[backlog], daemon=True)
            for backlog in self._backlogs
        ]

    def follow(self, path: Path) -> None:
        """Keep a run's or a sweep's folder mirrored from now on."""
        self._followed.add(path := path.resolve())
        with self._guard:
            for backlog in self._backlogs:
                backlog.pending.setdefault(path, True)

    def finish(self, path: Path) -> None:
        """Mirror the folder once more, as ended."""
        with self._guard:
            for backlog in self._backlogs:
                backlog.pending[path.resolve()] = False
                backlog.wake.set()

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        """Wait for each tracker to catch up, unless it fails, hangs, or Ctrl-C is pressed again."""
        with self._guard:
            for backlog in self._backlogs:
                backlog.pending = dict.fromkeys(backlog.pending, False)
                backlog.progress_at = time.monotonic()
            self._closing = True
        for backlog in self._backlogs:
            backlog.wake.set()
        presses = self._signals.count
        for backlog, thread in zip(self._backlogs, self._threads, strict=True):
            while thread.is_alive() and self._signals.count == presses:
                if time.monotonic() > backlog.progress_at + _PATIENCE_S:
                    break
                thread.join(0.05)
            if any(self._is_for(backlog, path) for path in list(backlog.pending)):
                terminal.note(
                    f"{trackers.TITLES[backlog.name]} is missing part of this. The run folders "
                    f"hold all of it; to copy it over: {_command_for('sync', self._output_dir)}"
                )
            elif backlog.mirror and backlog.name != trackers.MLFLOW:
                terminal.say(trackers.next_step(backlog.name, self._output_dir))

    def _is_for(self, backlog: _Backlog, path: Path) -> bool:
        by_its_sweep = backlog.name in self._report_to and path.parent in self._followed
        return by_its_sweep or trackers.is_asked_for(backlog.name, path)

    def _work(self, backlog: _Backlog) -> None:
        has_failed, wait_s = False, _EVERY_S
        while True:
            backlog.wake.clear()
            last_round = self._closing
            try:
                self._catch_up(backlog)
                wait_s = _EVERY_S
            except Exception as error:  # whatever a tracker, its database or the network raise
                if not has_failed:
                    terminal.note(
                        f"{trackers.cannot_write(backlog.name, self._output_dir)} "
                        f"({brief(error)}). The run and its record are not affected."
                    )
                # A try may start a process, and that would show in the run's step times.
                has_failed, wait_s = True, min(2 * wait_s, _PATIENCE_S)
            if last_round:
                break
            backlog.wake.wait(wait_s)
        if backlog.mirror:
            with suppress(Exception):  # what is still open is pending, and so is reported
                backlog.mirror.close()

    def _catch_up(self, backlog: _Backlog) -> None:
        if backlog.name == trackers.MLFLOW:  # at once, as it may have lost earlier runs
            self._mirror(backlog)
        with self._guard:
            pending = list(backlog.pending.items())
        # A sweep goes last, because it tags its runs.
        for path, live in sorted(pending, key=lambda item: (item[0] / SWEEP_FILE).exists()):
            with self._guard:  # to the back, so that a folder that always fails blocks no other
                backlog.pending[path] = backlog.pending.pop(path)
            if self._is_for(backlog, path):
                mirror = self._mirror(backlog)
                try:
                    mirror.update(path, live)
                except BadInput as error:
                    note = f"Part of this is left out of {trackers.TITLES[backlog.name]}. {error}"
                    if note not in self._noted:
                        self._noted.add(note)
                        terminal.note(note)
            backlog.progress_at = time.monotonic()
            if not live:
                with self._guard:
                    del backlog.pending[path]

    def _mirror(self, backlog: _Backlog) -> Mirror:
        if backlog.mirror is None:
            backlog.mirror = trackers.open_mirror(backlog.name, self._output_dir)
            with self._guard:
                backlog.pending = dict.fromkeys(backlog.mirror.lost, False) | backlog.pending
        return backlog.mirror


def _command_for(subcommand: str, output_dir: Path) -> str:
    is_default = output_dir == Path(RunSpec.output_dir)
    return terminal.command(subcommand, *([] if is_default else ["--output-dir", str(output_dir)]))
