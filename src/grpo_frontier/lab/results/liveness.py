"""Which run folders a worker is still writing to."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from grpo_frontier.records import RunFolder

WORKER_MODULE = "grpo_frontier.worker"


def is_being_run(folder: Path) -> bool:
    return RunFolder(folder).is_being_run()


def workers() -> Iterator[tuple[Path, psutil.Process]]:
    """The processes of this machine's runs. A run has several, all with the same folder."""
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            words = process.cmdline()
            if words[-3:-1] == ["-m", WORKER_MODULE]:
                yield Path(process.cwd(), words[-1]).resolve().parent, process
