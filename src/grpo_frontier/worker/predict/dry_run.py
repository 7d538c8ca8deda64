"""The train loop on fake tensors. It loads no weight, and writes none."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from grpo_frontier.spec import ProbeSpec, sizing
from grpo_frontier.spec.prediction import STATE, WEIGHTS
from grpo_frontier.worker.measure.meters import Meters
from grpo_frontier.worker.predict.fake_tensors import GPU, HOST, FakeTensors
from grpo_frontier.worker.predict.gpu_kernels import workspace_bytes
from grpo_frontier.worker.predict.libraries import nothing
from grpo_frontier.worker.predict.short_run import short_run, worst_case
from grpo_frontier.worker.predict.trace import Trace
from grpo_frontier.worker.predict.traced_parts import Setting, TracedParts
from grpo_frontier.worker.train import Run


def dry_run(setting: Setting) -> tuple[Trace, dict[str, Any], dict[str, float]]:
    """The trace, and what a real run would record as its effective settings and its summary."""
    spec, card, trace = setting.spec, setting.card, Trace()
    with_deepspeed = sizing.zero_stage(spec.offload, spec.train)
    # DeepSpeed makes the optimizer's state in the first step, so its peak comes in the second.
    traced = worst_case(spec, setting.longest_prompt, steps=2 if with_deepspeed else 1)
    traced = replace(traced, probe=ProbeSpec(every=0))  # its memory is in no peak
    tokens = spec.train.prompts * spec.train.group_size * spec.rollout.max_new_tokens
    fakes = FakeTensors(trace, setting.source.vocab_size, workspace_bytes(card) if card else 0)
    fakes.deterministic = spec.deterministic
    parts = TracedParts(setting, fakes)
    with short_run(traced, GPU if card else HOST) as (stand_ins, *given):
        stand_ins.for_fake_tensors(trace)
        if parts.kernels:
            stand_ins.for_a_gpu(parts.kernels)
            if with_deepspeed:
                stand_ins.for_deepspeed_on_a_gpu(parts.free_bytes)
        with fakes:
            run = _TracedRun(parts, *given)
            # The host's per-token tensors need their values.
            fakes.real_below = max(fakes.real_below, 16 * tokens)
            run.run()
        result = run.logger.folder.result()
    return trace.so_far(), result.effective, result.summary


class _TracedRun(Run):
    def __init__(self, parts: TracedParts, *given: Any) -> None:
        self._parts, self._trace = parts, parts.trace
        spec, world, logger = given
        super().__init__(spec, world, logger, _Phases(parts.trace), parts.factories())

    def step(self, step: int) -> dict[str, float]:
        self._parts.in_last_step = step == self.spec.train.steps
        with self._trace.work.times(self._parts.in_last_step):
            metrics = super().step(step)
        self._parts.in_last_step = False
        return metrics

    def save_model(self) -> None:
        with self._trace.labelled(WEIGHTS):
            super().save_model()

    def save_checkpoint(self) -> None:
        with self._trace.labelled(STATE):
            super().save_checkpoint()


class _Phases(Meters):
    def __init__(self, trace: Trace) -> None:
        super().__init__(HOST, nothing)
        self._trace, self.in_step = trace, False

    @contextmanager
    def step(self, is_measured: bool) -> Iterator[None]:
        self.in_step = True
        yield
        self.in_step = False

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._trace.release()
        self._trace.enter(name)
        self._trace.work.phase = name if self.in_step else ""
        yield
        self._trace.work.phase = ""
