"""Ends a run with a true status: on success, an error, a memory budget, or a lost process."""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NoReturn

from grpo_frontier.errors import BadInput, Diverged, is_out_of_memory
from grpo_frontier.files import is_disk_full
from grpo_frontier.records import RunFolder, Status
from grpo_frontier.redact import redact
from grpo_frontier.spec import BudgetSpec
from grpo_frontier.stops import stopped_by
from grpo_frontier.worker.runtime.interrupter import Interrupter, Stopped
from grpo_frontier.worker.runtime.machine import resident_peak_mib
from grpo_frontier.worker.runtime.ranks import Ranks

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

    def watch(self, must_stop: Callable[[], bool]) -> None:
        threading.Thread(target=self._poll, args=(must_stop,), daemon=True).start()

    def check_memory(self) -> None:
        """The probe belongs to the measuring, so its memory is in no peak and in no budget."""
        self._leave_if_forked()
        limits = {"host_gib": self._budget.host_gib}
        if self.on_cpu:
            limits["device_gib"] = self._budget.device_gib
        for key, gib in limits.items():
            if gib and self.phase != "probe":
                peak = resident_peak_mib()
                if peak > gib * 1024 and self.phase != "probe":  # it may have begun meanwhile
                    message = f"Resident memory reached {peak:,.0f} MiB, over budget.{key}={gib:g}."
                    self.end("oom", message)

    def fail(self, error: BaseException) -> NoReturn:
        self._leave_if_forked(error)
        if isinstance(error, Stopped):
            number = self.interrupter.flags.signal  # a recorded `stop` comes before either
            self.end("interrupted", stopped_by(number) if number else _ANOTHER_RANK)
        if isinstance(error, KeyboardInterrupt):
            self.end("interrupted", stopped_by(signal.SIGINT))
        if any(isinstance(cause, BrokenPipeError) for cause in _causes(error)):
            time.sleep(_NEWS_SECONDS)  # our output's reader may have been killed
        if isinstance(error, BadInput):
            self.end("crashed", str(error), bad_input=True)
        if isinstance(error, Diverged):
            self.end("diverged", str(error))
        _log("".join(traceback.format_exception(error)))
        text = (str(error).strip().splitlines() or [""])[0]
        if is_out_of_memory(error):
            self.end("oom", text or "Out of memory.")
        if is_disk_full(error):
            self.end("crashed", self._folder.cannot_write(error))
        if self._ranks.count > 1:
            time.sleep(_NEWS_SECONDS)  # a lost peer shows here first, as a broken connection
        self.end("crashed", f"{type(error).__name__}: {text}")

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
