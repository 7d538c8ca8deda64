"""Stops a run from outside its interpreter, which a reward may hold for ever in C code.

    watchdog        keeps the time, takes the signals and writes the result
      reaper        ends everything below it if the watchdog is killed
        each rank   trains

The process that was started is the watchdog. It forks the others before torch is imported.
"""

import os
import signal
import time
from contextlib import suppress
from typing import IO

from grpo_frontier.records import RunFolder, Status
from grpo_frontier.records.stops import (
    GRACE_VARIABLE,
    SignalLog,
    die_with_parent,
    killed_by,
    stopped_by,
    with_warnings,
)
from grpo_frontier.spec import BudgetSpec
from grpo_frontier.worker.runtime.guard import log
from grpo_frontier.worker.runtime.interrupter import shared_flags
from grpo_frontier.worker.runtime.process_tree import ProcessTree
from grpo_frontier.worker.runtime.ranks import Ranks

Reason = tuple[Status, str]


class Watchdog:
    def __init__(self, folder: RunFolder, budget: BudgetSpec, ranks: Ranks, grace_s: float) -> None:
        self._folder, self._minutes, self._ranks = folder, budget.minutes, ranks
        self._started, self._grace_s = time.monotonic(), grace_s
        self.flags, self._signals = shared_flags(), SignalLog()
        self.usual_handlers = {n: signal.signal(n, self._signals.note) for n in with_warnings()}

    def fork(self, claim: IO[bytes] | None) -> int:
        """Returns the rank in each process that is to train. This one keeps the folder's claim."""
        self._ranks.remove_store()
        watchdog, tree = os.getpid(), ProcessTree()
        if tree.fork(1) is None:
            os._exit(self._watch(tree))
        if claim:
            claim.close()
        tree = ProcessTree()
        if (number := tree.fork(len(self._ranks.own))) is None:
            self._reap(tree, watchdog)
            os._exit(0)
        die_with_parent()
        self._ranks.become(rank := self._ranks.own[number])
        return rank

    def _reap(self, tree: ProcessTree, watchdog: int) -> None:
        os.setpgid(0, 0)  # so that it survives a SIGKILL to the whole group
        while tree.is_running() and os.getppid() == watchdog:
            pass
        self.flags.last_rank, self.flags.exit_code = self._ranks.own[tree.last], tree.code
        tree.end()

    def _watch(self, tree: ProcessTree) -> int:
        """Returns the worker's exit code."""
        stop = self._wait_for_a_stop(tree)
        if stop and not self._lets_it_save(tree, stop):
            with suppress(OSError):  # a full disk
                self._folder.record_end(*stop)
            self.flags.must_end = True
            tree.wait_briefly()
        tree.end()
        code, is_first = tree.code or self.flags.exit_code, 0 in self._ranks.own
        if not (is_first or self.flags.must_end or code):
            return 0
        try:
            self._ranks.remove_store()
            self._folder.record_end("crashed", self._death(code))  # An earlier end stands.
            result = self._folder.conclude() if is_first else self._folder.result()
        except OSError as error:
            log(self._folder.cannot_write(error))
            return 1
        if result.message and (stop or code < 0):
            log(result.message)
        return 0 if result.status == "ok" else 2 if result.bad_input else 1

    def _wait_for_a_stop(self, tree: ProcessTree) -> Reason | None:
        """None if the run ends by itself."""
        parent = self._ranks.parent
        while tree.is_running():
            if self._signals.count:
                return "interrupted", self._signals.reason
            if self.flags.signal:
                return "interrupted", stopped_by(self.flags.signal)
            if self._minutes and time.monotonic() - self._started > self._minutes * 60:
                return "timeout", f"The run went over budget.minutes={self._minutes:g}."
            if parent and os.getppid() != parent:
                return "interrupted", "The process that started this run is gone."
        return None

    def _lets_it_save(self, tree: ProcessTree, stop: Reason) -> bool:
        """Asks the ranks to save, and waits while that is worthwhile. Whether they have ended."""
        if not self._grace_s:
            return False
        with suppress(OSError):  # a full disk
            self._folder.record_stop(*stop)
        self.flags.signal = self.flags.signal or signal.SIGTERM
        save_by = time.monotonic() + self._grace_s
        while tree.is_running():
            if self._signals.insists or not self.flags.has_unsaved:
                return False
            if time.monotonic() >= save_by:
                late = f"The run had not saved after {self._grace_s:g} s, and was killed."
                with suppress(OSError):
                    self._folder.emit("notice", message=f"{late} {GRACE_VARIABLE} sets that time.")
                return False
        return True

    def _death(self, code: int) -> str:
        how = killed_by(-code) if code < 0 else f"The worker exited with code {code} and no result."
        return f"Rank {self.flags.last_rank}: {how}" if self._ranks.count > 1 else how
