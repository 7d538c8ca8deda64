"""`RunSpec` as the schema against which Hydra checks each config."""

import copy
import functools
from dataclasses import field, fields, is_dataclass, make_dataclass
from typing import Any

from hydra.core.config_store import ConfigStore

from grpo_frontier.spec import RunSpec
from grpo_frontier.spec.defaults import AUTOMATIC


@functools.cache
def register_schema() -> None:
    ConfigStore.instance().store(name="schema", node=_schema(RunSpec))


def _schema(cls: Any, prefix: str = "") -> Any:
    """A copy of the dataclass that is not frozen, and takes `auto` where that has a rule."""
    copies = []
    for item in fields(cls):
        key, kind = prefix + item.name, item.type
        if is_dataclass(kind):
            kind = _schema(kind, f"{key}.")
            copies.append((item.name, kind, field(default_factory=kind)))
        else:
            copies.append((item.name, Any if key in AUTOMATIC else kind, copy.copy(item)))
    return make_dataclass(cls.__name__, copies)
