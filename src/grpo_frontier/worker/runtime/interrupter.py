"""Breaking off the main thread's work when a stop is asked for, but only where that is allowed."""

import ctypes
import mmap
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Handlers = dict[signal.Signals, "signal._HANDLER"]

# A real signal also ends a sleep or a wait for the network. This one is ignored by default.
_NUDGE = signal.SIGURG
_POLL_S = 0.02
_AGAIN_S = 1.0  # a reward may swallow the exception, or its clean-up may block


class Stopped(KeyboardInterrupt):
    """The run is to end. asyncio and the libraries let a `KeyboardInterrupt` through."""


class StopFlags(ctypes.Structure):
    """What the watchdog, the reaper and this worker's ranks tell each other."""

    _fields_ = (
        ("signal", ctypes.c_int),  # Unless it is 0, save the last whole step and end.
        ("must_end", ctypes.c_bool),  # Record the last peaks, and end with nothing saved.
        ("has_unsaved", ctypes.c_bool),  # Ending now would lose work.
        ("last_rank", ctypes.c_int),  # The rank that failed, or else ended last.
        ("exit_code", ctypes.c_int),  # Its exit code, or minus its signal.
    )


def shared_flags() -> StopFlags:
    """In memory that this process shares with those that it forks."""
    return StopFlags.from_buffer(mmap.mmap(-1, ctypes.sizeof(StopFlags)))


class Interrupter:
    """Does nothing until it is told to `listen`."""

    def __init__(self, flags: StopFlags | None = None) -> None:
        self.flags = flags or StopFlags()
        self.is_allowed = False
        self.is_also_allowed: Callable[[], bool] | None = None  # for one stop that cannot wait
        self.all_know = False  # that the run stops: a gather has told each process

    def listen(self, usual: Handlers) -> None:
        """Also take the stop signals, which Slurm and a terminal send to every process.

        `usual` has each such signal, with the handler that a forked child gets back.
        """
        for number in usual:
            signal.signal(number, self._pass_on)
        signal.signal(_NUDGE, self._break_off)
        _restore_in_forks(usual)
        threading.Thread(target=self._nudge, daemon=True).start()

    @contextmanager
    def held_off(self) -> Iterator[None]:
        """After an exception it stays held off."""
        was_allowed, self.is_allowed = self.is_allowed, False
        yield
        self.is_allowed = was_allowed

    def _pass_on(self, number: int, frame: object) -> None:
        self.flags.signal = self.flags.signal or number

    def _is_due(self) -> bool:
        also = self.is_also_allowed
        return bool(self.flags.signal and (self.is_allowed or (also and also())))

    def _break_off(self, number: int, frame: object) -> None:
        if self._is_due():
            self.is_also_allowed = None
            raise Stopped

    def _nudge(self) -> None:
        main = threading.main_thread().ident
        assert main is not None
        while True:
            time.sleep(_POLL_S)
            if self._is_due():
                signal.pthread_kill(main, _NUDGE)
                time.sleep(_AGAIN_S)


def _restore_in_forks(usual: Handlers) -> None:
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
