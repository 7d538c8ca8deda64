"""Overrides of a setting that is a mapping, such as `task.chat_template_kwargs`."""

import json
from typing import Any

from hydra.core.override_parser.types import Override

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.overrides import setting_of


def merged(mapping: dict[str, Any], override: Override) -> dict[str, Any]:
    """`key.name=value` and `key={name:value}` add to the mapping. `key={}` empties it."""
    key = setting_of(override.key_or_group)
    value: Any = override.value()
    for name in reversed(override.key_or_group.removeprefix(key).split(".")[1:]):
        value = {name: value}
    if isinstance(value, str) and value.startswith("{"):
        try:
            value = json.loads(value)
        except ValueError as error:
            raise BadInput(
                f"{key} is not valid JSON: {error}. Write {key}.name=value for each entry."
            ) from None
    if not isinstance(value, dict | None):
        raise BadInput(f"{key}={value} must be a mapping. Write {key}.name=value for each entry.")
    return _union(mapping, value) if value else {}


def _union(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {name: _union(old.get(name), value) for name, value in new.items()}
    return new
