"""Keeping the holes in the host's heap from adding to a CPU run's peak.

malloc keeps freed pages for reuse, which makes a step fast, but tensors of mixed sizes leave holes
that nothing fits: up to a fifth of the peak, and a different amount in every run. Giving pages back
at once would cost half the step's time in page faults. So they go back only when the process is
about to be larger than it has ever had to be in that phase.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable

import psutil

from grpo_frontier.worker.runtime.machine import MIB, trim_heap

SLACK_MIB = 16  # the most that holes add, but for what is allocated between two looks
_LOOK_EVERY_S = 0.005


def keep_trimmed(phase_now: Callable[[], str]) -> None:
    """From now until the process ends."""
    threading.Thread(target=_watch, args=(phase_now,), daemon=True).start()


def _watch(phase_now: Callable[[], str]) -> None:
    needed: dict[str, float] = defaultdict(float)  # by phase, the most that a trim has left
    process = psutil.Process()
    while True:
        time.sleep(_LOOK_EVERY_S)
        phase = phase_now()
        if process.memory_info().rss / MIB > needed[phase] + SLACK_MIB:
            trim_heap()
            if phase_now() == phase:
                needed[phase] = max(needed[phase], process.memory_info().rss / MIB)
