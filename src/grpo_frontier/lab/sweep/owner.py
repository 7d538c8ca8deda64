"""Naming a process, so that another can tell whether it has died."""

import math
import os
import socket
from contextlib import suppress

import psutil

SILENCE_S = 120  # a process that cannot be looked at counts as dead after this long


def this_machine() -> str:
    with suppress(OSError):  # containers may share a host name, and not their process ids
        return f"{socket.gethostname()}/{os.stat('/proc/self/ns/pid').st_ino}"
    return socket.gethostname()


def has_died(machine: str, pid: int, seen: float = math.inf) -> bool | None:
    """None where only its silence can tell, as on another machine. It was alive at `seen`."""
    if machine != this_machine():
        return None
    try:
        process = psutil.Process(pid)
        if process.create_time() > seen:  # its id was used again, or the clock was set
            return None
        return bool(process.status() == psutil.STATUS_ZOMBIE)
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess) or None
