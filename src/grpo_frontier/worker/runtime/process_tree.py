"""Forking a child whose descendants cannot outlive it, whichever process is killed."""

import ctypes
import os
import resource
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NoReturn

import psutil

from grpo_frontier.records.stops import die_with_parent

GRACE_S = 1.0  # between asking a process to end and killing it
_POLL_S = 0.02
_KILL_ROUNDS = 10  # a process may start others while it is being killed
_PR_SET_CHILD_SUBREAPER = 36


class ProcessTree:
    """A child, and every process that descends from it."""

    def __init__(self) -> None:
        """Returns in both processes, and `child` is 0 in the new one."""
        if sys.platform == "linux":  # orphans become our children, even in a new session
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, no exit code is kept
        self.child = os.fork()
        self.code = 0  # the child's exit code, or minus its signal
        self.other_codes: dict[int, int] = {}  # of our other children, by process id
        self._known: list[psutil.Process] = []

    def while_running(self) -> Iterator[None]:
        """Yields many times a second, until the child has ended."""
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)  # adopted orphans too
            if pid == self.child:
                self.code = os.waitstatus_to_exitcode(status)
                return
            if pid:
                self.other_codes[pid] = os.waitstatus_to_exitcode(status)
            else:
                time.sleep(_POLL_S)
            yield

    def remember(self) -> None:
        """Off Linux, a process can no longer be found once its parent has gone."""
        self._known = _descendants()

    def kill_child(self) -> None:
        os.kill(self.child, signal.SIGKILL)

    def end(self) -> None:
        """Ask first, so that multiprocessing's resource tracker can remove its shared memory."""
        for number in (signal.SIGTERM, *[signal.SIGKILL] * _KILL_ROUNDS):
            if not (left := {*self._known, *_descendants()}):
                return
            for process in left:
                with suppress(psutil.Error):
                    process.send_signal(number)
            _, self._known = psutil.wait_procs(left, GRACE_S)


def fork_under_a_reaper(parent: int) -> None:
    """Returns in a child. This process stays, to end the tree if `parent` is killed."""
    tree = ProcessTree()
    if not tree.child:
        die_with_parent()
        return
    os.setpgid(0, 0)  # so that it survives a SIGKILL to the whole group
    for _ in tree.while_running():
        if os.getppid() != parent:
            tree.remember()
            tree.kill_child()
    tree.end()
    exit_with(tree.code)


def exit_with(code: int) -> NoReturn:
    """A negative code is a signal to die of, so that our parent learns what we learned."""
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code if code >= 0 else 128 - code)


def _descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)
