"""The value of each `auto`.

The keys in `AUTOMATIC` follow from the other settings and the model's size. They get their values
before a run is stored, so a stored run keeps them whatever a later release would choose. So do
those in `by_device`. `resolve` settles what depends on the card, for worker and predictor alike.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from grpo_frontier.errors import BadInput
from grpo_frontier.spec import sizing
from grpo_frontier.spec.cards import Card
from grpo_frontier.spec.groups import CudaGraphSpec
from grpo_frontier.spec.main_reward import main_reward
from grpo_frontier.spec.run import RunSpec

AUTO, BY_DEVICE = "auto", "by_device"
DEVICE_KEYS = ("model.dtype", "train.micro_batch_tokens", "cuda_graph.name")


@dataclass(frozen=True)
class ModelSize:
    """Each is None if the model's config does not give it."""

    width: int | None = None
    context: int | None = None
    parameters: int | None = None  # an estimate


def learning_rate(spec: RunSpec, size: ModelSize) -> float:
    """Adam moves every weight by about the rate, so a wider layer needs a lower one.

    SGD's rate is the length of its whole step, since the gradient is clipped to a norm of 1.
    """
    if spec.optimizer.name == "sgd":
        return 0.06 if spec.lora.rank else 0.015
    width = size.width or 4096  # too low a rate only learns slowly
    full, adapter = (1e-5, 2e-4) if width < 1024 else (3e-6, 6e-5) if width < 2048 else (1e-6, 2e-5)
    if spec.model.rounds_updates and spec.optimizer.rounding == "nearest":
        full = 1e-4  # a smaller step would be rounded away
        adapter = max(adapter, full)
    return adapter if spec.lora.rank else full


def _checkpoint_minutes(spec: RunSpec, size: ModelSize) -> float:
    """Long enough that writing at 0.5 GB/s takes under 5% of the time."""
    trained = 0 if spec.lora.rank else size.parameters or 0
    writing = trained * sizing.checkpoint_bytes(spec.model, spec.optimizer) / 0.5e9 / 60
    return 10.0 * max(1, math.ceil(20 * writing / 10))


def _max_new_tokens(spec: RunSpec, size: ModelSize) -> int:
    return max(1, min(512, (size.context or 2048) // 4)) if spec.task.reads_rows else 16


def _max_prompt_tokens(spec: RunSpec, size: ModelSize) -> int | None:
    """Only the built-in tasks' own prompts are known to be short."""
    task = spec.task
    return None if task.reads_rows or task.environment or task.name == "environment" else 256


def _importance_level(spec: RunSpec, size: ModelSize) -> str:
    """On where the sampler is known to compute another policy than the trainer does."""
    return "token" if spec.sampler.name == "vllm" or sizing.has_window(spec.rollout) else "none"


def _eval_size(spec: RunSpec, size: ModelSize) -> int | None:
    return None if spec.task.eval_path or spec.task.eval_split else 64


AUTOMATIC: dict[str, Callable[[RunSpec, ModelSize], Any]] = {
    "train.lr": learning_rate,
    "train.checkpoint_minutes": _checkpoint_minutes,
    "rollout.max_new_tokens": _max_new_tokens,
    "rollout_is.level": _importance_level,
    "task.eval_size": _eval_size,
    "task.max_prompt_tokens": _max_prompt_tokens,
    "task.main_reward": lambda spec, _: main_reward(spec.task),
    "task.join_columns": lambda spec, _: spec.task.name == "file",
}


def by_device(spec: RunSpec, on_gpu: bool) -> dict[str, Any]:
    """The defaults of `DEVICE_KEYS`. On a GPU they are those of `preset=gpu`."""
    # Each micro-batch computes its prompt again, so it should hold several completions.
    tokens = 384 if spec.rollout.max_new_tokens < 64 else 768
    must_repeat = spec.deterministic or spec.optimizer.in_backward  # whatever memory is free
    return {
        "model.dtype": AUTO if on_gpu else "float32",
        "train.micro_batch_tokens": 0 if on_gpu and not must_repeat else tokens,
        "cuda_graph.name": "linear" if on_gpu and spec.train.share_prefixes else "none",
    }


def resolve(spec: RunSpec, card: Card | None) -> RunSpec:
    """The spec as it runs on that GPU, or with None on a CPU. Nothing changes it afterwards."""
    if spec.model.dtype == "bfloat16" and card and not card.has_bfloat16:
        raise BadInput(
            "model.dtype=bfloat16 needs a GPU of compute capability 8.0 or more, and this one has "
            f"{card.capability[0]}.{card.capability[1]}. Use model.dtype=float16, or auto."
        )
    if spec.offload.stream_layers:
        spec = replace(spec, cuda_graph=CudaGraphSpec())
    if spec.model.dtype != AUTO:
        return spec
    if card and card.has_bfloat16:
        dtype = "bfloat16"
    elif card:  # DeepSpeed is set up without the loss scaling that float16 needs
        has_zero = sizing.zero_stage(spec.offload, spec.train) and not spec.eval.only
        dtype = "float32" if has_zero else "float16"
    else:
        dtype = "float32" if spec.model.master_weights else "bfloat16"
    return spec.with_values({"model.dtype": dtype})
