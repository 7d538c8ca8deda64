"""Declaring a setting with its allowed values, and building checked dataclasses from plain data."""

import dataclasses
import difflib
import json
import math
import operator
import types
import typing
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

from grpo_frontier.errors import BadInput

T = TypeVar("T")

MAPPING_KEYS = ("task.chat_template_kwargs",)  # each is one setting, with names of the user's own
_BOUNDS = {
    "at_least": operator.ge,
    "above": operator.gt,
    "at_most": operator.le,
    "below": operator.lt,
}
_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def setting(default: Any, **rules: Any) -> Any:
    """A value, or a list of them, limited by choices, at_least, above, at_most or below."""
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=default.copy, metadata=rules)
    return dataclasses.field(default=default, metadata=rules)


def build(cls: type[T], data: Any, prefix: str = "") -> T:
    """Make `cls` from nested mappings. Missing keys take defaults; unknown ones are refused."""
    if not isinstance(data, Mapping):
        raise BadInput(f"{prefix.rstrip('.') or 'A spec'} must be a group of keys, not {data!r}.")
    fields = {field.name: field for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    values = {}
    for name, value in data.items():
        if name not in fields:
            raise BadInput(f"Unknown key {prefix}{name}. {suggest(str(name), list(fields))}")
        values[name] = _checked(f"{prefix}{name}", value, fields[name].type, fields[name].metadata)
    return cls(**values)


def suggest(wrong: str, options: Sequence[str]) -> str:
    """The closest option as a question, or all of them when none is close."""
    close = difflib.get_close_matches(wrong, options, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(options)}."


def flatten(
    nested: Mapping[str, Any], prefix: str = "", whole: Collection[str] = MAPPING_KEYS
) -> dict[str, Any]:
    """{"a": {"b": 1}} as {"a.b": 1}. The mappings under the keys in `whole` stay as they are."""
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        if isinstance(value, Mapping) and f"{prefix}{key}" not in whole:
            flat |= flatten(value, f"{prefix}{key}.", whole)
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten`, for a run's settings."""
    groups: dict[str, Any] = {}
    for key, value in flat.items():
        group, _, name = key.partition(".")
        (groups.setdefault(group, {}) if name else groups)[name or group] = value
    return groups


def _checked(key: str, value: Any, kind: Any, rules: Mapping[str, Any]) -> Any:
    if isinstance(kind, types.UnionType):  # X | None
        return None if value is None else _checked(key, value, typing.get_args(kind)[0], rules)
    if typing.get_origin(kind) is list:
        if not isinstance(value, list | tuple):
            raise BadInput(f"{key}={value!r} must be a list, as in {key}=[{value}].")
        return [_checked(key, item, typing.get_args(kind)[0], rules) for item in value]
    if typing.get_origin(kind) is dict:
        if not isinstance(value, Mapping):
            raise BadInput(f"{key}={value!r} must be a mapping, as in {key}={{name:value}}.")
        try:
            text = json.dumps(dict(value), allow_nan=False)
        except (TypeError, ValueError) as error:
            raise BadInput(f"{key} may hold only what JSON can: {error}.") from None
        return json.loads(text)  # as spec.json gives it back
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return build(kind, value, f"{key}.")

    if kind is float and type(value) is int:
        value = float(value)
    if type(value) is not kind or (kind is float and not math.isfinite(value)):
        raise BadInput(f"{key}={value!r} must be {_TYPE_NAMES[kind]}.")
    if "choices" in rules and value not in rules["choices"]:
        hint = suggest(str(value), [str(choice) for choice in rules["choices"]])
        raise BadInput(f"{key}={value} is not a valid choice. {hint}")
    for bound, holds in _BOUNDS.items():
        if bound in rules and not holds(value, rules[bound]):
            raise BadInput(f"{key}={value} must be {bound.replace('_', ' ')} {rules[bound]}.")
    return value
