"""Closing the sweeps that were killed and are not being continued."""

import fcntl
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.results.sweep import SWEEP_FILE, SweepRecord
from grpo_frontier.records import RunFolder
from grpo_frontier.records.files import lock

_LOCK = ".sweeping.lock"


@contextmanager
def at_work(sweep: Path) -> Iterator[None]:
    """Each process of a sweep holds a shared lock, which the system releases however it dies."""
    with (sweep / _LOCK).open("a+") as file:
        lock(file.fileno(), shared=True, wait_s=math.inf)
        yield


def close_abandoned(output_dir: Path) -> Iterator[Path]:
    """Mark as interrupted each sweep that no process works on. Yields the folders to mirror."""
    for file in sorted(output_dir.glob(f"sweeps/*/{SWEEP_FILE}")):
        # One that is locked, damaged or another user's is no reason to hold up this sweep.
        with suppress(OSError, BadInput):
            if SweepRecord.read(file.parent).status == "running":
                with (file.parent / _LOCK).open("a+") as held:
                    # Not `lock`: where the file system has no locks, nothing may be closed.
                    fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    yield from _close(file.parent)


def run_folders(sweep: Path) -> list[RunFolder]:
    return [RunFolder(file.parent) for file in sorted(sweep.glob("*/run.json"))]


def close_killed(folder: RunFolder) -> None:
    """Give a result to a run that was killed with its sweep, unless a worker is there to do so."""
    if not folder.result_file.exists() and not folder.is_being_run():
        folder.record_end("interrupted", "The sweep's process was killed.")
        folder.conclude()


def _close(sweep: Path) -> list[Path]:
    record = SweepRecord.read(sweep)  # it may have ended since it was last read
    runs = run_folders(sweep)
    # A run that is still saving, or was resumed by hand, leaves the closing to a later sweep.
    if record.status != "running" or any(folder.is_being_run() for folder in runs):
        return []
    for folder in runs:
        close_killed(folder)
    trials = [
        replace(trial, status="interrupted") if trial.status == "running" else trial
        for trial in record.trials
    ]
    replace(record, status="interrupted", trials=trials).write(sweep)
    return [*(folder.path for folder in runs), sweep]
