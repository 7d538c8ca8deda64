"""Mirroring while runs go. Each tracker has a thread, so none can hold up a run or another."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from grpo_frontier.errors import BadInput, brief
from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.console.interrupt import Interrupt
from grpo_frontier.lab.results.sweep import is_sweep
from grpo_frontier.lab.tracking import trackers
from grpo_frontier.lab.tracking.mirror import Busy, Mirror
from grpo_frontier.spec import RunSpec

_EVERY_S = 3
_PATIENCE_S = 60  # at the end, for one folder; also the longest wait after a failure


def ui_command(output_dir: Path) -> str:
    return _command_for(output_dir, "ui")


class Tracker:
    """Mirrors a command's folders to MLflow, and to the trackers in `report_to`."""

    def __init__(self, output_dir: Path, signals: Interrupt, report_to: Sequence[str]) -> None:
        names = dict.fromkeys([trackers.MLFLOW, *report_to])
        self._signals, self._threads = signals, [TrackerThread(n, output_dir) for n in names]

    def follow(self, path: Path) -> None:
        """Keep a run's or a sweep's folder mirrored from now on."""
        for thread in self._threads:
            thread.add(path, live=True)

    def finish(self, path: Path, is_own: bool = True) -> None:
        """Mirror the folder once more, as ended. That of another command goes only to MLflow."""
        for thread in self._threads if is_own else self._threads[:1]:
            thread.add(path, live=False)

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        """Wait for each tracker to catch up, unless it fails, hangs, or Ctrl-C is pressed again."""
        presses = self._signals.count
        for thread in self._threads:
            thread.close()
        for thread in self._threads:
            while thread.is_working() and self._signals.count == presses:
                thread.join(0.05)
            thread.advise()


class TrackerThread(threading.Thread):
    def __init__(self, name: str, output_dir: Path) -> None:
        super().__init__(name=name, daemon=True)
        self._title, self._output_dir = trackers.TITLES[name], output_dir
        self._pending: dict[Path, bool] = {}  # whether the folder is still live
        self._guard, self._wake = threading.Lock(), threading.Event()
        self._mirror: Mirror | None = None
        self._noted: set[str] = set()
        self._closing, self._has_mirrored, self._progress_at = False, False, 0.0

    def add(self, path: Path, live: bool) -> None:
        with self._guard:
            self._pending[path.resolve()] = live and self._pending.get(path.resolve(), True)
        if not live:
            self._wake.set()

    def close(self) -> None:
        with self._guard:
            self._pending = dict.fromkeys(self._pending, False)
            self._closing, self._progress_at = True, time.monotonic()
        self._wake.set()

    def is_working(self) -> bool:
        return self.is_alive() and time.monotonic() < self._progress_at + _PATIENCE_S

    def advise(self) -> None:
        is_mlflow = self.name == trackers.MLFLOW
        if missing := list(self._pending):
            # The runs of a sweep that is repeated may have been made without this tracker.
            roots = {path.parent if is_sweep(path.parent) else path for path in missing}
            words = [] if is_mlflow else [*map(str, sorted(roots)), "--report-to", self.name]
            terminal.note(
                f"{self._title} is missing part of this. The run folders hold all of it; "
                f"to copy it over: {_command_for(self._output_dir, 'sync', *words)}"
            )
        elif self._has_mirrored and not is_mlflow:
            trackers.say_next_step(self.name, self._output_dir)

    def run(self) -> None:
        has_failed, wait_s = False, _EVERY_S
        while True:
            self._wake.clear()
            last_round = self._closing
            try:
                self._catch_up()
                wait_s = _EVERY_S
            except Exception as error:  # whatever a tracker, its database or the network raise
                if not has_failed:
                    terminal.note(
                        f"{trackers.cannot_write(self.name, self._output_dir)} "
                        f"({brief(error)}). The run and its record are not affected."
                    )
                # A try may start a process, and that would show in the run's step times.
                has_failed, wait_s = True, min(2 * wait_s, _PATIENCE_S)
            if last_round:
                break
            self._wake.wait(wait_s)
        if self._mirror:
            with suppress(Exception):  # what is still open is pending, and so is reported
                self._mirror.close()

    def _catch_up(self) -> None:
        if self._mirror is None:
            self._mirror = trackers.open_mirror(self.name, self._output_dir)
            with self._guard:
                self._pending = dict.fromkeys(self._mirror.lost, False) | self._pending
        with self._guard:
            pending = list(self._pending.items())
        # A sweep goes last, because it tags its runs.
        for path, live in sorted(pending, key=lambda item: is_sweep(item[0])):
            with self._guard:  # to the back, so that a folder that always fails blocks no other
                self._pending[path] = self._pending.pop(path)
            try:
                self._mirror.update(path, live)
            except Busy:
                continue
            except BadInput as error:
                if str(error) not in self._noted:
                    self._noted.add(str(error))
                    terminal.note(f"Part of this is left out of {self._title}. {error}")
            self._has_mirrored, self._progress_at = True, time.monotonic()
            if not live:
                with self._guard:
                    del self._pending[path]


def _command_for(output_dir: Path, *words: str) -> str:
    is_default = output_dir == Path(RunSpec.output_dir)
    return terminal.command(*words, *([] if is_default else ["--output-dir", str(output_dir)]))
