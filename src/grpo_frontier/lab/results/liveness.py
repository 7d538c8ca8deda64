"""Which run folders a worker on this machine is still writing to."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

WORKER_MODULE = "grpo_frontier.worker"


def is_being_run(folder: Path) -> bool:
    """Whether a worker on this machine is writing to the run folder."""
    return any(other == folder.resolve() for other, _ in workers())


def workers() -> Iterator[tuple[Path, psutil.Process]]:
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            words = process.cmdline()
            if words[-3:-1] == ["-m", WORKER_MODULE]:
                yield Path(process.cwd(), words[-1]).resolve().parent, process
