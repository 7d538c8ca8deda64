"""The one way in which a rank ends: on success, on an error, on a stop, or over a memory budget.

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

if TYPE_CHECKING:  # it imports torch
    from grpo_frontier.worker.runtime.safe_stop import SafeStop

_POLL_SECONDS = 0.05
_NEWS_SECONDS = 1.0  # for the watchdog to notice a process that has gone, and name it


class Guard:
    """Everything durable is appended or renamed into place, so the process may stop anywhere."""

    def __init__(
        self, folder: RunFolder, budget: BudgetSpec, rank: int, stops: Interrupter, saves: bool
    ) -> None:
        """Unless it `saves`, neither a stop nor a failure writes a checkpoint."""
        self.interrupter = stops
        self._folder, self._budget, self._rank, self._saves = folder, budget, rank, saves
        self._ending, self._pid = threading.RLock(), os.getpid()
        self.phase = "load"
        self.on_cpu = False  # then the device's memory is the host's
        self.last_peaks: Callable[[], dict[str, float]] = dict
        self.safe_stop: SafeStop | None = None  # while the run trains
        self._over_budget: str | None = None  # the message, while the run saves
        self._has_failed = False
        threading.Thread(target=self._poll, daemon=True).start()

    def check_memory(self) -> None:
        """The probe belongs to the measuring, so its memory is in no peak and in no budget."""
        self._leave_if_forked()
        for key in ("host_gib", "device_gib") if self.on_cpu else ("host_gib",):
            if (gib := getattr(self._budget, key)) and self.phase != "probe":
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
            stop, self.safe_stop, self._has_failed = self.safe_stop, None, True
        status, message = self._cause(error)
        bad_input, is_stop = isinstance(error, BadInput), isinstance(error, Stopped)
        # An earlier checkpoint of a run that diverged is worth more than its last step.
        has_better = isinstance(error, Diverged) and self._folder.last_checkpoint()
        if not is_stop:
            log(message)
        is_worth_it = stop and self._saves and (is_stop or stop.has_unsaved) and not has_better
        if stop and is_worth_it and stop.can_leave():
            for cause in _causes(error):
                traceback.clear_frames(cause.__traceback__)  # they hold the failed step's tensors
            try:
                if not is_stop:
                    self._folder.record_stop(status, message, bad_input)
                stop.leave()
            except Exception as second:
                self.end(*self._cause(second))
            self.end("interrupted", message)  # A recorded `stop` gives the end its true status.
        self.end(status, message, bad_input)

    def end(self, status: Status, message: str | None = None, bad_input: bool = False) -> NoReturn:
        self._leave_if_forked()
        with self._ending:
            try:
                if self._rank == 0 or status != "ok":
                    self._folder.emit("peaks", metrics=self.last_peaks())
                    self._folder.record_end(status, message, self.phase, bad_input)
            except OSError as error:
                log(self._folder.cannot_write(error))
                status = "crashed"
            finally:
                _exit(int(status != "ok"))

    def _poll(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            self.check_memory()
            if self.interrupter.flags.must_end:
                self.end("interrupted")  # The watchdog has recorded the true status.

    def _stop(self, message: str) -> None:
        """End the run as out of memory: at once, or as soon as it has saved its steps."""
        with self._ending:
            if self._has_failed or self._over_budget:
                return
            stop = self.safe_stop
            if not (stop and stop.has_unsaved and self._saves):
                log(message)
                self.end("oom", message)
            self._over_budget = message
            with suppress(OSError):
                self._folder.record_stop("oom", message)
            if stop.is_alone:  # Several ranks must finish their update together.
                self.interrupter.is_also_allowed = lambda: bool(self.safe_stop) and stop.can_leave()
            self.interrupter.flags.signal = signal.SIGTERM  # The watchdog now keeps the time.

    def _cause(self, error: BaseException) -> tuple[Status, str]:
        if isinstance(error, Stopped):
            number = self.interrupter.flags.signal
            asked = stopped_by(number) if number else "Another process of the run was stopped."
            return "interrupted", self._over_budget or asked
        if any(isinstance(cause, BrokenPipeError) for cause in _causes(error)):
            time.sleep(_NEWS_SECONDS)  # our output's reader may have been killed
        if isinstance(error, BadInput | Diverged):
            return "diverged" if isinstance(error, Diverged) else "crashed", str(error)
        log("".join(traceback.format_exception(error)))
        text = (str(error).strip().splitlines() or [""])[0]
        if is_out_of_memory(error):
            return "oom", text or "Out of memory."
        if is_disk_full(error):
            return "crashed", self._folder.cannot_write(error)
        if os.environ["WORLD_SIZE"] != "1":
            time.sleep(_NEWS_SECONDS)  # a lost peer shows here first, as a broken connection
        return "crashed", f"{type(error).__name__}: {text}"

    def _leave_if_forked(self, error: BaseException | None = None) -> None:
        """A reward's `os.fork()` copies our stack. The copy exits as it would from a script."""
        if os.getpid() == self._pid:
            return
        for cause in _causes(error):
            if isinstance(cause, SystemExit):
                _exit(cause.code if isinstance(cause.code, int) else int(cause.code is not None))
        if error:
            log("".join(traceback.format_exception(error)))
        _exit(int(error is not None))


def log(text: str) -> None:
    with suppress(OSError):  # the process that read our output may be the one that was killed
        print(redact(text), file=sys.stderr)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__context__


def _exit(code: int) -> NoReturn:
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(code)
