"""The keys that vary between settings, and the names that they give each setting."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.lab.config.overrides import literal
from grpo_frontier.lab.console.terminal import clean
from grpo_frontier.lab.results.labels import name_from
from grpo_frontier.spec import RunSpec, flatten

Value = str | int | float | bool | None
HParams = dict[str, Value]  # without the keys that have no effect on the setting

# These are chosen as group=name.
_GROUPS = ("task", "algo", "head", "entropy", "offload", "cuda_graph", "optimizer", "sampler")
_NOT_IN_THE_HASH = ("algo.name", "offload.name", "task.path", "task.eval_path")
# Rewards compare only where these agree: they choose the held-out prompts and how they are scored.
_SCORING = (
    *("task", "task.dataset", "task.subset", "task.path", "task.eval_path", "task.eval_split"),
    *("task.eval_size", "task.rewards", "task.reward_weights", "eval.temperature"),
    *("task.split", "task.answer_column", "task.require_finished", "task.free_tokens"),
    "eval.top_p",
)
_LONGEST_IN_A_LABEL = 24
_NICKNAMES = {
    "train.activation_checkpointing": "checkpointing",
    "train.micro_batch_tokens": "micro-batch",
}


def values_of(spec: RunSpec) -> HParams:
    """Every key that has an effect, but the seed, with `head.name` as `head`."""
    flat, active = flatten(spec.to_dict()), spec.active()
    flat["entropy.name"] = spec.entropy.estimator
    return {
        _as_typed(key): _plain(value)
        for key, value in flat.items()
        if key != "seed" and (key in active or (key in _NOT_IN_THE_HASH and value))
    }


@functools.cache
def defaults() -> HParams:
    return {_as_typed(key): _plain(value) for key, value in Composer.open().values([]).items()}


def departures(values: HParams) -> int:
    """How many keys are not at their default."""
    return sum(value != defaults().get(key) for key, value in values.items())


def as_baseline(spec: RunSpec, is_first: bool) -> tuple[int, ...]:
    """The lowest is the baseline: the first named setting, or else exact and near the defaults."""
    return not is_first, bool(spec.lossy()), departures(values_of(spec))


def can_learn(spec: RunSpec) -> bool:
    return bool(spec.train.lr) and spec.task.name != "synthetic"


def scoring(values: HParams) -> tuple[Value, ...]:
    return tuple(values.get(key) for key in _SCORING)


def varying(settings: Sequence[HParams], typed: set[str]) -> list[str]:
    """Keys with several values. Those that merely follow a group's name, as the five that
    `offload=params` sets, are left out unless some override names them."""
    keys = dict.fromkeys(key for values in settings for key in values)
    several = [key for key in keys if len({v[key] for v in settings if key in v}) > 1]

    def follows_its_group(key: str) -> bool:
        group = key.partition(".")[0]
        if key == group or group not in several:
            return False
        pairs = {(values[group], values[key]) for values in settings if key in values}
        return len(pairs) == len({name for name, _ in pairs})

    order = {key: place for place, key in enumerate(defaults())}
    kept = [key for key in several if key in typed or not follows_its_group(key)]
    return sorted(kept, key=lambda key: order.get(key, len(order)))


@functools.lru_cache(4096, typed=True)
def text(value: Value) -> str:
    """As in an override, with reals to four digits."""
    if isinstance(value, str):
        return clean(value)
    return f"{value:.4g}" if isinstance(value, float) else json.dumps(value)


def name(values: Mapping[str, Value]) -> str:
    return name_from([f"{key}={text(value)}" for key, value in values.items()])


def label(values: Mapping[str, Value]) -> str:
    """Short enough for a plot: `head=fused entropy=topk entropy.k=64` as `fused, topk k=64`."""
    parts: list[str] = []
    for key, value in values.items():
        group, _, last = key.rpartition(".")
        shown = _shortened(model(text(value)) if key == "model.name" else text(value))
        spelt_out = key == "offload" or len(values) == 1
        if key == "lora.rank":
            parts.append(f"LoRA r={shown}" if value else "no LoRA")
        elif key == "model.name" or (key in _GROUPS and not spelt_out and value != "none"):
            parts.append("exact entropy" if (key, value) == ("entropy", "exact") else shown)
        elif key in _GROUPS:
            parts.append(f"no {key}" if value == "none" else f"{key}={shown}")
        elif group in values and not isinstance(value, bool):
            parts[-1] += f" {last}={shown}"
        else:
            short = _NICKNAMES.get(key, last if "_" in last else key)
            if value is not False:
                parts.append(short if value is True else f"{short}={shown}")
    return ", ".join(parts) or name(values)


def model(name: str) -> str:
    """Without its owner or path. Every run saves under the same names, so those keep the run's."""
    return re.sub(r".*/(?!((best_)?model|adapter)(/|$))", "", name.rstrip("/"))


def _shortened(value: str) -> str:
    value, half = " ".join(value.split()), _LONGEST_IN_A_LABEL // 2
    return value if len(value) <= _LONGEST_IN_A_LABEL else f"{value[:half]}…{value[-half:]}"


def _as_typed(key: str) -> str:
    group, _, last = key.partition(".")
    return group if group in _GROUPS and last == "name" else key


def _plain(value: Any) -> Value:
    if isinstance(value, dict):
        return literal(dict(sorted(value.items())))
    return f"[{','.join(map(str, value))}]" if isinstance(value, list) else value
