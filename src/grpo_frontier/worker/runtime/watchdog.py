"""Stops a run from outside its interpreter, which a reward may hold for ever in C code.

The process that was started forks before torch is imported, and stays behind as the watchdog: it
keeps the time and takes the signals. It lets the training process save what it would lose, and
ends it otherwise. Between the two is a reaper, in case the watchdog is killed.
"""

import math
import os
import signal
import sys
import time
from contextlib import suppress
from typing import IO

from grpo_frontier.records import RunFolder, Status
from grpo_frontier.records.stops import (
    GRACE_VARIABLE,
    SignalLog,
    killed_by,
    stop_signals,
    stopped_by,
    with_warnings,
)
from grpo_frontier.spec import BudgetSpec
from grpo_frontier.worker.runtime.process_tree import (
    GRACE_S,
    ProcessTree,
    exit_with,
    fork_under_a_reaper,
)
from grpo_frontier.worker.runtime.ranks import Ranks
from grpo_frontier.worker.runtime.stop_flags import StopFlags

_PARENT_GONE = "The process that started this run is gone."


class Watchdog:
    def __init__(self, folder: RunFolder, budget: BudgetSpec, ranks: Ranks, grace_s: float) -> None:
        self._folder, self._minutes, self._ranks = folder, budget.minutes, ranks
        self._started, self._grace_s, self._save_by = time.monotonic(), grace_s, math.inf
        self.flags = StopFlags()
        self._signals = SignalLog()
        self._handlers = {
            number: signal.signal(number, self._signals.note)
            for number in (with_warnings() if grace_s else stop_signals())
        }

    def fork(self, claim: IO[bytes] | None) -> None:
        """Returns in the process that is to train. The claim on the folder stays with this one."""
        self._ranks.forget_earlier_meeting()
        watchdog, tree = os.getpid(), ProcessTree()
        if tree.child:
            self._ranks.start()
            exit_with(self._watch(tree))
        if claim:
            claim.close()
        fork_under_a_reaper(watchdog)
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def wants_an_end(self) -> bool:
        """For the training process, which then has a moment to record its last peaks."""
        return bool(self.flags.must_end)

    def _watch(self, tree: ProcessTree) -> int:
        """Returns the worker's exit code."""
        kill_at = math.inf
        for _ in tree.while_running():
            if not self.flags.must_end and (reason := self._reason_to_stop(tree)):
                is_orphan = self._is_parent_gone() and not self._ranks.is_first
                if is_orphan or not self._lets_it_save(tree, *reason):
                    tree.remember()
                    kill_at = time.monotonic() + GRACE_S
                    if is_orphan:
                        tree.kill_child()  # the first rank's death is for others to name
                    else:
                        self._end(*reason)
            if time.monotonic() >= kill_at:
                tree.kill_child()
        if -tree.code in self._handlers and not self.flags.must_end:
            self._end("interrupted", stopped_by(-tree.code))
        elif tree.code < 0 and self._ranks.is_first:
            with suppress(OSError):  # under torchrun or nohup, no command is there to record it
                self._folder.record_end("crashed", killed_by(-tree.code))
        self._ranks.stop()
        tree.end()
        if tree.code >= 0 or not self.flags.must_end:
            return tree.code
        if self._ranks.is_first:
            with suppress(OSError):
                return int(self._folder.conclude().status != "ok")
        return 1

    def _reason_to_stop(self, tree: ProcessTree) -> tuple[Status, str] | None:
        if self._signals.count:
            return "interrupted", self._signals.reason
        if self.flags.signal:
            return "interrupted", stopped_by(self.flags.signal)
        if self._minutes and time.monotonic() - self._started > self._minutes * 60:
            return "timeout", f"The run went over budget.minutes={self._minutes:g}."
        if self._is_parent_gone():
            return "interrupted", _PARENT_GONE
        if failure := self._ranks.failure(tree.other_codes):
            return "crashed", failure
        return None

    def _is_parent_gone(self) -> bool:
        return bool(self._ranks.parent) and os.getppid() != self._ranks.parent

    def _lets_it_save(self, tree: ProcessTree, status: Status, message: str) -> bool:
        """Asks the training process to, once. False when there is no point in waiting for it."""
        if not self._grace_s or self._ranks.failure(tree.other_codes):
            return False
        if not self.flags.asked:
            with suppress(OSError):  # a full disk
                self._folder.record_stop(status, message)
            self._save_by = time.monotonic() + self._grace_s
            self.flags.asked = True
            self._ranks.ask_to_stop()
        if self._signals.insists or not self.flags.has_unsaved:
            return False
        if time.monotonic() < self._save_by:
            return True
        if self._ranks.is_first:
            late = f"The run had not saved after {self._grace_s:g} s, and was killed."
            with suppress(OSError):
                self._folder.emit("notice", message=f"{late} {GRACE_VARIABLE} sets that time.")
        return False

    def _end(self, status: Status, message: str) -> None:
        with suppress(OSError):  # a full disk
            self._folder.record_end(status, message)
        with suppress(OSError):  # the process that read our output may be the one that is gone
            print(message, file=sys.stderr)
        self.flags.must_end = True
