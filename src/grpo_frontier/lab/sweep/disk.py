"""What a sweep's runs will write, estimated without loading a model, against the room for it."""

import math
import shutil
import statistics
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import model_info
from safetensors import SafetensorError, safe_open

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config import hub
from grpo_frontier.spec import ModelSpec, RunSpec, sizing
from grpo_frontier.spec.shapes import SHAPES

# The other models in conf/, which may not have been downloaded yet.
_PARAMETERS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": 134_515_008,
    "HuggingFaceTB/SmolLM2-360M-Instruct": 361_821_120,
}


def check(specs: Sequence[RunSpec], runs: int, folder: Path) -> str | None:
    """A notice of what `runs` runs like these will keep. Raises `BadInput` if it has no room."""
    specs, kept = [spec.with_environment() for spec in specs if not spec.eval.only], {}
    if any(spec.train.save_model for spec in specs):
        kept["its trained model"] = "train.save_model=false"
    if any(spec.eval.keep_best for spec in specs):
        kept["its best model"] = "eval.keep_best=false"
    if any(map(keeps_checkpoint, specs)):
        kept["its last checkpoint"] = "train.checkpoint_every=0 train.keep_checkpoint=false"
    if not kept or runs < 1:
        return None
    existing = next(
        path for path in (folder.absolute(), *folder.absolute().parents) if path.exists()
    )
    free = shutil.disk_usage(existing).free
    counts = {model: parameters(model) for model in {spec.model for spec in specs}}
    each = statistics.fmean(counts[spec.model] * _bytes_kept(spec) for spec in specs)
    amount = f"about {_size(each)} a run, and {_size(each * runs)} for {runs:,}"
    if not all(counts.values()):
        amount = f"{runs:,} in all, each as large as the model or more"
    forecast = f"Each run will save {' and '.join(kept)}: {amount}"
    shrink = f"To keep only the measurements, add {' '.join(kept.values())}."
    if each * runs > free:
        raise BadInput(
            f"{forecast}; only {_size(free)} is free in {existing}. No run was started. {shrink} "
            "Or make fewer runs, or set output_dir to a folder on a larger disk."
        )
    return f"{forecast}; {_size(free)} is free. {shrink}"


def keeps_checkpoint(spec: RunSpec) -> bool:
    return spec.train.keep_checkpoint or bool(spec.train.checkpoint_every)


def _bytes_kept(spec: RunSpec) -> float:
    """For each parameter of the model. An adapter is too small beside the model to count."""
    model, weights = spec.model, 4 if spec.model.dtype == "float32" else 2
    if spec.lora.rank:
        is_merged = model.dtype == "float32" and model.quantize == "none"
        return weights * (spec.train.save_model and (is_merged or model.init == "random"))
    checkpoint = sizing.checkpoint_bytes(model, spec.optimizer) * keeps_checkpoint(spec)
    return weights * (spec.train.save_model + spec.eval.keep_best) + checkpoint


def parameters(model: ModelSpec) -> int:
    """0 if it cannot be known. The worker says what is wrong with such a model."""
    _, name, revision = hub.adapter_base(model) or ("model", model.name, model.revision)
    if name in SHAPES:
        return _in_shape(SHAPES[name])
    count = _PARAMETERS.get(name, 0)
    if not count and (config := hub.model_file(name, revision, "config.json")):
        with suppress(OSError, SafetensorError):
            count = sum(map(_in_file, config.parent.glob("model*.safetensors")))
    if not count and not Path(name).expanduser().is_dir():
        with suppress(Exception):  # whatever the network raises
            listed = model_info(name, revision=revision, timeout=hub.TIMEOUT_S).safetensors
            count = listed.total if listed else 0
    return count


def _in_shape(shape: dict[str, Any]) -> int:
    """Of a dense model with gated MLPs, without its norms."""
    width, heads = shape["hidden_size"], shape["num_attention_heads"]
    attention = 2 * (heads + shape["num_key_value_heads"]) * shape.get("head_dim", width // heads)
    layers = shape["num_hidden_layers"] * (attention + 3 * shape["intermediate_size"])
    return int(width * (layers + shape["vocab_size"] * (1 if shape["tie_word_embeddings"] else 2)))


def _in_file(file: Path) -> int:
    with safe_open(file, "numpy") as weights:
        names = weights.keys()
        return sum(math.prod(weights.get_slice(name).get_shape()) for name in names)


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e8 else f"{count / 1e6:.1f} MB"
