"""What a tracker implements to mirror run folders, and the reading that all trackers share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Protocol

from grpo_frontier.lab.results.labels import RunLabel
from grpo_frontier.lab.results.shareable import shareable_result
from grpo_frontier.lab.results.sweep import is_sweep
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


class Mirror(ABC):
    takes_text: bool  # whether it gets samples, logs and messages, which can quote a user's rows
    lost: Sequence[Path] = ()  # the folders to mirror again, as the tracker no longer has them

    def __init__(self) -> None:
        # With the bytes read so far, and the kind and the step of each point that was sent.
        self._followed: dict[Path, tuple[Copy, ExitStack, int, set[tuple[str, int | None]]]] = {}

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
        if is_sweep(path):
            return self.update_sweep(path, live)
        folder = RunFolder(path)
        # It is taken out meanwhile, so that after a failure the run is opened again.
        copy, held, offset, sent = self._followed.pop(path, (None, ExitStack(), 0, set()))
        with held:
            events, size = folder.read_events(offset)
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
                self._followed[path] = copy, held.pop_all(), size, sent
            else:
                result = folder.outcome()
                copy.end(result if self.takes_text else shareable_result(result), size)
        return True

    def close(self) -> None:
        while self._followed:
            _, (_, held, *_) = self._followed.popitem()
            held.close()
