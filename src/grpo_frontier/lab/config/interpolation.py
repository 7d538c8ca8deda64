"""Resolving ${…} in settings, while text from the environment stays a reference."""

import json
import os
from typing import Any

from omegaconf import OmegaConf

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.overrides import KEYS
from grpo_frontier.spec.fields import flatten, nested
from grpo_frontier.spec.redact import expanded, reference, with_references

# Free text, which may hold a secret. Other settings are numbers, choices, or names and paths that
# the command itself must look up, and those are stored as their values.
_FREE_TEXT = (
    *("task.system_prompt", "task.prompt_template", "task.chat_template"),
    *("task.chat_template_kwargs", "task.subset", "task.split", "task.eval_split"),
    *("task.prompt_column", "task.answer_column", "rollout.stop", "algo.name", "offload.name"),
)


def interpolated(values: dict[str, Any]) -> dict[str, Any]:
    """Of dotted keys. Raises OmegaConf's errors."""
    values = _as_declared(values)
    text, kept = json.dumps(values), values
    if "${" in text:
        OmegaConf.register_new_resolver("env_reference", _reference, replace=True)
        values = _as_declared(flatten(_plain(OmegaConf.create(nested(values)))))
        config = OmegaConf.create(nested(json.loads(text.replace("${oc.env:", "${env_reference:"))))
        kept = _as_declared({key: _plain(OmegaConf.select(config, key)) for key in _FREE_TEXT})
    for key in _FREE_TEXT:
        if expanded(kept[key]) != values[key]:
            raise BadInput(
                f"{key} can hold ${{oc.env:NAME}} only as part of its text, neither escaped nor "
                "inside another resolver, since the value itself is never stored."
            )
    return values | with_references({key: kept[key] for key in _FREE_TEXT})


def _as_declared(values: dict[str, Any]) -> dict[str, Any]:
    """Hydra reads `2024` as a number even where the key holds text, such as a column's name."""
    return {key: _as_kind(value, KEYS[key]) for key, value in values.items()}


def _as_kind(value: Any, kind: Any) -> Any:
    if isinstance(value, list) and kind == list[str]:
        return [_as_kind(item, str) for item in value]
    return str(value) if kind in (str, str | None) and type(value) in (int, float) else value


def _plain(value: Any) -> Any:
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def _reference(name: str, default: Any = None) -> str | None:
    if name in os.environ:
        return reference(name)
    return None if default is None else str(default)
