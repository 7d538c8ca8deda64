"""Breaking off the main thread's work when a stop is asked for, but only where that is allowed."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from grpo_frontier.records.stops import with_warnings
from grpo_frontier.worker.runtime.stop_flags import StopFlags

# A real signal also ends a sleep or a wait for the network. This one is ignored by default.
_NUDGE = signal.SIGURG
_POLL_S = 0.02
_AGAIN_S = 1.0  # a reward may swallow the exception, or its clean-up may block


def _never() -> bool:
    return False


class Stopped(KeyboardInterrupt):
    """The run is to end. asyncio and the libraries let a `KeyboardInterrupt` through."""


class Interrupter:
    """Does nothing until it is told to `listen`."""

    def __init__(self, flags: StopFlags | None = None) -> None:
        self.flags = flags or StopFlags()
        self.is_allowed = False
        self.is_also_allowed: Callable[[], bool] = _never  # for one stop that cannot wait
        self.is_listening = False
        self.all_know = False  # that the run stops: a gather has told each process

    def listen(self) -> None:
        """Also survive the stop signals, which Slurm and a terminal send to every process."""
        handlers = dict.fromkeys(with_warnings(), self._pass_on) | {_NUDGE: self._break_off}
        usual = {number: signal.signal(number, handler) for number, handler in handlers.items()}
        _restore_in_forks(usual)
        self.is_listening = True
        threading.Thread(target=self._nudge, daemon=True).start()

    @property
    def is_asked(self) -> bool:
        return bool(self.flags.asked or self.flags.signal)

    def check(self) -> None:
        if self.is_asked:
            raise Stopped

    @contextmanager
    def held_off(self) -> Iterator[None]:
        """After an exception it stays held off."""
        was_allowed, self.is_allowed = self.is_allowed, False
        yield
        self.is_allowed = was_allowed

    def _pass_on(self, number: int, frame: object) -> None:
        self.flags.signal = self.flags.signal or number

    def _break_off(self, number: int, frame: object) -> None:
        if self.is_asked and (self.is_allowed or self.is_also_allowed()):
            self.is_also_allowed = _never
            raise Stopped

    def _nudge(self) -> None:
        main = threading.main_thread().ident
        assert main is not None
        while True:
            time.sleep(_POLL_S)
            if self.is_asked and (self.is_allowed or self.is_also_allowed()):
                signal.pthread_kill(main, _NUDGE)
                time.sleep(_AGAIN_S)


def _restore_in_forks(usual: dict[signal.Signals, "signal._HANDLER"]) -> None:
    """A reward's child must die of SIGTERM, even of one that comes before it has run any Python."""
    masks = threading.local()

    def block() -> None:
        masks.before = signal.pthread_sigmask(signal.SIG_BLOCK, usual)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, masks.before)

    def restore() -> None:
        while usual:  # so that the child's own forks keep what it sets
            signal.signal(*usual.popitem())
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore)
