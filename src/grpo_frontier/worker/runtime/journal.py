"""What a run writes to its folder. With several processes, only the first one writes."""

import math
from collections import deque
from typing import Any

from grpo_frontier.metrics import OVER_THE_RUN
from grpo_frontier.records import EventKind, RunFolder, append_lines
from grpo_frontier.spec import RunSpec
from grpo_frontier.worker.measure import step_metrics
from grpo_frontier.worker.types import Rollouts

_SAMPLES = 8  # completions kept from each step and each evaluation


class Journal:
    def __init__(self, spec: RunSpec, folder: RunFolder, writes: bool) -> None:
        self._spec, self.folder, self.writes = spec, folder, writes
        self._recent: deque[dict[str, float]] = deque(maxlen=step_metrics.PATIENCE)
        self._advised: set[str] = set()

    def emit(self, kind: EventKind, step: int | None = None, **content: Any) -> None:
        if self.writes:
            self.folder.emit(kind, step, **content)

    def notice(self, message: str) -> None:
        self.emit("notice", message=message)

    def step(self, step: int, metrics: dict[str, float]) -> None:
        self.emit("step", step, metrics=metrics)
        self._recent.append(metrics)
        message = step_metrics.advice(self._spec, self._recent)
        if message and (opening := message[:20]) not in self._advised:
            self._advised.add(opening)
            self.notice(message)

    def samples(self, step: int, split: str, rollouts: Rollouts) -> None:
        stride = -(-len(rollouts.completions) // _SAMPLES)
        rewards = rollouts.rewards.flatten().tolist()
        rows = [
            {
                "step": step,
                "split": split,
                "prompt": rollouts.prompts[i].content,
                "completion": rollouts.completions[i].text,
                "reward": rewards[i] if math.isfinite(rewards[i]) else None,
                "truncated": rollouts.completions[i].truncated,
            }
            for i in range(0, len(rollouts.completions), stride)
        ]
        if self.writes:
            append_lines(self.folder.samples_file, rows)

    def sum_up(self) -> None:
        curves = self.folder.curves().values()
        summary = {
            name: combine(values)
            for name, combine in OVER_THE_RUN.items()
            if (values := [metrics[name] for metrics in curves if name in metrics])
        }
        self.emit("summary", metrics=summary)
