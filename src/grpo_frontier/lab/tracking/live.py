"""Mirroring while runs go, from a thread, so that nothing MLflow does can hold up or end a run."""

import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING, Self

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.console.interrupt import Interrupt
from grpo_frontier.lab.results.sweep import SWEEP_FILE
from grpo_frontier.lab.tracking.store import open_store, tracking_uri
from grpo_frontier.spec import RunSpec

if TYPE_CHECKING:
    from grpo_frontier.lab.tracking.mirror import Mirror

_EVERY_S = 3
_PATIENCE_S = 60  # at the end, for one folder


def ui_command(output_dir: Path) -> str:
    return _command_for("ui", output_dir)


def brief(error: BaseException) -> str:
    """MLflow's errors run to many lines of SQL or of retries."""
    if isinstance(error, BadInput):
        return str(error)
    return " ".join(str(error).split())[:200] or type(error).__name__


class Tracker:
    def __init__(self, output_dir: Path, signals: Interrupt) -> None:
        self._output_dir, self._signals = output_dir, signals
        self._pending: dict[Path, bool] = {}  # whether the folder is still live
        self._guard = threading.Lock()
        self._wake = threading.Event()
        self._closing = False
        self._warned = False
        self._noted: set[str] = set()
        self._progress_at = time.monotonic()
        self._mirror: Mirror | None = None
        self._thread = threading.Thread(target=self._work, daemon=True)

    def follow(self, path: Path) -> None:
        """Keep a run's or a sweep's folder mirrored from now on."""
        with self._guard:
            self._pending.setdefault(path.resolve(), True)

    def finish(self, path: Path) -> None:
        """Mirror the folder once more, as ended."""
        with self._guard:
            self._pending[path.resolve()] = False
        self._wake.set()

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        """Wait for the mirror to catch up, unless it fails, hangs, or Ctrl-C is pressed again."""
        with self._guard:
            self._pending = dict.fromkeys(self._pending, False)
            self._closing = True
        self._wake.set()
        self._progress_at, presses = time.monotonic(), self._signals.count
        while self._thread.is_alive() and self._signals.count == presses:
            if time.monotonic() > self._progress_at + _PATIENCE_S:
                break
            self._thread.join(0.05)
        if self._pending:
            terminal.note(
                "MLflow is missing part of this. The run folders hold all of it; to copy it over: "
                + _command_for("sync", self._output_dir)
            )

    def _work(self) -> None:
        while True:
            last_round = self._closing
            self._wake.clear()
            try:
                self._catch_up()
            except Exception as error:  # whatever MLflow, its database or the network raise
                if not self._warned:
                    self._warned = True
                    terminal.note(
                        f"Cannot write to MLflow at {tracking_uri(self._output_dir)} "
                        f"({brief(error)}). The run and its record are not affected."
                    )
            if last_round:
                return
            self._wake.wait(_EVERY_S)

    def _catch_up(self) -> None:
        if self._mirror is None:
            store = open_store(self._output_dir)
            from grpo_frontier.lab.tracking.mirror import Mirror

            self._mirror = Mirror(store)
            with self._guard:
                self._pending = dict.fromkeys(store.lost, False) | self._pending
        with self._guard:
            pending = list(self._pending.items())
        # A sweep goes last, because it tags its runs.
        for path, live in sorted(pending, key=lambda item: (item[0] / SWEEP_FILE).exists()):
            with self._guard:  # to the back, so that a folder that always fails blocks no other
                self._pending[path] = self._pending.pop(path)
            try:
                self._mirror.update(path, live)
            except BadInput as error:
                if str(error) not in self._noted:
                    self._noted.add(str(error))
                    terminal.note(f"Part of this is left out of MLflow. {error}")
            self._progress_at = time.monotonic()
            if not live:
                with self._guard:
                    del self._pending[path]


def _command_for(subcommand: str, output_dir: Path) -> str:
    is_default = output_dir == Path(RunSpec.output_dir)
    return terminal.command(subcommand, *([] if is_default else ["--output-dir", str(output_dir)]))
