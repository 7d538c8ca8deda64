"""Stops a run from outside its interpreter, which a reward may hold for ever in C code.

The process that was started forks before torch is imported, and stays behind as the watchdog: it
keeps the time and takes the signals. So the process that trains needs no signal handler for a
reward's processes to inherit. Between the two is a reaper, in case the watchdog is killed.
"""

import mmap
import os
import signal
import sys
import time
from contextlib import suppress
from typing import IO

from grpo_frontier.records import RunFolder, Status, killed_by, stop_signals, stopped_by
from grpo_frontier.spec import BudgetSpec
from grpo_frontier.worker.runtime.family import GRACE_S, Family, exit_with, fork_under_a_reaper
from grpo_frontier.worker.runtime.ranks import Ranks

_PARENT_GONE = "The process that started this run is gone."


class Watchdog:
    def __init__(self, folder: RunFolder, budget: BudgetSpec, ranks: Ranks) -> None:
        self._folder, self._minutes, self._ranks = folder, budget.minutes, ranks
        self._started = time.monotonic()
        self._stopping = mmap.mmap(-1, 1)  # a flag that the training process sees too
        self._signals: list[int] = []
        self._handlers = {
            number: signal.signal(number, lambda caught, _: self._signals.append(caught))
            for number in stop_signals()
        }

    def fork(self, claim: IO[bytes] | None) -> None:
        """Returns in the process that is to train. The claim on the folder stays with this one."""
        self._ranks.forget_earlier_meeting()
        watchdog, family = os.getpid(), Family()
        if family.child:
            self._ranks.start()
            exit_with(self._watch(family))
        if claim:
            claim.close()
        fork_under_a_reaper(watchdog)
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def wants_an_end(self) -> bool:
        """For the training process, which then has a moment to record its last peaks."""
        return bool(self._stopping[0])

    def _watch(self, family: Family) -> int:
        """Returns the worker's exit code."""
        kill_at = float("inf")
        for _ in family.while_running():
            if not self._stopping[0] and (reason := self._reason_to_stop(family)):
                family.remember()
                kill_at = time.monotonic() + GRACE_S
                if reason[1] == _PARENT_GONE and not self._ranks.is_first:
                    family.kill_child()  # the first rank's death is for others to name
                else:
                    self._stop(*reason)
            if time.monotonic() >= kill_at:
                family.kill_child()
        if -family.code in self._handlers and not self._stopping[0]:
            self._stop("interrupted", stopped_by(-family.code))
        elif family.code < 0 and self._ranks.is_first:
            with suppress(OSError):  # under torchrun or nohup, no command is there to record it
                self._folder.record_end("crashed", killed_by(-family.code))
        self._ranks.stop()
        family.end()
        if family.code >= 0 or not self._stopping[0]:
            return family.code
        if self._ranks.is_first:
            with suppress(OSError):
                return int(self._folder.conclude().status != "ok")
        return 1

    def _reason_to_stop(self, family: Family) -> tuple[Status, str] | None:
        if self._signals:
            return "interrupted", stopped_by(self._signals[0])
        if self._minutes and time.monotonic() - self._started > self._minutes * 60:
            return "timeout", f"The run went over budget.minutes={self._minutes:g}."
        if self._ranks.parent and os.getppid() != self._ranks.parent:
            return "interrupted", _PARENT_GONE
        if failure := self._ranks.failure(family.other_codes):
            return "crashed", failure
        return None

    def _stop(self, status: Status, message: str) -> None:
        with suppress(OSError):  # a full disk
            self._folder.record_end(status, message)
        with suppress(OSError):  # the process that read our output may be the one that is gone
            print(message, file=sys.stderr)
        self._stopping[0] = 1
