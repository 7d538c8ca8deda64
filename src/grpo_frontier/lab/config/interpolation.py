"""Resolving ${…} in settings, while text from the environment stays a reference."""

import json
import os
from typing import Any

from omegaconf import OmegaConf

from grpo_frontier.errors import BadInput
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
    text, kept = json.dumps(values), values
    if "${" in text:
        OmegaConf.register_new_resolver("env_reference", _reference, replace=True)
        values = flatten(_plain(OmegaConf.create(nested(values))))
        config = OmegaConf.create(nested(json.loads(text.replace("${oc.env:", "${env_reference:"))))
        kept = {key: _plain(OmegaConf.select(config, key)) for key in _FREE_TEXT}
    for key in _FREE_TEXT:
        if expanded(kept[key]) != values[key]:
            raise BadInput(
                f"{key} can hold ${{oc.env:NAME}} only as part of its text, neither escaped nor "
                "inside another resolver, since the value itself is never stored."
            )
    return values | with_references({key: kept[key] for key in _FREE_TEXT})


def _plain(value: Any) -> Any:
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def _reference(name: str, default: Any = None) -> str | None:
    if name in os.environ:
        return reference(name)
    return None if default is None else str(default)
