"""Several presets at once, as in `preset=[gpu,minimal]`."""

import re
from collections.abc import Iterable, Sequence

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.overrides import parse
from grpo_frontier.spec.fields import suggest

_EXAMPLE = ("gpu", "minimal")


def names_in(text: str) -> list[str]:
    """The presets that an override names. A sweep over presets names none yet."""
    override = parse(text)
    if override.key_or_group != "preset" or override.is_sweep_override() or override.is_delete():
        return []
    value = override.value()
    return [str(name) for name in (value if isinstance(value, list) else [value])]


def as_value(names: Iterable[str]) -> str:
    """The right-hand side that chooses these presets."""
    names = [name for name in dict.fromkeys(names) if name != "none"] or ["none"]
    return names[0] if len(names) == 1 else f"[{','.join(names)}]"


def how_to_combine(names: Sequence[str] = _EXAMPLE) -> str:
    value = as_value(names)
    return f"To combine presets, write 'preset={value if '[' in value else as_value(_EXAMPLE)}'."


def check(text: str, options: Sequence[str]) -> None:
    """Refuse an unknown preset, and the ways of combining presets that Hydra does not have."""
    names = names_in(text)
    if parse(text).is_add() and names:
        raise BadInput(f"{text} cannot be added to another. Remove the +. {how_to_combine()}")
    for name in names:
        if name not in options:
            parts = re.split(r"[\W_]+", name)
            is_joined = len(parts) > 1 and set(parts) <= set(options)
            hint = how_to_combine(parts) if is_joined else suggest(name, options)
            raise BadInput(f"{text} is not a valid choice. {hint}")
