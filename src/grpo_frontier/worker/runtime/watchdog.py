"""Stops a run from outside its interpreter, which a reward may hold for ever in C code.

The process that was started forks before torch is imported. The child trains and is measured.
The parent stays behind as the watchdog: it keeps the time, takes the signals, and ends whatever
the child leaves running. So the child needs no signal handler for a reward's processes to inherit.
"""

import ctypes
import mmap
import os
import resource
import signal
import sys
import time
from contextlib import suppress
from typing import NoReturn

import psutil

from grpo_frontier.records import RunFolder, Status, stopped_by
from grpo_frontier.spec import BudgetSpec
from grpo_frontier.worker.runtime.ranks import Ranks

_POLL_S = 0.02
_GRACE_S = 1.0  # between asking a process to end and killing it
_KILL_ROUNDS = 10  # a process may start others while it is being killed
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_PARENT_GONE = "The process that started this run is gone."


class Watchdog:
    def __init__(self, folder: RunFolder, budget: BudgetSpec, ranks: Ranks) -> None:
        self._folder, self._minutes, self._ranks = folder, budget.minutes, ranks
        self._started, self._pid = time.monotonic(), os.getpid()
        self._stopping = mmap.mmap(-1, 1)  # a flag that both processes see
        self._family: list[psutil.Process] = []
        self._signals: list[int] = []
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
            numbers.append(signal.SIGHUP)
        self._handlers = {
            number: signal.signal(number, lambda caught, _: self._signals.append(caught))
            for number in numbers
        }

    def fork(self) -> None:
        """Returns in the child only. The parent exits as the child did, once all is cleared up."""
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # orphans become our children, even in a new session
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, no exit status is kept
        if child := os.fork():
            self._exit(self._wait_for(child))
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def wants_an_end(self) -> bool:
        """For the child, which then has a moment to record its last peaks."""
        return bool(self._stopping[0]) or os.getppid() != self._pid

    def _wait_for(self, child: int) -> int:
        kill_at = float("inf")
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)  # adopted orphans too
            if pid == child:
                return os.waitstatus_to_exitcode(status)
            if not self._stopping[0] and (reason := self._reason_to_stop()):
                kill_at = time.monotonic() + _GRACE_S
                self._family = _descendants()  # off Linux, they are lost once the child has gone
                if reason[1] == _PARENT_GONE and not self._ranks.is_first:
                    os.kill(child, signal.SIGKILL)  # the first rank's death is for others to name
                else:
                    self._stop(*reason)
            if time.monotonic() >= kill_at:
                os.kill(child, signal.SIGKILL)
            if not pid:
                time.sleep(_POLL_S)

    def _reason_to_stop(self) -> tuple[Status, str] | None:
        if self._signals:
            return "interrupted", stopped_by(self._signals[0])
        if self._minutes and time.monotonic() - self._started > self._minutes * 60:
            return "timeout", f"The run went over budget.minutes={self._minutes:g}."
        if self._ranks.parent and os.getppid() != self._ranks.parent:
            return "interrupted", _PARENT_GONE
        return None

    def _stop(self, status: Status, message: str) -> None:
        with suppress(OSError):  # a full disk
            self._folder.record_end(status, message)
        with suppress(OSError):  # the process that read our output may be the one that is gone
            print(message, file=sys.stderr)
        self._stopping[0] = 1

    def _exit(self, code: int) -> NoReturn:
        if -code in self._handlers and not self._stopping[0]:
            self._stop("interrupted", stopped_by(-code))
        _end(self._family)
        if code < 0 and self._stopping[0]:
            code = 1
            if self._ranks.is_first:
                with suppress(OSError):
                    code = int(self._folder.conclude().status != "ok")
        if code < 0:  # whoever started the run says what that signal means
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            with suppress(OSError):  # SIGKILL has no handler
                signal.signal(-code, signal.SIG_DFL)
            os.kill(self._pid, -code)
        os._exit(code if code >= 0 else 128 - code)


def _end(known: list[psutil.Process]) -> None:
    """Ask first, so that multiprocessing's resource tracker can remove its shared memory."""
    for number in (signal.SIGTERM, *[signal.SIGKILL] * _KILL_ROUNDS):
        if not (left := {*known, *_descendants()}):
            return
        for process in left:
            with suppress(psutil.Error):
                process.send_signal(number)
        _, known = psutil.wait_procs(left, _GRACE_S)


def _descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
