"""Ends a run with a true status: on success, an error, a signal, a budget, or a lost process."""

import errno
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from grpo_frontier.errors import BadInput, Diverged, is_out_of_memory
from grpo_frontier.records import RunFolder, Status
from grpo_frontier.redact import redact
from grpo_frontier.spec import BudgetSpec
from grpo_frontier.worker.runtime.machine import resident_peak_mib
from grpo_frontier.worker.runtime.ranks import PARENT_VARIABLE, Ranks

_POLL_SECONDS = 0.05
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Guard:
    """Everything durable is appended or renamed into place, so the process may stop anywhere."""

    def __init__(self, folder: RunFolder, budget: BudgetSpec, ranks: Ranks) -> None:
        self._folder, self._budget, self._ranks = folder, budget, ranks
        self._ending = threading.RLock()
        self._started = time.monotonic()
        self.phase = "load"
        self.on_cpu = False  # then the device's memory is the host's
        self.last_peaks: Callable[[], dict[str, float]] = dict

    def watch(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)
        threading.Thread(target=self._poll, daemon=True).start()

    def check_memory(self) -> None:
        limits = {"host_gib": self._budget.host_gib}
        if self.on_cpu:
            limits["device_gib"] = self._budget.device_gib
        for key, gib in limits.items():
            if gib and (peak := resident_peak_mib()) > gib * 1024:
                self.end(
                    "oom", f"Resident memory reached {peak:,.0f} MiB, over budget.{key}={gib:g}."
                )

    def fail(self, error: Exception) -> NoReturn:
        if isinstance(error, BadInput):
            self.end("crashed", str(error), bad_input=True)
        if isinstance(error, Diverged):
            self.end("diverged", str(error))
        _log("".join(traceback.format_exception(error)))
        text = (str(error).strip().splitlines() or [""])[0]
        if is_out_of_memory(error):
            self.end("oom", text or "Out of memory.")
        if any(os.strerror(number) in text for number in _DISK_FULL):
            self.end(
                "crashed",
                f"The disk is full ({text}). Free some space; any earlier checkpoint is whole, "
                f"and resume={self._folder.path} goes on from it.",
            )
        # A lost peer shows here as a broken connection, a moment before its process is seen dead.
        self.end("crashed", self._ranks.failure(wait=1.0) or f"{type(error).__name__}: {text}")

    def end(self, status: Status, message: str | None = None, bad_input: bool = False) -> NoReturn:
        with self._ending:
            try:
                signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
                if message:
                    _log(message)
                if self._ranks.is_first or status != "ok":
                    self._folder.emit("peaks", metrics=self.last_peaks())
                    how = {"phase": self.phase, "message": message, "bad_input": bad_input}
                    self._folder.emit("end", status=status, **({} if status == "ok" else how))  # type: ignore[arg-type]
                self._ranks.stop()
                if self._ranks.is_first:
                    bad_input = self._folder.conclude().bad_input
            except OSError as error:
                _log(f"Cannot record the result in {self._folder.path}: {error}")
                status = "crashed"
            finally:
                with suppress(OSError):
                    sys.stdout.flush()
                os._exit(0 if status == "ok" else 2 if bad_input else 1)

    def _on_signal(self, number: int, frame: Any) -> None:
        self.end("interrupted", f"Stopped by {signal.Signals(number).name}.")

    def _poll(self) -> None:
        parent, minutes = os.environ.get(PARENT_VARIABLE), self._budget.minutes
        while True:
            time.sleep(_POLL_SECONDS)
            self.check_memory()
            if minutes and time.monotonic() - self._started > minutes * 60:
                self.end("timeout", f"The run went over budget.minutes={minutes:g}.")
            if parent and os.getppid() != int(parent):
                if not self._ranks.is_first:
                    os._exit(1)  # whoever started the run knows how its first process died
                self.end("interrupted", "The process that started this run is gone.")
            if failure := self._ranks.failure():
                self.end("crashed", failure)


def _log(text: str) -> None:
    with suppress(OSError):  # the process that read our output may be the one that was killed
        print(redact(text), file=sys.stderr)
