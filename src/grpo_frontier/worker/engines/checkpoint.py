"""Checkpoints, in one layout whatever the engine, the optimizer and the number of processes.

`checkpoints/step-N/` holds `state.json`, safetensors shards, the update probe's sample, and the
SHA-256 of each of them in `SHA256SUMS`, which `sha256sum -c` reads. `state.json` has the fields of
`Progress`, and the `format`, `tensors` and `shards` of `Checkpoint`. The shards name a weight (its
master, if it has one) `weight/<parameter>`, and its optimizer state as in `exp_avg/<parameter>`.
Random draws follow from the seed and the step, and the reference from the starting model, so
neither is stored.
"""

import hashlib
import json
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

import safetensors.torch
from safetensors import safe_open
from torch import Tensor

from grpo_frontier.errors import BadInput
from grpo_frontier.records import RunFolder
from grpo_frontier.records.files import replacing_folder
from grpo_frontier.spec import TrainSpec
from grpo_frontier.worker.engines import checkpoint_format_1 as format_1
from grpo_frontier.worker.engines.types import WEIGHT, Engine
from grpo_frontier.worker.optim.types import Layout

FORMAT = 2
_STATE, _SUMS, _PROBE = "state.json", "SHA256SUMS", "update_probe.safetensors"
_SHARD_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Progress:
    """How far a run had come."""

    step: int
    updates: int  # optimizer steps
    cursor: int  # training prompts drawn
    data_hash: str | None
    findings: dict[str, list[float]]  # of the probes
    scalars: dict[str, float] = field(default_factory=dict)  # the engine's
    # The checkpoints of release 0.1 have none of these.
    lr_share: float | None = None  # of the peak, at that step
    peak_lr: float | None = None
    release: str | None = None  # that wrote it


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    format: int
    progress: Progress
    tensors: dict[str, tuple[list[int], str]]  # each "name/parameter": its shape and dtype
    shards: list[str]

    def probe_state(self) -> dict[str, Tensor]:
        """Empty if the run had no update probe."""
        return (
            safetensors.torch.load_file(self.path / _PROBE, backend="pread")
            if (self.path / _PROBE).exists()
            else {}
        )


def latest(run: RunFolder, train: TrainSpec) -> Checkpoint | None:
    """The run's last checkpoint, once each of its files is known to be whole."""
    step = run.last_checkpoint()
    return None if step is None else open_checked(run.checkpoint_dir(step), train)


def open_checked(path: Path, train: TrainSpec) -> Checkpoint:
    try:
        return _open(path, train)
    except BadInput:
        raise
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise BadInput(
            f"Cannot read the checkpoint {path}: {error}. "
            "Restore it from a copy, or start a new run."
        ) from error


def restore(saved: Checkpoint, engine: Engine, frozen: tuple[str, ...] = ()) -> None:
    """Holds one tensor at a time.

    Older checkpoints have state for a model's vision parts, whose names begin with `frozen`.
    """
    wanted = _described(engine.layout)
    held = {key for key in saved.tensors if not key.partition("/")[2].startswith(frozen)}
    for key in sorted(wanted.keys() | held):
        if wanted.get(key) != saved.tensors.get(key):
            raise BadInput(
                f"{saved.path} was written for a model with other parameters, or for another "
                f"optimizer: they differ in {key}. Restore that model."
            )
    engine.set_updates(saved.progress.updates)
    engine.set_scalars(saved.progress.scalars)
    for key, value in _read(saved):
        name, _, parameter = key.partition("/")
        if key in held:
            engine.set_state(parameter, name, value)
        del value  # or it would be held while the next is read


def restore_weights(
    saved: Checkpoint, trained: Mapping[str, Tensor], frozen: tuple[str, ...] = ()
) -> None:
    """Into the parameters themselves, rounded as an engine rounds its masters."""
    wanted = {f"{WEIGHT}/{name}": list(weight.shape) for name, weight in trained.items()}
    held = {
        key: shape
        for key, (shape, _) in saved.tensors.items()
        if key.startswith(f"{WEIGHT}/") and not key.partition("/")[2].startswith(frozen)
    }
    for key in sorted(wanted.keys() | held.keys()):
        if wanted.get(key) != held.get(key):
            raise BadInput(
                f"{saved.path} was written for a model with other parameters: they differ in "
                f"{key}. Name the run that wrote it, or restore that model."
            )
    for key, value in _read(saved):
        if key in wanted:
            trained[key.partition("/")[2]].detach().copy_(value)
        del value  # or it would be held while the next is read


def save(
    folder: Path,
    progress: Progress,
    engine: Engine,
    writes: bool,
    probe_state: dict[str, Tensor] | None = None,
) -> None:
    """Every process calls this, and one `writes`. Older checkpoints go once this one is whole."""
    shards = _plan_shards(engine.layout)
    if not writes:
        for shard in shards.values():
            for parameter, name in shard:
                engine.get_state(parameter, name)  # under ZeRO, each process holds a part of it
        return
    final = folder / f"step-{progress.step}"
    with replacing_folder(final) as partial:
        contents = {"tensors": _described(engine.layout), "shards": list(shards)}
        (partial / _STATE).write_text(json.dumps({"format": FORMAT} | asdict(progress) | contents))
        for file, shard in shards.items():
            _write_shard(partial / file, shard, engine)
        if probe_state:
            safetensors.torch.save_file(probe_state, partial / _PROBE)
        sums = [f"{_digest(path)}  {path.name}\n" for path in sorted(partial.iterdir())]
        (partial / _SUMS).write_text("".join(sums))
    for older in set(folder.glob("step-*")) - {final}:
        shutil.rmtree(older)


def _open(path: Path, train: TrainSpec) -> Checkpoint:
    state = json.loads((path / _STATE).read_bytes())
    if state["format"] == 1:
        state = format_1.migrated(path, state, train)
    elif state["format"] == FORMAT:
        lines = (line.partition("  ") for line in (path / _SUMS).read_text().splitlines())
        sums = {file: digest for digest, _, file in lines}
        probed = _PROBE in sums or (path / _PROBE).exists()
        for file in (_STATE, *state["shards"], *([_PROBE] if probed else [])):
            if _digest(path / file) != sums.get(file):
                raise ValueError(f"{file} does not match its checksum in {_SUMS}")
    else:
        raise BadInput(
            f"{path} has format {state['format']}, and this version reads formats 1 and {FORMAT}. "
            "Upgrade grpo-frontier."
        )
    tensors = {key: (shape, dtype) for key, (shape, dtype) in state.pop("tensors").items()}
    version, shards = state.pop("format"), state.pop("shards")
    return Checkpoint(path, version, Progress(**state), tensors, shards)


def _read(saved: Checkpoint) -> Iterator[tuple[str, Tensor]]:
    if saved.format == 1:
        yield from format_1.read(saved.path, saved.tensors)
        return
    for file in saved.shards:
        # Mapped into memory, the pages that have been read would count in the resident peak.
        with safe_open(saved.path / file, "pt", backend="pread") as shard:
            for key in shard.keys():  # noqa: SIM118 (it is no mapping)
                yield key, shard.get_tensor(key)


def _plan_shards(layout: Layout) -> dict[str, list[tuple[str, str]]]:
    """Each file's tensors, by parameter and name.

    A shard may have to be gathered on the host, so it is one tensor or else small: at most half of
    the gradient, which does not exist while a checkpoint is written.
    """
    limit = min(_SHARD_BYTES, sum(types[WEIGHT].nbytes for types in layout.values()) // 2)
    shards: list[list[tuple[str, str]]] = []
    bytes_left = 0
    for parameter, types in layout.items():
        for name, kind in types.items():
            if not shards or kind.nbytes > bytes_left:
                shards.append([])
                bytes_left = limit
            shards[-1].append((parameter, name))
            bytes_left -= kind.nbytes
    return {f"{n:05d}-of-{len(shards):05d}.safetensors": s for n, s in enumerate(shards, 1)}


def _write_shard(file: Path, shard: list[tuple[str, str]], engine: Engine) -> None:
    tensors = {f"{name}/{p}": engine.get_state(p, name).cpu() for p, name in shard}
    safetensors.torch.save_file(tensors, file)


def _described(layout: Layout) -> dict[str, tuple[list[int], str]]:
    return {
        f"{name}/{parameter}": (list(kind.shape), str(kind.dtype).removeprefix("torch."))
        for parameter, types in layout.items()
        for name, kind in types.items()
    }


def _digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
