"""The defaults that follow from other settings and from the model's size.

`conf/` gives each of these keys as `auto`. They get their values before a run is stored, so a
stored run keeps them whatever a later release would choose.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from grpo_frontier.spec.main_reward import main_reward
from grpo_frontier.spec.run import RunSpec

AUTO = "auto"


@dataclass(frozen=True)
class ModelSize:
    """Each is None if the model's config does not give it."""

    width: int | None = None
    context: int | None = None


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


def _max_new_tokens(spec: RunSpec, size: ModelSize) -> int:
    return min(512, (size.context or 2048) // 4) if spec.task.reads_rows else 16


def _eval_size(spec: RunSpec, size: ModelSize) -> int | None:
    return None if spec.task.eval_path or spec.task.eval_split else 64


AUTOMATIC: dict[str, Callable[[RunSpec, ModelSize], Any]] = {
    "train.lr": learning_rate,
    "rollout.max_new_tokens": _max_new_tokens,
    "rollout_is.level": lambda spec, _: "token" if spec.sampler.name == "vllm" else "none",
    "task.eval_size": _eval_size,
    "task.max_prompt_tokens": lambda spec, _: None if spec.task.reads_rows else 256,
    "task.main_reward": lambda spec, _: main_reward(spec.task),
    "task.join_columns": lambda spec, _: spec.task.name == "file",
}
