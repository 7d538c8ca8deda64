"""Ctrl-C as a request to stop, so that it never lands in the middle of writing a record."""

import signal
from typing import Any, Self

from grpo_frontier.records import stop_signals, stopped_by

EXIT_CODE = 130


class Interrupt:
    """Counts Ctrl-C, SIGTERM and a closed terminal while it is entered."""

    def __init__(self) -> None:
        self.count = 0
        self.reason = ""  # names the first of them
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        self._previous = {number: signal.signal(number, self._note) for number in stop_signals()}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: object) -> None:
        self.reason = self.reason or stopped_by(number)
        self.count += 1
