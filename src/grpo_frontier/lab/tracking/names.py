"""A run's figures and settings under names and sizes that MLflow accepts."""

import hashlib
import json
import re
from typing import Any

from grpo_frontier.records import OVER_THE_RUN

_LONGEST_NAME = 240
_LONGEST_VALUE = 500
# These are measured at each step and for the whole run. MLflow's tables show a metric's last
# value, so the whole-run figure keeps the name and the curve gets another.
_ALSO_IN_SUMMARY = ("memory/", "time/", "entropy/", "gradient/", "cuda_graph/", *OVER_THE_RUN)
_ONLY_BY_STEP = ("entropy/mean",)


def metric_name(name: str) -> str:
    """`reward/pass@1` as `reward/pass_at_1`. Names that differ stay different."""
    spelt = name.replace("@", "_at_")
    parts = [re.sub(r"[^\w\- .:]", "_", part) for part in spelt.split("/")]
    safe = "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)[:_LONGEST_NAME]
    return safe if safe == spelt else f"{safe}_{hashlib.sha256(name.encode()).hexdigest()[:4]}"


def curve_name(name: str) -> str:
    taken = name.startswith(_ALSO_IN_SUMMARY) and name not in _ONLY_BY_STEP
    return metric_name(f"{name}_by_step" if taken else name)


def text_value(value: Any) -> str:
    """A parameter or a tag. A long one is cut, and ends with a digest of the whole."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = text.encode(errors="replace").decode().replace("\0", " ")
    if len(text) <= _LONGEST_VALUE:
        return text
    digest = hashlib.sha256(text.encode()).hexdigest()[:8]
    return f"{text[:_LONGEST_VALUE]}… ({len(text):,} characters, {digest}; whole in the artifacts)"
