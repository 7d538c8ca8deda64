"""Naming a process, so that another can tell whether it has died."""

import os
import socket
from contextlib import suppress

import psutil

SILENCE_S = 120  # a process that gives no sign of life for this long counts as dead


def this_machine() -> str:
    with suppress(OSError):  # containers may share a host name, and not their process ids
        return f"{socket.gethostname()}/{os.stat('/proc/self/ns/pid').st_ino}"
    return socket.gethostname()


def has_died(machine: str, pid: int) -> bool:
    """False for a process on another machine, of which only its silence can tell."""
    try:
        return machine == this_machine() and psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)
