"""What a run writes to its folder. With several processes, only the first one writes."""

import math
from typing import Any

from grpo_frontier.metrics import OVER_THE_RUN
from grpo_frontier.records import EventKind, RunFolder, append_lines
from grpo_frontier.worker.types import Rollouts

_SAMPLES = 8  # completions kept from each step and each evaluation


class Journal:
    def __init__(self, folder: RunFolder, writes: bool) -> None:
        self.folder, self.writes = folder, writes

    def emit(self, kind: EventKind, step: int | None = None, **content: Any) -> None:
        if self.writes:
            self.folder.emit(kind, step, **content)

    def notice(self, message: str) -> None:
        self.emit("notice", message=message)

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
        for column, values in rollouts.scores.extra.items():
            for row, value in zip(rows, values[::stride], strict=True):
                row[f"extra/{column}" if column in row else column] = value
        if self.writes:
            append_lines(self.folder.samples_file, rows)

    def sum_up(self, after_the_steps: dict[str, float]) -> None:
        curves = [*self.folder.curves().values(), after_the_steps]
        summary = {
            name: combine(values)
            for name, combine in OVER_THE_RUN.items()
            if (values := [metrics[name] for metrics in curves if name in metrics])
        }
        self.emit("summary", metrics=summary)
