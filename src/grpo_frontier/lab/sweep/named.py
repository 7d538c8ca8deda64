"""`hydra.sweeper.compare`: a list of named settings, as one more dimension of a sweep's space."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.lab.config.overrides import literal, parse, written
from grpo_frontier.lab.config.space import Dimension, Point, choice
from grpo_frontier.lab.results.sweep import CONTROL
from grpo_frontier.spec import RECORD_KEYS, flatten

SETTING = "setting"  # the dimension's key; its values are the names
_OF_THE_SWEEP = ("seed", *RECORD_KEYS)


def read(given: Any) -> dict[str, list[str]]:
    """Each name's overrides, which may be a list, one line as in a shell, or keys with values."""
    if not isinstance(given, Mapping):
        raise BadInput(
            "hydra.sweeper.compare must map names to overrides, as in `LoRA: [lora=r16]`."
        )
    return {str(name): _overrides(str(name), value) for name, value in given.items()}


def with_control(named: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """The first setting once more. The plan gives it other seeds."""
    if not named or CONTROL in named:
        raise BadInput(
            "hydra.sweeper.control=true repeats the first of hydra.sweeper.compare on other seeds, "
            f"as {CONTROL}. Name at least one setting there, and none {CONTROL}."
        )
    return {**named, CONTROL: next(iter(named.values()))}


def dimension(
    named: Mapping[str, list[str]], composer: Composer, swept: Sequence[Dimension]
) -> Dimension:
    """Raises `BadInput` for an override that a named setting cannot have."""
    for name, overrides in named.items():
        try:
            for text in overrides:
                _check(text, composer, swept)
        except BadInput as error:
            raise BadInput(f"In hydra.sweeper.compare.{name}: {error}") from None
    return choice(SETTING, list(named), ",".join(map(literal, named)))


def as_point(overrides: Sequence[str]) -> Point:
    point: Point = {}
    for text in overrides:
        key, value = parse(text).key_or_group, parse(text).value()
        is_primitive = value is None or isinstance(value, int | float)
        point[key] = value if is_primitive else text.partition("=")[2]  # type: ignore[assignment]
    return point


def _overrides(name: str, value: Any) -> list[str]:
    if isinstance(value, Mapping):
        return [written(key, item) for key, item in flatten(value).items()]
    try:
        texts = shlex.split(value) if isinstance(value, str) else value or []
    except ValueError:
        texts = None
    if not name.strip() or not isinstance(texts, list) or not all(type(t) is str for t in texts):
        raise BadInput(
            f"hydra.sweeper.compare has `{name}: {value}`. Give a name and a list of overrides, "
            "as in `QLoRA: [lora=r16, model.quantize=nf4]`."
        )
    return texts


def _check(text: str, composer: Composer, swept: Sequence[Dimension]) -> None:
    override = composer.check(text)
    key = override.key_or_group
    if override.is_sweep_override():
        raise BadInput(f"{text} names several values. Give each a setting of its own.")
    if override.is_hydra_override() or key in _OF_THE_SWEEP:
        raise BadInput(f"{key} is the same for every setting. Set it for the whole sweep.")
    if any(item.key == key for item in swept):
        raise BadInput(f"{key} is also swept. Set it in one of the two places.")
