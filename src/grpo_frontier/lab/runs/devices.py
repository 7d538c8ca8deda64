"""This machine's GPUs and who uses them, seen without importing torch."""

import os
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from grpo_frontier.lab.results.liveness import workers


def gpus() -> list[str]:
    """The GPUs that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return _listed(os.environ["CUDA_VISIBLE_DEVICES"])
    command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return []
    return listing.stdout.split()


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
    mine, theirs = _confined_to(one), _confined_to(other)
    return bool(mine and theirs and not mine & theirs)


def _confined_to(environment: Mapping[str, str]) -> set[str]:
    # Under Slurm every job calls its own GPU 0, and only Slurm's variables tell them apart.
    for variable in ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "CUDA_VISIBLE_DEVICES"):
        if variable in environment:
            return set(_listed(environment[variable]))
    return set()


def _listed(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip() not in ("", "-1")]
