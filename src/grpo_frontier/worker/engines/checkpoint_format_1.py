"""Reading checkpoints of format 1, which have no checksums.

They hold `state.json` and three files of raw little-endian float32: the master weights and AdamW's
two moments, each with the trained parameters in the order that `state.json` lists them.
"""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from grpo_frontier.spec import TrainSpec
from grpo_frontier.worker.runtime.scratch import read_tensor

_NAMES = ("weight", "exp_avg", "exp_avg_sq")


def migrated(path: Path, state: dict[str, Any], train: TrainSpec) -> dict[str, Any]:
    """`state.json` with the fields that it has today."""
    shapes = state.pop("parameters")
    size = 4 * sum(math.prod(shape) for shape in shapes.values())
    for name in _NAMES:
        if (path / f"{name}.f32").stat().st_size != size:
            raise ValueError(f"{name}.f32 should have {size} bytes")
    with (path / "weight.f32").open("rb") as file:
        if not any(block.strip(b"\0") for block in iter(lambda: file.read(2**20), b"")):
            raise ValueError("weight.f32 holds only zeros")
    tensors = {f"{name}/{p}": (shape, "float32") for name in _NAMES for p, shape in shapes.items()}
    # Every step drew the same number of prompts, which a resume cannot change.
    return state | {"cursor": state["step"] * train.prompts, "tensors": tensors, "shards": []}


def read(path: Path, tensors: Mapping[str, tuple[list[int], str]]) -> Iterator[tuple[str, Tensor]]:
    offsets = dict.fromkeys(_NAMES, 0)
    for key, (shape, _) in tensors.items():
        name = key.partition("/")[0]
        with (path / f"{name}.f32").open("rb") as file:
            yield key, read_tensor(file, torch.empty(shape), offsets[name])
        offsets[name] += 4 * math.prod(shape)
