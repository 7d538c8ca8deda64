"""Forking children, and ending them with every process that descends from them."""

import ctypes
import os
import signal
import sys
import time
from contextlib import suppress

import psutil

GRACE_S = 1.0  # between asking a process to end and killing it
_POLL_S = 0.02
_KILL_ROUNDS = 10  # a process may start others while it is being killed
_PR_SET_CHILD_SUBREAPER = 36


class ProcessTree:
    def __init__(self) -> None:
        if sys.platform == "linux":  # orphans become our children, even in a new session
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, no exit code is kept
        self._running: dict[int, int] = {}  # each child's number, by its process id
        self.last = self.code = 0  # the child that ended last, and its exit code or minus signal

    def fork(self, count: int) -> int | None:
        """Returns each child's number in that child, and None in this process."""
        for number in range(count):
            if not (pid := os.fork()):
                return number
            self._running[pid] = number
        return None

    def is_running(self) -> bool:
        """Waits for a moment. False once every child has ended, or one has failed."""
        pid, status = os.waitpid(-1, os.WNOHANG)  # adopted orphans too
        if pid in self._running:
            self.last, self.code = self._running.pop(pid), os.waitstatus_to_exitcode(status)
        elif not pid:
            time.sleep(_POLL_S)
        return bool(self._running) and not self.code

    def wait_briefly(self) -> None:
        until = time.monotonic() + GRACE_S
        while self.is_running() and time.monotonic() < until:
            pass

    def end(self) -> None:
        """Kills the children. Their descendants are asked first, so that they can clean up."""
        left = _descendants()  # Off Linux, a process cannot be found once its parent has gone.
        for pid in self._running:
            os.kill(pid, signal.SIGKILL)
        for number in (signal.SIGTERM, *[signal.SIGKILL] * _KILL_ROUNDS):
            for process in left:
                with suppress(psutil.Error):
                    process.send_signal(number)
            if not (left := {*psutil.wait_procs(left, GRACE_S)[1], *_descendants()}):
                return


def _descendants() -> set[psutil.Process]:
    return set(psutil.Process().children(recursive=True))
