"""From `conf/` and a command line's overrides to a `RunSpec`."""

import copy
import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, cast

import yaml
from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config import hints
from grpo_frontier.lab.config.gpus import has_gpu
from grpo_frontier.lab.config.interpolation import interpolated
from grpo_frontier.lab.config.loader import BASE_CONFIG, config_root, find_config
from grpo_frontier.lab.config.mappings import merged
from grpo_frontier.lab.config.models import model_size
from grpo_frontier.lab.config.overrides import (
    KEYS,
    in_grammar,
    is_plain,
    parse,
    preset_names,
    setting_of,
    value_of,
    written,
)
from grpo_frontier.spec import RunSpec, flatten
from grpo_frontier.spec.defaults import AUTO, AUTOMATIC, BY_DEVICE, DEVICE_KEYS, by_device
from grpo_frontier.spec.fields import MAPPING_KEYS, build, nested, suggest
from grpo_frontier.spec.objects import moved


@dataclass(frozen=True)
class _Composition:
    config: DictConfig
    values: dict[str, Any]  # the run's settings, by their dotted keys
    hydra: dict[str, Any]  # and Hydra's own


@dataclass(frozen=True)
class Composer:
    """Composes one primary config under many sets of overrides.

    Hydra takes about 0.1 s to compose, and a search looks at thousands of candidates. So Hydra
    composes once per choice of groups, and plain `key=value` overrides are laid on top.
    """

    loader: ConfigLoader
    name: str = BASE_CONFIG

    @classmethod
    def open(cls, name: str = BASE_CONFIG, config_dir: Path | None = None) -> Self:
        """`name` is a config in `conf/`, `config_dir` or `sweeps/`, or the path of a YAML file."""
        return cls(*find_config(name, config_dir))

    def config(self, overrides: Sequence[str]) -> DictConfig:
        """Hydra's config under these overrides, leaving out sweeps and the run's plain keys."""
        return copy.deepcopy(self._composed(overrides).config)

    def is_sweep(self, overrides: Sequence[str]) -> bool:
        """Whether the config turns multirun on by itself, as the files in `sweeps/` do."""
        return bool(self._composed(overrides).hydra["mode"] == RunMode.MULTIRUN)

    def hydra_changes(self, overrides: Sequence[str]) -> dict[str, Any]:
        """Those of Hydra's own settings that the overrides or a user's file change, unresolved."""
        asked, usual = self._composed(overrides).hydra, Composer(self.loader)._composed([]).hydra
        return {f"hydra.{key}": x for key, x in asked.items() if x != usual.get(key, ...)}

    def values(self, overrides: Sequence[str], resolve: bool = True) -> dict[str, Any]:
        """Every setting by its dotted key. Unresolved, one may still be `auto` or hold a ${…}."""
        composed = self._composed(overrides).values
        plain: dict[str, Any] = {}
        for text in overrides:
            override, key = parse(text), setting_of(parse(text).key_or_group)
            if override.is_sweep_override():
                raise BadInput(
                    f"{text} names several values. Add -m to run each of them; or write a list as "
                    f"{key}=[a,b], and text with a comma as \"{key}='a, b'\"."
                )
            if is_plain(text) and key in MAPPING_KEYS:
                plain[key] = merged(plain.get(key, composed[key]), override)
            elif is_plain(text):
                plain[key] = value_of(override)
        _refuse_bare_labels(plain, composed)
        return resolved(composed | plain) if resolve else composed | plain

    def set_by(self, overrides: Sequence[str]) -> dict[str, Any]:
        """The settings that the overrides name, and those that their options change, unresolved."""
        values, usual = self.values(overrides, resolve=False), self.values([], resolve=False)
        named = {setting_of(parse(text).key_or_group) for text in overrides}
        return {key: value for key, value in values.items() if key in named or value != usual[key]}

    def spec(self, overrides: Sequence[str]) -> RunSpec:
        return RunSpec.from_dict(nested(self.values(overrides)))

    def draft(self, overrides: Sequence[str]) -> RunSpec:
        """A spec whose values are each valid, though they may contradict one another."""
        return build(RunSpec, nested(self.values(overrides)))

    def on_base(self, overrides: Sequence[str]) -> list[str]:
        """Overrides that give the same settings with no -cn or -cd: a command to pass on."""
        base = Composer(self.loader)
        kept = [text for text in overrides if is_plain(text) or _is_shipped(text)]
        if self != base:
            # The keys that an option brings are not the user's, so a file's option is named whole.
            # A preset is tried first, since it may bring other options.
            for text in sorted(self._chosen(overrides), key=lambda t: not t.startswith("preset=")):
                if _is_shipped(text) and text not in base._chosen(kept):
                    kept.insert(0, text)
        return base._spelled_out(kept, self.values(overrides))

    def repeating(self, spec: RunSpec, typed: Sequence[str]) -> list[str]:
        """A stored run's overrides, and each setting for which they would now give another value.

        That happens where a default has changed since, or a resume has changed the setting.
        """
        shaping = {*spec.active(), "task.path", "task.eval_path"}
        stored = {key: value for key, value in flatten(spec.to_dict()).items() if key in shaping}
        try:
            return self._spelled_out(typed, stored)
        except BadInput:  # such as an option from the user's own folder of configs
            return self._spelled_out([], stored)

    def _spelled_out(self, overrides: Sequence[str], wanted: dict[str, Any]) -> list[str]:
        """These overrides, and one for each wanted value that they do not give."""
        words = list(overrides)
        if wanted.get("train.epochs"):  # a command with both would be refused
            words = [text for text in words if parse(text).key_or_group != "train.steps"]
            wanted = {key: value for key, value in wanted.items() if key != "train.steps"}
        # An `auto` follows the plain keys, and a `by_device` follows both.
        for kind in (KEYS.keys() - {*AUTOMATIC, *DEVICE_KEYS}, AUTOMATIC, DEVICE_KEYS):
            given = self.values(words)
            keys = [
                key for key in wanted if key in kind and moved(wanted[key]) != moved(given[key])
            ]
            words = [text for text in words if parse(text).key_or_group not in keys]
            words += [written(key, wanted[key]) for key in keys]
        return words

    def _chosen(self, overrides: Sequence[str]) -> list[str]:
        """The option that each top-level group has, as an override."""
        choices = self._composed(overrides).config.hydra.runtime.choices
        return sorted(f"{group}={x}" for group, x in choices.items() if x and "/" not in group)

    def check(self, text: str) -> Override:
        """Parse an override, and refuse a key or a group's option that does not exist."""
        override = parse(text)
        key, value = override.key_or_group, override.value()
        if override.is_hydra_override() and override.is_sweep_override():
            raise BadInput(
                f"{key} is one of Hydra's own settings, which cannot be swept. "
                f"Give it one value, or a list as {key}=[a,b]."
            )
        if setting_of(key) in KEYS:
            return override
        if options := _options(self.loader, key):
            for name in value if isinstance(value, list) else [value]:
                is_null = name is None and not override.is_delete()
                if (is_null or isinstance(name, str | int | float)) and str(name) not in options:
                    hint = hints.for_option(key, str(name), options)
                    raise BadInput(f"{text} is not a valid choice. {hint}")
        elif not (override.is_hydra_override() or _is_section(key)):
            raise BadInput(f"Unknown key {key}. {self.key_hint(key)}")
        return override

    def key_hint(self, key: str) -> str:
        return hints.for_key(key, [*KEYS, *self.loader.list_groups("")])

    def _composed(self, overrides: Sequence[str]) -> _Composition:
        """Check every override, and compose with those that only Hydra can apply."""
        fixed = [text for text in overrides if not self.check(text).is_sweep_override()]
        return _compose(self, tuple(in_grammar(text) for text in fixed if not is_plain(text)))


@functools.cache
def _compose(composer: Composer, overrides: tuple[str, ...]) -> _Composition:
    with explained():
        config = composer.loader.load_configuration(composer.name, list(overrides), RunMode.RUN)
    data = plain_data(config, resolve=False)
    hydra, values = flatten(data.pop("hydra")), flatten(data)
    for key in values:
        if _is_section(key):
            raise BadInput(
                f"{key} holds several keys, and cannot be {values[key]}. In a file, choose a "
                "group's option under `defaults`, as in `- override lora: r16`."
            )
        if key not in KEYS:
            raise BadInput(f"Unknown key {key}. {composer.key_hint(key)}")
    if missing := [key for key in KEYS if key not in values]:
        raise BadInput(
            f"{missing[0]} has no value. No key can be deleted, and a file of your own starts "
            "with `defaults: [config, _self_]`."
        )
    return _Composition(config, {k: _as_real(x, KEYS[k]) for k, x in values.items()}, hydra)


def _as_real(value: Any, kind: Any) -> Any:
    """A file's `minutes: 30` is 30.0 where the key takes any number. Sweeps are named by that."""
    if isinstance(value, list) and kind == list[float]:
        return [_as_real(item, float) for item in value]
    return float(value) if kind in (float, float | None) and type(value) is int else value


@functools.cache
def _options(loader: ConfigLoader, group: str) -> list[str]:
    return loader.get_group_options(group)


def resolved(values: dict[str, Any]) -> dict[str, Any]:
    """With a value in place of each `auto` and each ${…}. Either kind may depend on the other."""
    with explained():
        first = interpolated(values)
        known = {key: x for key, x in first.items() if x != AUTO or key == "model.dtype"}
        draft = _draft(known)
        size = model_size(draft.model)
        chosen = {key: rule(draft, size) for key, rule in AUTOMATIC.items() if key not in known}
        draft = _draft(interpolated(values | chosen) if "${" in str(values) else first | chosen)
        on_gpu = draft.device == "cuda" or (draft.device == AUTO and has_gpu())
        chosen |= {key: x for key, x in by_device(draft, on_gpu).items() if first[key] == BY_DEVICE}
        return interpolated(values | chosen) if "${" in str(values) else first | chosen


def _draft(values: dict[str, Any]) -> RunSpec:
    return build(RunSpec, nested({key: x for key, x in values.items() if x != BY_DEVICE}))


def _is_section(key: str) -> bool:
    return any(name.startswith(f"{key}.") for name in KEYS)


def _is_shipped(text: str) -> bool:
    options = [f"preset/{name}" for name in preset_names(text)] or [text.replace("=", "/", 1)]
    return all((config_root() / "conf" / f"{option}.yaml").is_file() for option in options)


def _refuse_bare_labels(given: dict[str, Any], composed: dict[str, Any]) -> None:
    """In these groups the name only labels the other keys."""
    for group in ("algo", "offload"):
        key = f"{group}.name"
        alone = [name for name in given if name.startswith(f"{group}.")] == [key]
        if alone and given[key] != composed[key]:
            raise BadInput(f"{key} is only a label, and changes nothing. Use {group}={given[key]}.")


def plain_data(config: Any, resolve: bool = True) -> dict[str, Any]:
    with explained():
        return cast(dict[str, Any], OmegaConf.to_container(config, resolve=resolve))


@contextmanager
def explained() -> Iterator[None]:
    """Turn Hydra's, OmegaConf's and YAML's complaints into one line."""
    try:
        yield
    except (yaml.YAMLError, HydraException, OmegaConfBaseException) as error:
        text = " ".join(str(error).split("\n\n")[0].split())  # then Hydra lists its search path
        cause = error if isinstance(error, OmegaConfBaseException) else error.__cause__
        if isinstance(cause, OmegaConfBaseException):
            text = f"{cause.full_key}: {str(cause).splitlines()[0]}."
            if isinstance(cause, KeyError | AttributeError) and cause.parent_node is not None:
                hint = suggest(str(cause.key), [str(key) for key in cause.parent_node])
                text = f"Unknown key {cause.full_key}. {hint} To add an entry, begin with +."
        raise BadInput(text) from None
