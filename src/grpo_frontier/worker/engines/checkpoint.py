"""Checkpoints, in one layout whatever the engine and the number of processes.

`checkpoints/step-N/` holds `state.json` and three files of raw little-endian float32, each with
the trained parameters in the order listed there. Prompts and random draws follow from the seed
and the step, and the reference from the starting model, so none of them is stored.
"""

import json
import math
import os
import shutil
import typing
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from grpo_frontier.errors import BadInput
from grpo_frontier.worker.engines.types import Engine, StateKey
from grpo_frontier.worker.runtime.scratch import read_tensor, write_tensor

FORMAT = 1
KEYS: tuple[StateKey, ...] = typing.get_args(StateKey)


@dataclass(frozen=True)
class Checkpoint:
    step: int
    updates: int
    data_hash: str | None
    findings: dict[str, list[float]]
    parameters: dict[str, list[int]] = field(default_factory=dict)  # name: shape
    format: int = FORMAT


def latest(folder: Path) -> tuple[Path, Checkpoint]:
    found = sorted(folder.glob("step-*"), key=lambda path: (len(path.name), path.name))
    if not found:
        raise BadInput(
            f"{folder.parent} has no checkpoint to resume from. "
            "Start the run again, with train.checkpoint_every set."
        )
    path = found[-1]
    try:
        data = json.loads((path / "state.json").read_bytes())
        if data["format"] != FORMAT:
            raise ValueError(f"it has format {data['format']}, so upgrade grpo-frontier")
        state = Checkpoint(**data)
        size = 4 * sum(math.prod(shape) for shape in state.parameters.values())
        for key in KEYS:
            if (path / f"{key}.f32").stat().st_size != size:
                raise ValueError(f"{key}.f32 should have {size} bytes")
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise BadInput(f"Cannot read the checkpoint {path}: {error}.") from error
    return path, state


def save(folder: Path, state: Checkpoint, policy: nn.Module, engine: Engine, writes: bool) -> None:
    """Every process calls this, and one `writes`. Older checkpoints go once this one is whole."""
    trained = _trained(policy)
    if not writes:
        for key in KEYS:
            for parameter in trained.values():
                engine.get_state(parameter, key)
        return
    partial, final = folder / ".partial", folder / f"step-{state.step}"
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        for key in KEYS:
            with (partial / f"{key}.f32").open("wb") as file:
                offset = 0
                for parameter in trained.values():
                    write_tensor(file, values := engine.get_state(parameter, key), offset)
                    offset += values.nbytes
        described = asdict(state) | {"parameters": _shapes(trained)}
        (partial / "state.json").write_text(json.dumps(described))
        _flush(*partial.iterdir(), partial)
        partial.rename(final)
        _flush(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    for older in set(folder.glob("step-*")) - {final}:
        shutil.rmtree(older)


def restore(path: Path, state: Checkpoint, policy: nn.Module, engine: Engine) -> None:
    trained = _trained(policy)
    if _shapes(trained) != state.parameters:
        raise BadInput(f"{path} was written for a model with other parameters. Restore that model.")
    engine.set_updates(state.updates)
    with ExitStack() as stack:
        for key in KEYS:
            file, offset = stack.enter_context((path / f"{key}.f32").open("rb")), 0
            for name, shape in state.parameters.items():
                values = read_tensor(file, torch.empty(shape), offset)
                engine.set_state(trained[name], key, values)
                offset += values.nbytes


def _trained(policy: nn.Module) -> dict[str, nn.Parameter]:
    return {name: p for name, p in policy.named_parameters() if p.requires_grad}


def _shapes(trained: dict[str, Any]) -> dict[str, list[int]]:
    # Between uses, a ZeRO-3 parameter is empty and keeps its shape aside.
    return {name: list(getattr(p, "ds_shape", p.shape)) for name, p in trained.items()}


def _flush(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
