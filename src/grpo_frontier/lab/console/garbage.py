"""Keeping Python's garbage collector from doubling the time that a command takes to start and end.

MLflow, SQLAlchemy and matplotlib make about a million objects that live as long as the process.
By default the collector walks them again and again while they are imported, and again at exit.
"""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_ALLOCATIONS = 100_000  # between two collections; Python's default is 700


@contextmanager
def seldom_collected() -> Iterator[None]:
    """Also a decorator, for the function that carries out a command."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_ALLOCATIONS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@atexit.register
def _skip_the_last_collection() -> None:
    # The lab never imports torch. A program that did may hold Triton, which reports as a leak
    # whatever is left uncollected.
    if "torch" not in sys.modules:
        gc.freeze()
