"""Ctrl-C as a request to stop, so that it never lands in the middle of writing a record."""

import signal
from typing import Any, Self

from grpo_frontier.records.stops import SignalLog, with_warnings

EXIT_CODE = 130


class Interrupt(SignalLog):
    """Notes Ctrl-C, SIGTERM, a closed terminal and Slurm's warning while it is entered."""

    def __enter__(self) -> Self:
        self._previous: dict[signal.Signals, Any] = {
            number: signal.signal(number, self.note) for number in with_warnings()
        }
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
