"""What a run writes to its folder. With several processes, only the first one writes."""

import math
import shutil
from collections.abc import Sequence
from typing import Any

from grpo_frontier.records import EventKind, RunFolder, append_lines
from grpo_frontier.records.files import blank_torn_lines, replace_file, whole_lines
from grpo_frontier.records.metrics import METRICS, OVER_THE_RUN
from grpo_frontier.worker.types import Rollouts

_SAMPLES = 8  # completions kept from each step and each evaluation


def spread(count: int) -> range:
    """The few of `count` places whose completions are kept."""
    return range(0, count, -(-count // _SAMPLES))


class RunLogger:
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
        parts = rollouts.scores.parts if len(rollouts.scores.parts) > 1 else {}
        by_function = [(f"reward/{name}", values) for name, values in parts.items()]
        for column, values in (*by_function, *rollouts.scores.extra.items()):
            for row, i in zip(rows, places, strict=True):
                row[f"extra/{column}" if column in row else column] = values[i]
        if self.writes:
            append_lines(self.folder.samples_file, rows)

    def go_back_to(self, step: int, last_step: int) -> None:
        """For a resume after that step: clear away what it will write again, and what was torn."""
        if not self.writes:
            return
        folder = self.folder
        blank_torn_lines(folder.events_file)
        for unfinished in folder.checkpoints_dir.glob("*.partial"):
            shutil.rmtree(unfinished)
        folder.emit("resume", step)
        # The first and the last evaluation are always made again.
        evaluated = {n for n in folder.evaluations() if n != step or 0 < step < last_step}
        if folder.samples_file.exists():
            kept = [
                line
                for line, row in whole_lines(folder.samples_file)
                if (row["step"] <= step if row["split"] == "train" else row["step"] in evaluated)
            ]
            replace_file(folder.samples_file, b"".join(kept))

    def sum_up(self) -> None:
        points = [*self.folder.curves().values(), *self.folder.evaluations().values()]
        summary = {}
        for name, combine in OVER_THE_RUN.items():
            curve = METRICS[name].curve or name
            if values := [metrics[curve] for metrics in points if curve in metrics]:
                summary[name] = combine(values)
        self.emit("summary", metrics=summary)
