"""Several presets at once, as in `preset=[gpu,minimal]`."""

from collections.abc import Iterable

from grpo_frontier.lab.config.overrides import parse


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
