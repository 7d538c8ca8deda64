"""A limit on processor time that leaves the caller's own alarm running."""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import TypeVar

T = TypeVar("T")


class _Stop(BaseException):
    """Not an `Exception`, all of which math-verify and SymPy swallow."""


def within(seconds: float, work: Callable[[], T]) -> T | None:
    """What `work` gives, or None if it takes longer. Only the main thread can be limited."""
    if threading.current_thread() is not threading.main_thread():
        return work()
    alarm = signal.getsignal(signal.SIGALRM)

    def stop(number: int, frame: FrameType | None) -> None:
        raise _Stop

    def relay(number: int, frame: FrameType | None) -> None:
        assert callable(alarm)
        try:
            alarm(number, frame)
        except Exception as error:
            raise _Stop(error) from None

    previous = signal.signal(signal.SIGVTALRM, stop)
    try:
        try:
            if callable(alarm):
                signal.signal(signal.SIGALRM, relay)
            signal.setitimer(signal.ITIMER_VIRTUAL, seconds, 0.5)
            return work()
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            if callable(alarm):
                signal.signal(signal.SIGALRM, alarm)
    except _Stop as stopped:
        if stopped.args:
            raise stopped.args[0] from None
        return None
    finally:
        signal.signal(signal.SIGVTALRM, previous)
