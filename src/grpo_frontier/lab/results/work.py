"""The keys that set how much work a run does. Memory and time rank only runs that agree in them."""

from collections.abc import Mapping
from typing import Any

from grpo_frontier.spec import flatten

# Left out at their defaults, so that a run still agrees with one from before these keys existed.
NEWER_KEYS = {
    "train.epochs": None,
    "train.mini_batches": 1,
    "algo.dynamic_sampling": False,
    "rollout.max_turns": None,
    "task.environment": None,
}
WORK_KEYS = (
    *("model.name", "task.name", "task.path", "task.dataset", "task.subset"),
    *("train.prompts", "train.group_size", "train.steps", "train.updates_per_batch"),
    *("task.max_prompt_tokens", "rollout.max_new_tokens"),
    *NEWER_KEYS,
)


def work_of(settings: Mapping[str, Any]) -> dict[str, Any]:
    """From a run's nested settings, or from a trial's point."""
    flat = flatten(settings)
    at_default = {key for key, default in NEWER_KEYS.items() if flat.get(key) == default}
    return {key: flat[key] for key in WORK_KEYS if key in flat and key not in at_default}
