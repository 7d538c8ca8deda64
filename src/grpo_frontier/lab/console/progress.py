"""Showing runs as they go: a bar each on a terminal, a line now and then anywhere else."""

import time
from collections.abc import Callable
from typing import Any, ClassVar, Self

from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TaskID,
    TextColumn,
    TimeElapsedColumn,
)
from rich.table import Column

from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.console.time_left import RunClock, in_words
from grpo_frontier.records import Event, RunFolder, planned_steps

_LINE_EVERY_S = 10
_TRIAL_LINE_EVERY_S = 60


class Board:
    def __init__(self) -> None:
        self.bars = Progress(
            TextColumn("{task.description}", markup=False, table_column=Column(max_width=24)),
            BarColumn(bar_width=16),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.fields[state]}", markup=False),
            console=terminal.console,
            transient=True,
            refresh_per_second=2,  # the worker's timing must not notice
            disable=not terminal.can_redraw(),
        )
        self._sweep: TaskID | None = None
        self._noted: set[str] = set()

    def __enter__(self) -> Self:
        self.bars.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.bars.stop()

    def show_sweep(self, done: int, total: int, seconds_left: float | None) -> None:
        if self._sweep is None:
            self._sweep = self.bars.add_task("sweep", state="")
        self.bars.update(self._sweep, completed=done, total=total, state=in_words(seconds_left))

    def note_once(self, message: str) -> None:
        if message not in self._noted:
            self._noted.add(message)
            terminal.note(message)


class RunProgress:
    """Follows one run's events from now on.

    Without a terminal, steps are printed as lines. A run that is `alone` prints them from the
    first, and each evaluation too; a sweep's run prints one a minute, under its title.
    """

    # For a caller in Python, which gets every step of this process's runs and may draw them itself.
    listener: ClassVar[Callable[[dict[str, Any]], None] | None] = None
    prints_steps: ClassVar[bool] = True

    def __init__(
        self, board: Board, folder: RunFolder, title: str, steps: int, alone: bool = False
    ) -> None:
        self._board, self._folder, self.steps, self._alone = board, folder, steps, alone
        self._title, self._clock = title, RunClock(steps)
        _, self._offset = folder.read_events()
        self._bar = board.bars.add_task(terminal.clean(title), total=steps, state="starting")
        self._next_line_at = 0.0 if alone else time.monotonic() + _TRIAL_LINE_EVERY_S
        self._metrics: dict[str, str] = {}
        self._held_out: dict[str, float] = {}  # the latest scores, for the listener
        self._phase = "starting"
        self._peak = 0.0

    def advance(self) -> list[Event]:
        """Show the new events, and return them."""
        events, self._offset = self._folder.read_events(self._offset)
        for event in events:
            self._clock.follow(event)
            if event.kind == "eval":
                scores = {name: x for name, x in event.metrics.items() if name.startswith("eval/")}
                self._held_out = scores | {"held_out_step": event.step or 0}
            if "memory/peak_mib" in event.metrics:
                self._peak = max(self._peak, event.metrics["memory/peak_mib"])
                self._metrics["peak"] = terminal.format_metric("memory/peak_mib", self._peak)
            if event.kind == "notice":
                self._board.note_once(event.info["message"])
            elif steps := planned_steps(event.info.get("effective", {})):
                self.steps, self._clock = steps, RunClock(steps)
                self._board.bars.update(self._bar, total=steps)
            elif event.kind == "phase":
                self._phase = event.info["phase"]
            elif event.kind == "step":
                self._show_step(event)
            elif event.kind == "eval" and self._alone and "eval/reward" in event.metrics:
                error = event.metrics.get("eval/reward_se")
                terminal.say(
                    f"step {event.step}/{self.steps}  held-out reward "
                    f"{event.metrics['eval/reward']:.3f}"
                    + ("" if error is None else f" (standard error {error:.3f})")
                )
        if events:
            self._board.bars.update(
                self._bar, state=terminal.clean(f"{self._state()} {self._phase}")
            )
        return events

    def close(self) -> None:
        self._board.bars.remove_task(self._bar)

    def _show_step(self, event: Event) -> None:
        self._metrics.pop("reward", None)  # a step without one must not show the last step's
        if "reward/mean" in event.metrics:
            self._metrics["reward"] = f"{event.metrics['reward/mean']:.2f}"
        self._board.bars.update(self._bar, completed=event.step)
        whose = "" if self._alone else f"{self._title}: "
        line = terminal.clean(f"{whose}step {event.step}/{self.steps}  {self._state()}".rstrip())
        if RunProgress.listener:
            metrics = self._held_out | event.metrics
            step = {"step": event.step, "steps": self.steps, "metrics": metrics}
            RunProgress.listener(step | {"line": line, "folder": str(self._folder.path.absolute())})
        is_last = self._alone and event.step == self.steps
        is_due = self.prints_steps and (is_last or time.monotonic() >= self._next_line_at)
        if is_due and not terminal.can_redraw():
            pause = _LINE_EVERY_S if self._alone else _TRIAL_LINE_EVERY_S
            self._next_line_at = time.monotonic() + pause
            terminal.say(line)

    def _state(self) -> str:
        names = [name for name in ("reward", "peak") if name in self._metrics]
        parts = [f"{name} {self._metrics[name]}" for name in names]
        parts.append(in_words(self._clock.seconds_left()))
        return "".join(f"{part}  " for part in parts if part)[:-1]
