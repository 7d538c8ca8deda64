"""From a run's settings to its prediction."""

import gc
import math
import statistics
from dataclasses import replace
from functools import partial
from typing import Any

import psutil
import torch

from grpo_frontier.errors import BadInput
from grpo_frontier.records.metrics import PHASES
from grpo_frontier.spec import RunSpec, sizing
from grpo_frontier.spec.cards import CONTEXT_GIB, Card, timed_as
from grpo_frontier.spec.defaults import resolve
from grpo_frontier.spec.prediction import (
    HOST_PEAK,
    PARTS,
    PEAK,
    RUNTIME,
    STEP,
    CannotPredict,
    Prediction,
)
from grpo_frontier.worker.predict.card_time import on_card
from grpo_frontier.worker.predict.cpu_time import CpuRates
from grpo_frontier.worker.predict.cuda_allocator import CudaAllocator, OutOfMemory
from grpo_frontier.worker.predict.dry_run import dry_run
from grpo_frontier.worker.predict.narrow_run import Capabilities, run_narrow_copy
from grpo_frontier.worker.predict.replay import Heap, Peak, replay
from grpo_frontier.worker.predict.subject import read_subject
from grpo_frontier.worker.predict.traced_parts import Setting
from grpo_frontier.worker.predict.work import Work
from grpo_frontier.worker.runtime.machine import MIB, resident_mib, trim_heap
from grpo_frontier.worker.runtime.world import World

_EFFECTIVE = (
    "model.dtype",
    "model.parameters",
    "train.micro_batch_tokens",
    "train.share_prefixes",
    "train.processes",
    "offload.resident_layers",
    "offload.pass_mib",
)


def card_here(spec: RunSpec) -> Card | None:
    """The GPU that a run would take on this machine."""
    if spec.device != "cpu" and torch.cuda.is_available():
        return World(torch.device("cuda", 0)).card
    if spec.device == "cuda":
        raise BadInput(
            "device=cuda, but torch finds no GPU here. To predict for one, name it to "
            "`grpo-frontier predict`, as in --gpu A100-80GB."
        )
    return None


class Predictor:
    """For any number of settings of one model, task and number of processes.

    Make it in a fresh process that has imported no more than a worker does: what that process holds
    after a narrow run is taken as the run's own share of the host's memory.
    """

    def __init__(self, spec: RunSpec, card: Card | None, is_here: bool = False) -> None:
        """Unless the card `is_here`, this machine's memory says nothing of its host's."""
        self._card, self._subject = card, read_subject(spec)
        self._time = partial(on_card, card) if card else CpuRates(spec.train.processes).seconds
        self._is_here = is_here
        self._runtime_mib = _settled_mib()
        self._capabilities: dict[Any, Capabilities] = {}

    def outline(self, spec: RunSpec) -> Prediction:
        """What is known without a trace."""
        config, card = self._subject.source.config.get_text_config(), self._card
        layers, width = (getattr(config, name, 0) for name in ("num_hidden_layers", "hidden_size"))
        facts = {
            "task.longest_prompt": self._subject.longest_prompt,
            "model.layer_inputs": layers * width,
            "model.context": getattr(config, "max_position_embeddings", None),
        }
        limits, notices = self._limits(spec), self._subject.notices
        gpu, timed = (card.name, timed_as(card).name) if card else (None, None)
        return Prediction({}, "", {}, {}, gpu, limits, [], facts, notices, {}, timed)

    def predict(self, spec: RunSpec) -> Prediction:
        card, subject = self._card, self._subject
        if spec.eval.only:
            raise CannotPredict("an evaluation without training (eval.only=true)")
        spec = resolve(subject.adapt(spec), card)
        capabilities, limits = self._prepare(spec), self._limits(spec)
        runtime = self._runtime_mib
        free_bytes = MIB * (limits[PEAK] if card else min(limits.values()) - runtime)
        host_bytes = MIB * (limits.get(HOST_PEAK, math.inf) - runtime) if card else 0
        setting = Setting(
            spec, subject.source, subject.longest_prompt, capabilities, card, free_bytes, host_bytes
        )
        trace, effective, counted = dry_run(setting)

        host = replay(trace, Heap())
        host_mib = {phase: runtime + peak.held / MIB for phase, peak in host.items()}
        summary = {HOST_PEAK: max(host_mib.values())}
        peaks, by_phase = host, host_mib
        if card:
            try:
                peaks = replay(trace, CudaAllocator(free_bytes))
            except OutOfMemory:
                peaks = replay(trace, CudaAllocator())
            by_phase = {phase: peak.held / MIB for phase, peak in peaks.items()}
            summary["memory/allocated_peak_mib"] = max(peak.used for peak in peaks.values()) / MIB
        phase = max(peaks, key=lambda name: (by_phase[name], peaks[name].used))
        summary = {PEAK: by_phase[phase]} | summary
        summary |= {PHASES[name].peak: mib for name, mib in by_phase.items()}
        for name in ("memory/state_bytes_per_parameter", "update/largest_micro_batch"):
            summary[name] = counted[name]
        ranges = self._seconds(trace.work)
        summary |= {name: statistics.geometric_mean(ends) for name, ends in ranges.items()}
        outline = self.outline(spec)
        return replace(
            outline,
            summary=summary,
            phase=phase,
            parts_by_phase={name: _parts(x, 0 if card else runtime) for name, x in peaks.items()},
            host_by_phase=host_mib,
            over=[name for name, most in limits.items() if summary[name] > most],
            effective={k: effective[k] for k in _EFFECTIVE if k in effective} | outline.effective,
            time_ranges=ranges if card else {},
        )

    def _seconds(self, work: Work) -> dict[str, list[float]]:
        """By metric. A GPU has two values of each, for the fast end and the slow one."""
        found = {
            phase.time: self._time(work.by_phase[name])
            for name, phase in PHASES.items()
            if any(work.by_phase[name].values())
        }
        return {STEP: [*map(math.fsum, zip(*found.values(), strict=True))]} | found

    def _prepare(self, spec: RunSpec) -> Capabilities:
        """The libraries that an earlier setting brought in stay counted for the later ones."""
        key = (
            spec.model.quantize,
            bool(spec.lora.rank),
            tuple(spec.lora.targets),
            spec.head.name == "full",
            spec.train.share_prefixes,
            sizing.copies_weights(spec.rollout, spec.offload),
            bool(sizing.zero_stage(spec.offload, spec.train)) and not self._card,
        )
        if key not in self._capabilities:
            before = _settled_mib()
            self._capabilities[key] = run_narrow_copy(spec, self._subject.source, not self._card)
            self._runtime_mib += max(0, _settled_mib() - before)
        return self._capabilities[key]

    def _limits(self, spec: RunSpec) -> dict[str, float]:
        budget = spec.budget
        gib = {PEAK: budget.device_gib, HOST_PEAK: budget.host_gib}
        if self._card:
            gib[PEAK] = min(budget.device_gib or self._card.gib, self._card.gib - CONTEXT_GIB)
        is_bounded = budget.host_gib or (not self._is_here if self._card else budget.device_gib)
        if not is_bounded:
            gib[HOST_PEAK] = psutil.virtual_memory().total / 2**30 / spec.train.processes
        return {name: 1024 * most for name, most in gib.items() if most}


def _parts(peak: Peak, runtime_mib: float) -> dict[str, float]:
    parts = {part: peak.parts.get(part, 0) / MIB for part in PARTS}
    return parts | {RUNTIME: parts[RUNTIME] + runtime_mib}


def _settled_mib() -> float:
    gc.collect()
    gc.freeze()  # later collections need not walk the libraries' objects
    trim_heap()
    return resident_mib()
