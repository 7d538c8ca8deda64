"""A step's time on a GPU, as a range: each operation is bound by arithmetic or by memory.

No GPU has checked the two ends. They are judgements of what programs reach of a card's rates.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

from grpo_frontier.spec.cards import Card, Rates, timed_as
from grpo_frontier.worker.predict import work
from grpo_frontier.worker.predict.work import Operation


class _End(NamedTuple):
    arithmetic: float  # this and the next two are the shares of the card's rates that are reached
    memory: float
    link: float
    launch_s: float
    call_s: float
    host_gb_s: float  # of the host's memory
    file_gb_s: float
    together: Callable[..., float]  # the time of host, GPU and link, from each one's own


_ENDS = _End(0.8, 0.9, 0.8, 1.5e-6, 3e-6, 50, 10, max), _End(0.4, 0.5, 0.4, 4e-6, 8e-6, 15, 2, sum)
_NF4_BYTES = 0.5625


def on_card(card: Card, operations: Mapping[Operation, float]) -> list[float]:
    """Seconds at the fast end, where all overlaps, and at the slow one, where nothing does."""
    rates, ends = timed_as(card).rates, []
    assert rates
    for end in _ENDS:
        busy = Counter[str]()
        for operation, count in operations.items():
            part, seconds = _seconds(operation, rates, end)
            busy[part] += count * seconds  # type: ignore[assignment]
        ends.append(end.together(busy.values()))
    return ends


def _seconds(operation: Operation, rates: Rates, end: _End) -> tuple[str, float]:
    family, kernel, dtype, sizes, on_gpu = operation
    if family in (work.CALL, work.LAUNCH):
        return ("GPU", end.launch_s) if on_gpu else ("host", end.call_s)
    flops, moved = 0.0, float(sizes[0])
    if family == work.PRODUCT:
        (m, n, k), weight = sizes, _NF4_BYTES if kernel == "4-bit" else dtype.itemsize
        flops, moved = 2 * m * n * k, dtype.itemsize * m * (n + k) + weight * n * k
    elif family == work.ATTENTION:  # two products, and five in the backward pass
        times = 2.5 if kernel == "backward" else 1
        flops, moved = times * 4 * math.prod(sizes), times * 2 * sum(sizes[:2]) * sizes[2]
        moved *= dtype.itemsize
    if family == work.LINK:
        return "link", moved / (1e9 * rates.link_gb_s * end.link)
    if not on_gpu:
        return "host", moved / (1e9 * (end.file_gb_s if family == work.FILE else end.host_gb_s))
    tflops = end.arithmetic * (rates.half_tflops if dtype.itemsize == 2 else rates.float32_tflops)
    return "GPU", max(flops / (1e12 * tflops), moved / (1e9 * rates.memory_gb_s * end.memory))
