"""What a tracker implements to mirror run folders, and the reading that all trackers share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from grpo_frontier.lab.results.labels import RunLabel
from grpo_frontier.lab.results.shareable import shareable_result
from grpo_frontier.lab.results.sweep import SWEEP_FILE
from grpo_frontier.records import Event, RunFolder, RunResult
from grpo_frontier.records.events import by_step
from grpo_frontier.spec import flatten
from grpo_frontier.spec.redact import redact


class Busy(Exception):
    """The run cannot be mirrored yet, because a command is still writing it or its copy."""


class Copy(Protocol):
    """A tracker's copy of one run."""

    def add(self, points: list[Event], setup: dict[str, Any]) -> None:
        """New `step` and `eval` events in the order of their steps, and what took effect."""

    def end(self, result: RunResult, size: int) -> None:
        """The copy now has the first `size` bytes of events.jsonl, and the run has ended."""


@dataclass
class _Followed:
    copy: Copy | None = None
    held: ExitStack = field(default_factory=ExitStack)
    offset: int = 0  # the bytes of events.jsonl that were read
    sent: set[tuple[str, int | None]] = field(default_factory=set)  # each point's kind and step


class Mirror(ABC):
    takes_text: bool  # whether it gets samples, logs and messages, which can quote a user's rows
    lost: Sequence[Path] = ()  # the folders to mirror again, as the tracker no longer has them

    def __init__(self) -> None:
        self._followed: dict[Path, _Followed] = {}

    @abstractmethod
    def open(
        self, folder: RunFolder, label: RunLabel, size: int | None, held: ExitStack
    ) -> Copy | None:
        """A copy that will be given the run from its start, or None if the run needs none.

        `size` is that of an ended run's events, and None for a live run. `held` is closed when the
        copy ends or fails.
        """

    def update_sweep(self, path: Path, live: bool) -> bool:
        return False

    def update(self, path: Path, live: bool) -> bool:
        """Mirror a run's or a sweep's folder, as ended unless `live`. False if nothing was missing.

        Raises `BadInput` for a fault of this folder alone, which another try would not mend.
        """
        if (path / SWEEP_FILE).exists():
            return self.update_sweep(path, live)
        return self.update_run(RunFolder(path), live)

    def update_run(self, folder: RunFolder, live: bool) -> bool:
        # It is taken out meanwhile, so that after a failure the run is opened again.
        was = self._followed.pop(folder.path, _Followed())
        with was.held as held:
            copy, sent, (events, size) = was.copy, was.sent, folder.read_events(was.offset)
            if copy and any(e.kind == "resume" or (e.kind, e.step) in sent for e in events):
                held.close()  # a resume may take back a point that the copy has, or make it again
                copy, sent, (events, size) = None, set(), folder.read_events()
            if copy is None:
                folder.read_spec()  # a folder that cannot be read must not leave a copy behind
                copy = self.open(folder, RunLabel.read(folder), None if live else size, held)
            if copy is None:
                return False
            points = [*by_step(events, "step").values(), *by_step(events, "eval").values()]
            setup = {k: v for e in events if e.kind == "setup" for k, v in flatten(e.info).items()}
            copy.add(sorted(points, key=lambda point: point.step or 0), redact(setup))
            if live:
                sent |= {(point.kind, point.step) for point in points}
                self._followed[folder.path] = _Followed(copy, held.pop_all(), size, sent)
            else:
                result = folder.outcome()
                copy.end(result if self.takes_text else shareable_result(result), size)
        return True

    def close(self) -> None:
        while self._followed:
            self._followed.popitem()[1].held.close()
