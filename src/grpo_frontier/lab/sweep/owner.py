"""Naming a process so that another, perhaps on another machine, can tell whether it still lives."""

import os
import socket
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import psutil

SILENCE_S = 120  # after which a process that cannot be looked at counts as dead


@dataclass(frozen=True)
class Owner:
    machine: str
    pid: int
    started: float

    @classmethod
    def me(cls) -> Self:
        return cls(_machine(), os.getpid(), psutil.Process().create_time())

    def is_alive(self) -> bool | None:
        """None when that cannot be seen from here."""
        if self.machine != _machine():
            return None
        try:
            process = psutil.Process(self.pid)
            if process.status() == psutil.STATUS_ZOMBIE:
                return False
            # Another start time means that the id was reused, or that the clock was set.
            return True if abs(process.create_time() - self.started) < 1 else None
        except psutil.NoSuchProcess:
            return False
        except psutil.Error:
            return None


def _machine() -> str:
    with suppress(OSError):  # containers may share a host name, and not their process ids
        return f"{socket.gethostname()}/{os.stat('/proc/self/ns/pid').st_ino}"
    return socket.gethostname()
