"""What a sweep's runs will leave on the disk, estimated without loading a model."""

import math
import shutil
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError, safe_open

from grpo_frontier.spec import RunSpec, sizing

# The models in conf/, which may not have been downloaded yet.
_PARAMETERS = {
    "tiny": 34_976,
    "HuggingFaceTB/SmolLM2-135M-Instruct": 134_515_008,
    "HuggingFaceTB/SmolLM2-360M-Instruct": 361_821_120,
    "Qwen/Qwen3-0.6B": 596_049_920,
}


def forecast(specs: Sequence[RunSpec], runs: int, folder: Path) -> str | None:
    """For `runs` runs that are like these. None if they keep only their small records."""
    specs, kept = [spec for spec in specs if not spec.eval.only], {}
    if any(spec.train.save_model for spec in specs):
        kept["its trained model"] = "train.save_model=false"
    if any(spec.eval.keep_best for spec in specs):
        kept["its best model"] = "eval.keep_best=false"
    if any(spec.train.checkpoint_every for spec in specs):
        kept["its last checkpoint"] = "train.checkpoint_every=0"
    if not kept or runs < 1:
        return None
    free = shutil.disk_usage(folder).free
    sizes = [size for spec in specs if (size := _bytes_kept(spec)) is not None]
    amount, room = f"{runs:,} in all, each as large as the model or more", f"{_size(free)} is free"
    if len(sizes) == len(specs):
        each = sum(sizes) / len(sizes)
        amount = f"about {_size(each)} a run, and {_size(each * runs)} for {runs:,}"
        room = f"only {room}" if each * runs > free else room
    return (
        f"Each run will save {' and '.join(kept)}: {amount}; {room}. "
        f"To keep only the measurements, add {' '.join(kept.values())}."
    )


def _bytes_kept(spec: RunSpec) -> float | None:
    models = spec.train.save_model + (spec.eval.keep_best and not spec.lora.rank)
    each: float = (4 if spec.model.dtype == "float32" else 2) * models
    if spec.train.checkpoint_every and not spec.lora.rank:  # an adapter's is small beside these
        each += sizing.checkpoint_bytes(spec.model, spec.optimizer)
    count = _parameters(spec.model.name)
    return None if count is None else count * each


@cache
def _parameters(name: str) -> int | None:
    """From the headers of a folder's weights, or of those in the hub's cache."""
    if name in _PARAMETERS:
        return _PARAMETERS[name]
    count = 0
    with suppress(OSError, ValueError, SafetensorError):  # the worker says what is wrong with it
        folder = Path(name).expanduser()
        if not folder.is_dir() and isinstance(
            config := try_to_load_from_cache(name, "config.json"), str
        ):
            folder = Path(config).parent
        for file in folder.glob("model*.safetensors"):
            with safe_open(file, "numpy") as weights:
                names = weights.keys()
                count += sum(math.prod(weights.get_slice(key).get_shape()) for key in names)
    return count or None


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e8 else f"{count / 1e6:.1f} MB"
