"""Peak memory and time, phase by phase."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from grpo_frontier.records.metrics import PHASES, Summary, describe
from grpo_frontier.worker.runtime import gpu_memory
from grpo_frontier.worker.runtime.machine import MIB, resident_peak_mib, trim_heap
from grpo_frontier.worker.runtime.run_logger import RunLogger
from grpo_frontier.worker.runtime.world import World
from grpo_frontier.worker.types import MicroBatch

# Past this share of the GPU, blocks that are cached for one phase could crowd out the next.
_TIGHT_SHARE = 0.8


def reset_peaks(device: torch.device) -> bool:
    """Start the peaks afresh. False where the system cannot do so for resident memory."""
    if device.type == "cuda":
        gpu_memory.reset_peaks()
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return True


def release_memory(device: torch.device) -> None:
    """Give freed memory back, so that one phase's leftovers are not counted in the next."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    trim_heap()


def clock(device: torch.device) -> float:
    """The time, once the device has done all that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


class Meters:
    """Emptying CUDA's cache is slow, and a reserved peak means nothing without it. So a step that
    need not be measured keeps the cache, and reports only its allocated and resident peaks.
    """

    def __init__(self, device: torch.device, announce: Callable[[str], None]) -> None:
        self._device, self._announce = device, announce
        self._current: str | None = None  # the metered phase in progress
        self._started = False
        self._resets = True  # whether each phase's resident peak is its own
        self.keeps_cache = False
        self._is_tight = False
        self._most_tokens: tuple[int, ...] = 0, 0, 0
        self._recent: dict[str, float] = {}  # since `take`
        self._seconds: dict[str, float] = defaultdict(float)
        self._counted: dict[str, float] = defaultdict(float)
        self.totals: Callable[[], dict[str, float]] = dict  # metrics that phases add to

    @contextlib.contextmanager
    def step(self, is_measured: bool) -> Iterator[None]:
        self.keeps_cache = not (is_measured or self._is_tight)
        try:
            yield
        finally:
            self.keeps_cache = False

    def expect(self, batches: Sequence[MicroBatch]) -> None:
        """The rest of the step is measured if one of these could raise the run's peak."""
        before = self._most_tokens
        # Memory follows a micro-batch's size, its size once gradients exist, and its whole length.
        sizes = [(b.size, b.size * (n > 0), sum(map(len, b.inputs))) for n, b in enumerate(batches)]
        self._most_tokens = tuple(map(max, zip(before, *sizes, strict=True)))
        if self.keeps_cache and self._most_tokens != before:
            self.read()
            self.keeps_cache = False
            self._start_afresh()

    def _start_afresh(self) -> None:
        if self.keeps_cache:
            trim_heap()
        else:
            release_memory(self._device)
        self._resets = reset_peaks(self._device)

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Meter and time a phase. The first one also covers the process's start."""
        self._announce(name)
        start = clock(self._device)
        if self._started:
            self._start_afresh()
        self._current, self._started, before = name, True, self.totals()
        try:
            yield
            for metric, total in self.totals().items():
                self._counted[metric] += total - before.get(metric, total)
            self._seconds[name] += clock(self._device) - start
            if self._device.type == "cuda" and not self.keeps_cache:
                self._is_tight |= gpu_memory.checked_share() > _TIGHT_SHARE
        finally:
            self.read()
            self._current = None

    @contextlib.contextmanager
    def unmetered(self, name: str) -> Iterator[None]:
        """Work that belongs to the measuring, not to the run."""
        self._announce(name)
        release_memory(self._device)
        yield
        # What the unmetered work left must count neither in the next phase nor in the budget.
        release_memory(self._device)
        reset_peaks(self._device)

    def read(self) -> dict[str, float]:
        """The peaks since `take`, with the phase in progress so far."""
        if (phase := self._current) is None:
            return self._recent
        host = peak = resident_peak_mib()
        readings = {"memory/host_peak_mib": host}
        if on_cuda := self._device.type == "cuda":
            peak, readings["memory/allocated_peak_mib"] = (n / MIB for n in gpu_memory.peaks())
        if not (on_cuda and self.keeps_cache):
            readings["memory/peak_mib"] = peak
            if self._resets or on_cuda:
                readings[PHASES[phase].peak] = peak
        higher = {name: max(mib, self._recent.get(name, 0.0)) for name, mib in readings.items()}
        self._recent = self._recent | higher
        return self._recent

    def take(self) -> dict[str, float]:
        """Peaks and times since the last call."""
        metrics = self._recent | {PHASES[name].time: s for name, s in self._seconds.items()}
        metrics["time/step_s"] = sum(self._seconds.values())
        metrics |= self._counted
        self._recent = {}
        self._seconds.clear()
        self._counted.clear()
        return metrics


def record_peaks(meters: Meters, world: World, logger: RunLogger) -> dict[str, float]:
    """Returns the worst process's peaks and times since the last call, if every process has them.

    A peak that only some have measured still counts for the run's.
    """
    taken = world.gather([meters.take()])
    worst = {name: max(one.get(name, 0) for one in taken) for some in taken for name in some}
    if peaks := {name: x for name, x in worst.items() if describe(name).summary is Summary.PEAK}:
        logger.emit("peaks", metrics=peaks)
    return {name: x for name, x in worst.items() if all(name in one for one in taken)}
