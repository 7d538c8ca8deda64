"""A run's metrics and settings under names and sizes that MLflow accepts."""

import hashlib
import json
import re
from typing import Any

from grpo_frontier.records.metrics import describe
from grpo_frontier.spec.redact import redact

REWARD_CURVES = ("eval/reward", "reward/mean")  # what a reader looks for first
_LONGEST_NAME = 240
_LONGEST_VALUE = 500


def metric_name(name: str) -> str:
    """`reward/pass@1` as `reward/pass_at_1`. Names that differ stay different."""
    spelt = name.replace("@", "_at_")
    parts = [re.sub(r"[^\w\- .:]", "_", part) for part in spelt.split("/")]
    safe = "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)[:_LONGEST_NAME]
    return safe if safe == spelt else f"{safe}_{hashlib.sha256(name.encode()).hexdigest()[:4]}"


def curve_name(name: str) -> str:
    return metric_name(name + describe(name).curve_suffix)


def text_value(value: Any) -> str:
    """A parameter or a tag, without secrets. A long one is cut, and ends with a digest."""
    value = redact(value)
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = text.encode(errors="replace").decode().replace("\0", " ")
    if len(text) <= _LONGEST_VALUE:
        return text
    digest = hashlib.sha256(text.encode()).hexdigest()[:8]
    return f"{text[:_LONGEST_VALUE]}… ({len(text):,} characters, {digest}; whole in the artifacts)"
