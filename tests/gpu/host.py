"""What the host of these tests has, and whole runs on it. They need no Hydra and no network."""

import importlib.util
import os
from pathlib import Path

import pytest
import torch

from benchmarks.gpu_check import REHEARSAL_VARIABLE
from benchmarks.harness import run_worker
from tests import runs
from tests.models import quick_spec

REHEARSING = bool(os.environ.get(REHEARSAL_VARIABLE))
DEVICE = "cpu" if REHEARSING else "cuda"
ON_DEVICE = {"device": DEVICE}
_CARD = torch.cuda.get_device_properties(0) if torch.cuda.is_available() else None

# Any other token changes this reward, so equal rewards mean equal completions.
CHECKSUMS = {
    "task.name": "arithmetic",
    "task.max_prompt_tokens": 64,
    "task.rewards": [f"{Path(__file__).parents[1]}/worker/engines/checksum_reward.py:checksum"],
}
# What the presets set. tests/test_gpu_check.py holds them equal to conf/.
GPU = {"model.dtype": "auto", "cuda_graph.name": "linear", "train.micro_batch_tokens": 0}
MINIMAL = {
    "model.master_weights": False,
    "optimizer.name": "sgd",
    "optimizer.in_backward": True,
    "head.chunk_tokens": 128,
    "train.activation_checkpointing": True,
    "train.micro_batch_tokens": 1024,
}

HAS_BFLOAT16 = not _CARD or _CARD.major >= 8
needs_bfloat16 = pytest.mark.skipif(not HAS_BFLOAT16, reason="this GPU has no bfloat16")
needs_two_gpus = pytest.mark.skipif(
    not REHEARSING and torch.cuda.device_count() < 2, reason="needs two GPUs"
)


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


def needs_gib(gib):
    is_small = bool(_CARD) and _CARD.total_memory < gib * 2**30
    return pytest.mark.skipif(is_small, reason=f"needs a GPU of {gib} GiB")


def run(path, changes, status="ok"):
    """On a GPU in a new interpreter: a library may start CUDA, which does not survive a fork."""
    changes = ON_DEVICE | {"budget.minutes": 8} | changes
    if REHEARSING:
        return runs.run(path, changes, status=status)
    folder = run_worker(quick_spec(changes), path)
    result, log = folder.result(), folder.log_file.read_text(errors="replace")
    assert result.status == status, f"{result.message}\n{log[-3000:]}"
    return folder
