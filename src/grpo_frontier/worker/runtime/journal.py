"""What a run writes to its folder. With several processes, only the first one writes."""

import math
from collections.abc import Sequence
from typing import Any

from grpo_frontier.metrics import METRICS, OVER_THE_RUN
from grpo_frontier.records import EventKind, RunFolder, append_lines
from grpo_frontier.worker.types import Rollouts

_SAMPLES = 8  # completions kept from each step and each evaluation


def spread(count: int) -> range:
    """The few of `count` places whose completions are kept."""
    return range(0, count, -(-count // _SAMPLES))


class Journal:
    def __init__(self, folder: RunFolder, writes: bool) -> None:
        self.folder, self.writes = folder, writes

    def emit(self, kind: EventKind, step: int | None = None, **content: Any) -> None:
        if self.writes:
            self.folder.emit(kind, step, **content)

    def notice(self, message: str) -> None:
        self.emit("notice", message=message)

    def samples(
        self, step: int, split: str, rollouts: Rollouts, places: Sequence[int] | None = None
    ) -> None:
        rollouts = rollouts.all_sampled
        places = spread(len(rollouts.completions)) if places is None else places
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
            for i in places
        ]
        for row, i in zip(rows, places, strict=True):
            if conversation := rollouts.completions[i].conversation:
                row["turns"] = conversation.turns
        for column, values in rollouts.scores.extra.items():
            for row, i in zip(rows, places, strict=True):
                row[f"extra/{column}" if column in row else column] = values[i]
        if self.writes:
            append_lines(self.folder.samples_file, rows)

    def sum_up(self) -> None:
        points = [*self.folder.curves().values(), *self.folder.evaluations().values()]
        summary = {}
        for name, combine in OVER_THE_RUN.items():
            curve = METRICS[name].curve or name
            if values := [metrics[curve] for metrics in points if curve in metrics]:
                summary[name] = combine(values)
        self.emit("summary", metrics=summary)
