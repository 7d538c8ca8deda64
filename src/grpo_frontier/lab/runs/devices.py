"""Who uses this machine's GPUs and cores, seen without importing torch."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from grpo_frontier.lab.config.gpus import listed

WORKER_MODULE = "grpo_frontier.worker"


def shares_device(folder: Path, environment: Mapping[str, str]) -> bool:
    """Whether another run's worker is at work here, and not confined to other GPUs."""
    for other, process in workers():
        if other != folder.resolve():
            with suppress(psutil.Error):
                if not are_apart(environment, process.environ()):
                    return True
    return False


def are_apart(one: Mapping[str, str], other: Mapping[str, str]) -> bool:
    """Whether two processes' environments confine them to different GPUs."""
    mine, theirs = _allocated(one), _allocated(other)
    # Every Slurm job calls its own GPU 0, so CUDA's numbers compare only inside one allocation.
    if mine == theirs:
        mine, theirs = (set(listed(env.get("CUDA_VISIBLE_DEVICES", ""))) for env in (one, other))
    return bool(mine and theirs and not mine & theirs)


def threads_for_each(processes: int) -> int:
    """A share of the cores that this process may use. More threads would wait for each other."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    share, asked = max(1, cores // processes), os.environ.get("OMP_NUM_THREADS", "")
    return min(share, int(asked) or share) if asked.isdecimal() else share


def _allocated(environment: Mapping[str, str]) -> set[str]:
    return set(listed(environment.get("SLURM_STEP_GPUS", environment.get("SLURM_JOB_GPUS", ""))))


def workers() -> Iterator[tuple[Path, psutil.Process]]:
    """The processes of this machine's runs. A run has several, all with the same folder."""
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            words = process.cmdline()
            if words[-3:-1] == ["-m", WORKER_MODULE]:
                yield Path(process.cwd(), words[-1]).resolve().parent, process
