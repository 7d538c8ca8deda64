"""A run, its metrics and its settings under names and sizes that trackers accept and show."""

import hashlib
import json
import re
from typing import Any

from grpo_frontier.lab.results.labels import RunLabel
from grpo_frontier.records import RunFolder, RunResult
from grpo_frontier.records.metrics import describe
from grpo_frontier.spec.redact import redact

REWARD_CURVES = ("eval/reward", "reward/mean")  # what a reader looks for first
_LONGEST_NAME = 240
_LONGEST_VALUE = 500
_SHOWN = 18  # the characters of a run's name that MLflow's list beside the charts has room for
_KEY = re.compile(r"(?<!\S)[\w.+~]+=(\S*/(?=\S))?")  # with the folders of a path that follows it
_LONG_NUMBER = re.compile(r"(?<!\S)\d+\.\d{5,}(e-?\d+)?(?!\S)")


def run_name(label: RunLabel) -> str:
    """The runs of a sweep have the same keys, so a long name starts with its trial and its values.

    `entropy=topk entropy.k=64` becomes `#1 topk 64 · entropy=topk entropy.k=64`.
    """
    name = text_value(label.name)
    if label.sweep and len(name) > _SHOWN:
        values = _LONG_NUMBER.sub(lambda number: f"{float(number[0]):.3g}", _KEY.sub("", name))
        name = f"#{label.trial} {values} · {name}" if _KEY.match(name) else f"#{label.trial} {name}"
    return name[:_LONGEST_NAME]


def settings_of(folder: RunFolder) -> dict[str, Any]:
    """All but `resume`, which is the path of the run's folder."""
    return {key: value for key, value in folder.read_spec().to_dict().items() if key != "resume"}


def ending(result: RunResult) -> dict[str, Any]:
    """How a run ended. What it has none of is None."""
    told = {"status": result.status, "failed_phase": result.phase, "message": result.message}
    return dict(redact(told | {"notices": "\n".join(result.notices) or None}))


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
