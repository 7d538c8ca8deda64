"""The one way in which a run ends: on success, an error, a memory budget, or a lost process.

It saves the last whole step if it can, and records a true status.
"""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

from grpo_frontier.errors import BadInput, Diverged, is_out_of_memory
from grpo_frontier.records import RunFolder, Status
from grpo_frontier.records.files import is_disk_full
from grpo_frontier.records.stops import stopped_by
from grpo_frontier.spec import BudgetSpec
from grpo_frontier.spec.redact import redact
from grpo_frontier.worker.runtime.interrupter import Interrupter, Stopped
from grpo_frontier.worker.runtime.machine import resident_peak_mib
from grpo_frontier.worker.runtime.ranks import Ranks

if TYPE_CHECKING:  # it imports torch
    from grpo_frontier.worker.runtime.safe_stop import SafeStop

_POLL_SECONDS = 0.05
_NEWS_SECONDS = 1.0  # for the watchdog to notice a process that has gone, and name it
_ANOTHER_RANK = "Another process of the run was stopped."


class Guard:
    """Everything durable is appended or renamed into place, so the process may stop anywhere."""

    def __init__(
        self, folder: RunFolder, budget: BudgetSpec, ranks: Ranks, interrupter: Interrupter
    ) -> None:
        self.interrupter = interrupter
        self._folder, self._budget, self._ranks = folder, budget, ranks
        self._ending = threading.RLock()
        self._pid = os.getpid()
        self.phase = "load"
        self.on_cpu = False  # then the device's memory is the host's
        self.last_peaks: Callable[[], dict[str, float]] = dict
        self.safe_stop: SafeStop | None = None  # while the run trains
        self._over_budget: str | None = None  # the message, while the run saves
        self._is_leaving = False

    def watch(self, must_stop: Callable[[], bool]) -> None:
        threading.Thread(target=self._poll, args=(must_stop,), daemon=True).start()

    def check_memory(self) -> None:
        """The probe belongs to the measuring, so its memory is in no peak and in no budget."""
        self._leave_if_forked()
        limits = {"host_gib": self._budget.host_gib}
        if self.on_cpu:
            limits["device_gib"] = self._budget.device_gib
        for key, gib in limits.items():
            if gib and self.phase != "probe" and not self._over_budget:
                peak = resident_peak_mib()
                if peak > gib * 1024 and self.phase != "probe":  # it may have begun meanwhile
                    self._stop(
                        f"Resident memory reached {peak:,.0f} MiB, over budget.{key}={gib:g}."
                    )

    def finish(self) -> None:
        """After the run's last work, too late for a stop that the budget has asked for."""
        self.safe_stop = None
        self.check_memory()
        if self._over_budget:
            raise Stopped

    def fail(self, error: BaseException) -> NoReturn:
        self._leave_if_forked(error)
        with self._ending:
            stop, self.safe_stop, self._is_leaving = self.safe_stop, None, True
        status, message = self._cause(error)
        bad_input = isinstance(error, BadInput)
        # An earlier checkpoint of a run that diverged is worth more than its last step.
        has_better = isinstance(error, Diverged) and self._folder.last_checkpoint()
        saves = stop and stop.has_unsaved and self.interrupter.is_listening and not has_better
        if stop and (saves or isinstance(error, Stopped)) and stop.can_leave():
            for cause in _causes(error):
                traceback.clear_frames(cause.__traceback__)  # they hold the failed step's tensors
            try:
                if not isinstance(error, Stopped):
                    _log(message)
                    self._folder.record_stop(status, message, bad_input)
                stop.leave()
            except Exception as second:
                self.end(*self._cause(second))
            self.end("interrupted", message if isinstance(error, Stopped) else None)
        self.end(status, message, bad_input)

    def _stop(self, message: str) -> None:
        """End the run as out of memory: at once, or as soon as it has saved its steps."""
        with self._ending:
            if self._is_leaving:
                return
            stop = self.safe_stop
            if not (stop and stop.has_unsaved and self.interrupter.is_listening):
                self.end("oom", message)
            self._over_budget = message
            with suppress(OSError):
                self._folder.record_stop("oom", message)
            if self._ranks.count == 1:  # several finish their update together
                self.interrupter.is_also_allowed = lambda: bool(self.safe_stop) and stop.can_leave()
            self.interrupter.flags.signal = signal.SIGTERM  # the watchdog now keeps the time

    def _cause(self, error: BaseException) -> tuple[Status, str]:
        if isinstance(error, Stopped):
            number = self.interrupter.flags.signal  # a recorded `stop` comes before either
            asked = stopped_by(number) if number else _ANOTHER_RANK
            return "interrupted", self._over_budget or asked
        if isinstance(error, KeyboardInterrupt):
            return "interrupted", stopped_by(signal.SIGINT)
        if any(isinstance(cause, BrokenPipeError) for cause in _causes(error)):
            time.sleep(_NEWS_SECONDS)  # our output's reader may have been killed
        if isinstance(error, BadInput):
            return "crashed", str(error)
        if isinstance(error, Diverged):
            return "diverged", str(error)
        _log("".join(traceback.format_exception(error)))
        text = (str(error).strip().splitlines() or [""])[0]
        if is_out_of_memory(error):
            return "oom", text or "Out of memory."
        if is_disk_full(error):
            return "crashed", self._folder.cannot_write(error)
        if self._ranks.count > 1:
            time.sleep(_NEWS_SECONDS)  # a lost peer shows here first, as a broken connection
        return "crashed", f"{type(error).__name__}: {text}"

    def end(self, status: Status, message: str | None = None, bad_input: bool = False) -> NoReturn:
        self._leave_if_forked()
        with self._ending:
            try:
                if message and message != _ANOTHER_RANK:
                    _log(message)
                if self._ranks.is_first or status != "ok":
                    self._folder.emit("peaks", metrics=self.last_peaks())
                    self._folder.record_end(status, message, self.phase, bad_input)
                if self._ranks.is_first:  # another process may have recorded the end first
                    result = self._folder.conclude()
                    status, bad_input = result.status, result.bad_input
            except OSError as error:
                _log(self._folder.cannot_write(error))
                status = "crashed"
            finally:
                _exit(0 if status == "ok" else 2 if bad_input else 1)

    def _leave_if_forked(self, error: BaseException | None = None) -> None:
        """A reward's `os.fork()` copies our stack. The copy exits as it would from a script."""
        if os.getpid() == self._pid:
            return
        for cause in _causes(error):
            if isinstance(cause, SystemExit):
                _exit(cause.code if isinstance(cause.code, int) else int(cause.code is not None))
        if error:
            _log("".join(traceback.format_exception(error)))
        _exit(int(error is not None))

    def _poll(self, must_stop: Callable[[], bool]) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            self.check_memory()
            if must_stop():
                self.end("interrupted")  # the watchdog has recorded the real reason


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__context__


def _exit(code: int) -> NoReturn:
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(code)


def _log(text: str) -> None:
    with suppress(OSError):  # the process that read our output may be the one that was killed
        print(redact(text), file=sys.stderr)
