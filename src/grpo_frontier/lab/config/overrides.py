"""Reading and writing one `key=value` in Hydra's grammar."""

import functools
import json
import re
from dataclasses import fields, is_dataclass
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from grpo_frontier.errors import BadInput
from grpo_frontier.spec import RunSpec
from grpo_frontier.spec.fields import MAPPING_KEYS


def _key_types(cls: Any, prefix: str = "") -> dict[str, Any]:
    types: dict[str, Any] = {}
    for item in fields(cls):
        key = prefix + item.name
        types |= _key_types(item.type, f"{key}.") if is_dataclass(item.type) else {key: item.type}
    return types


KEYS = _key_types(RunSpec)


def setting_of(key: str) -> str:
    """The key itself; or, for one entry of a setting that is a mapping, that setting's key."""
    return next((name for name in MAPPING_KEYS if key.startswith(f"{name}.")), key)


@functools.cache
def parse(text: str) -> Override:
    key, _, value = text.partition("=")
    if key.lstrip("+") in MAPPING_KEYS and re.match(r'\{\s*"', value):  # JSON, as vLLM takes it
        text = f"{key}={QuotedString(value, Quote.single).with_quotes()}"
    try:
        return OverridesParser.create().parse_overrides([text])[0]
    except HydraException as error:
        cause = str(error).splitlines()[0]
        raise BadInput(
            f"Cannot read the override {text} ({cause}). Write key=value, and quote a value that "
            "has spaces or punctuation twice, as in \"key='a value'\"."
        ) from None


def is_plain(text: str) -> bool:
    """Whether an override sets one of the run's keys, rather than a group or one of Hydra's."""
    override = parse(text)
    known = setting_of(override.key_or_group) in KEYS
    return known and not override.is_delete() and not override.package


def literal(value: Any) -> str:
    """A value as the right-hand side of an override that gives it back."""
    if isinstance(value, list):
        return f"[{','.join(literal(item) for item in value)}]"
    if isinstance(value, dict):
        if all(literal(name) == name and "{" not in json.dumps(x) for name, x in value.items()):
            return "{" + ",".join(f"{name}:{literal(x)}" for name, x in value.items()) + "}"
        as_json = json.dumps(value, ensure_ascii=False)  # Hydra cannot quote a name
        return QuotedString(as_json.replace("${", "\\\\${"), Quote.single).with_quotes()
    if not isinstance(value, str):
        return json.dumps(value)
    bare = value.replace("/", "").replace(".", "").replace("-", "").isidentifier()
    if bare and value.isascii() and parse(f"key={value}").value() == value:
        return value
    return QuotedString(value.replace("${", "\\${"), Quote.single).with_quotes()
