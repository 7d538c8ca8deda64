"""From `conf/` and a command line's overrides to a `RunSpec`."""

import copy
import functools
import glob
import os
import re
import typing
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml
from hydra import version
from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.types import Override
from hydra.core.utils import JobRuntime, setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

import grpo_frontier
from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config import hints, presets
from grpo_frontier.lab.config.hydra_internals import open_loader
from grpo_frontier.lab.config.interpolation import interpolated
from grpo_frontier.lab.config.mappings import merged
from grpo_frontier.lab.config.models import model_size
from grpo_frontier.lab.config.overrides import (
    KEYS,
    in_grammar,
    is_plain,
    parse,
    setting_of,
    value_of,
    written,
)
from grpo_frontier.lab.config.schema import register_schema
from grpo_frontier.spec import RunSpec, flatten
from grpo_frontier.spec.defaults import AUTO, AUTOMATIC
from grpo_frontier.spec.fields import MAPPING_KEYS, build, nested, suggest

BASE_CONFIG = "config"


def config_root() -> Path:
    """The folder that holds `conf/` and `sweeps/`: the installed package, or the checkout."""
    package = Path(grpo_frontier.__file__).resolve().parent
    return package if (package / "conf").is_dir() else package.parents[1]


@dataclass(frozen=True)
class _Composition:
    config: DictConfig
    values: dict[str, Any]
    hydra: dict[str, Any]


# By a config's name, then by overrides. A user's files may be edited between two calls in one
# process, so only what comes from the package's own files is kept here.
_SHIPPED: dict[str, dict[tuple[str, ...], _Composition]] = {}


class Composer:
    """Composes one primary config under many sets of overrides.

    Hydra takes about 0.1 s to compose, and a search looks at thousands of candidates. So Hydra
    composes once per choice of groups, and plain `key=value` overrides are laid on top.
    """

    def __init__(self, loader: ConfigLoader, name: str = BASE_CONFIG) -> None:
        self.loader = loader
        self.name = name
        self._composed = _SHIPPED.setdefault(name, {}) if _reads_only_shipped(loader) else {}
        self._options = functools.cache(loader.get_group_options)
        self._groups = functools.cache(loader.list_groups)

    @classmethod
    def open(cls, name: str = BASE_CONFIG, config_dir: Path | None = None) -> Self:
        """`name` is a config in `conf/`, `config_dir` or `sweeps/`, or the path of a YAML file."""
        version.setbase("1.3")
        setup_globals()
        JobRuntime().set("name", "grpo-frontier")
        register_schema()

        folders = [config_root() / "sweeps"]
        if config_dir:
            if not config_dir.is_dir():
                raise BadInput(f"--config-dir {config_dir} is not a folder.")
            _refuse_shadowed(config_dir, "**/*.yaml")
            folders.insert(0, config_dir)
        if name.endswith(".yaml") and Path(name).is_file():
            _refuse_shadowed(Path(name).parent, glob.escape(Path(name).name))
            folders.insert(0, Path(name).parent)
            name = Path(name).name
        name = name.removesuffix(".yaml")
        known = sorted({file.stem for folder in folders for file in folder.glob("*.yaml")})
        if name not in (BASE_CONFIG, *known):
            raise BadInput(f"There is no config or sweep named {name}. {suggest(name, known)}")

        *own_folders, sweeps = folders
        return cls(open_loader(config_root() / "conf", sweeps, own_folders), name)

    def config(self, overrides: Sequence[str]) -> DictConfig:
        """Hydra's config under these overrides, leaving out sweeps and the run's plain keys."""
        config = copy.deepcopy(self._compose(self._structure(overrides)).config)
        config.hydra.runtime.cwd = os.getcwd()  # it may have been composed in another
        return config

    def is_sweep(self, overrides: Sequence[str]) -> bool:
        """Whether the config turns multirun on by itself, as the files in `sweeps/` do."""
        return bool(self._compose(self._structure(overrides)).hydra["mode"] == RunMode.MULTIRUN)

    def hydra_changes(self, overrides: Sequence[str]) -> dict[str, Any]:
        """Those of Hydra's own settings that the overrides or a user's file change, unresolved."""
        asked, usual = self._compose(self._structure(overrides)), self._base._compose(())
        return {f"hydra.{k}": v for k, v in asked.hydra.items() if v != usual.hydra.get(k, ...)}

    def values(self, overrides: Sequence[str], resolve: bool = True) -> dict[str, Any]:
        """Every setting by its dotted key. Unresolved, one may still be `auto` or hold a ${…}."""
        for text in overrides:
            if parse(text).is_sweep_override() and parse(text).key_or_group == "preset":
                raise BadInput(
                    f"{text} is a sweep over presets. Add -m to run each of them. "
                    + presets.how_to_combine(re.findall(r"\w+", text.partition("=")[2]))
                )
            if parse(text).is_sweep_override():
                raise BadInput(
                    f"{text} names several values. Add -m to run each of them; or write a list as "
                    "key=[a,b], and text with a comma as \"key='a, b'\"."
                )
        composed = self._compose(tuple(text for text in overrides if not is_plain(text))).values
        plain: dict[str, Any] = {}
        for override in map(parse, filter(is_plain, overrides)):
            key, value = setting_of(override.key_or_group), value_of(override)
            in_mapping = key in MAPPING_KEYS
            plain[key] = merged(plain.get(key, composed[key]), override) if in_mapping else value
        _refuse_bare_labels(plain, composed)
        values = composed | plain
        return resolved(values) if resolve else _as_declared(values)

    def spec(self, overrides: Sequence[str]) -> RunSpec:
        return spec_of(self.values(overrides))

    def draft(self, overrides: Sequence[str]) -> RunSpec:
        """A spec whose values are each valid, though they may contradict one another."""
        return build(RunSpec, nested(self.values(overrides)))

    def on_base(self, overrides: Sequence[str]) -> list[str]:
        """Overrides that give the same settings with no -cn or -cd: a command to pass on."""
        wanted = self.values(overrides)
        shipped = config_root() / "conf"

        def is_shipped(text: str) -> bool:
            options = [f"preset/{name}" for name in presets.names_in(text)]
            options = options or [text.replace("=", "/", 1)]
            return all((shipped / f"{option}.yaml").is_file() for option in options)

        kept = [text for text in overrides if is_plain(text) or is_shipped(text)]
        if self is not self._base:
            # The keys that an option brings are not the user's, so a file's option is named whole.
            # A preset goes first, since it may bring others.
            for text in sorted(self._chosen(overrides), key=lambda t: not t.startswith("preset=")):
                if is_shipped(text) and text not in self._base._chosen(kept):
                    kept.insert(0, text)
        return self._base._spelled_out(kept, wanted)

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
        for automatic in (False, True):  # an `auto` follows the other keys
            given = self.values(words)
            keys = [k for k in wanted if (k in AUTOMATIC) == automatic and wanted[k] != given[k]]
            words = [text for text in words if parse(text).key_or_group not in keys]
            words += [written(key, wanted[key]) for key in keys]
        return words

    def _chosen(self, overrides: Sequence[str]) -> list[str]:
        """The option that each top-level group has, as an override."""
        hydra = self._compose(self._structure(overrides)).hydra
        options = {group: hydra.get(f"runtime.choices.{group}") for group in self._groups("")}
        return [f"{group}={option}" for group, option in sorted(options.items()) if option]

    @functools.cached_property
    def _base(self) -> "Composer":
        return self if self.name == BASE_CONFIG else Composer(self.loader)

    def check(self, text: str) -> Override:
        """Parse an override, and refuse a key or a group's option that does not exist."""
        override = parse(text)
        key = override.key_or_group
        if setting_of(key) in KEYS:
            return override
        if override.is_hydra_override() and override.is_sweep_override():
            raise BadInput(
                f"{key} is one of Hydra's own settings, which cannot be swept. "
                f"Give it one value, or a list as {key}=[a,b]."
            )
        if key == "preset":
            presets.check(text, self._options(key))
        elif options := self._options(key):
            value = override.value()
            if isinstance(value, str | int | float) and str(value) not in options:
                hint = hints.for_option(key, str(value), options)
                raise BadInput(f"{text} is not a valid choice. {hint}")
        elif not (override.is_hydra_override() or _is_section(key)):
            raise BadInput(f"Unknown key {key}. {self.key_hint(key)}")
        return override

    def key_hint(self, key: str) -> str:
        return hints.for_key(key, [*KEYS, *self._groups("")])

    def _structure(self, overrides: Sequence[str]) -> tuple[str, ...]:
        """Check every override, and keep those that only Hydra can apply."""
        fixed = [text for text in overrides if not self.check(text).is_sweep_override()]
        return tuple(text for text in fixed if not is_plain(text))

    def _compose(self, structure: tuple[str, ...]) -> _Composition:
        if structure not in self._composed:
            words = [in_grammar(text) for text in self._structure(structure)]
            with explained():
                config = self.loader.load_configuration(self.name, words, RunMode.RUN)
            data = plain_data(config, resolve=False)
            hydra = flatten(data.pop("hydra"))
            values = flatten(data)
            if missing := [key for key in KEYS if key not in values]:
                raise BadInput(
                    f"{self.name} gives {missing[0]} no value. Start your file with "
                    "`defaults: [config, _self_]`."
                )
            self._composed[structure] = _Composition(config, values, hydra)
        return self._composed[structure]


def plain_data(config: Any, resolve: bool = True) -> dict[str, Any]:
    with explained():
        return typing.cast(dict[str, Any], OmegaConf.to_container(config, resolve=resolve))


def spec_of(values: dict[str, Any]) -> RunSpec:
    return RunSpec.from_dict(nested(values))


def resolved(values: dict[str, Any]) -> dict[str, Any]:
    """With a value in place of each `auto` and each ${…}. Either kind may depend on the other."""
    first = _interpolated(values)
    automatic = [key for key in AUTOMATIC if first[key] == AUTO]
    known = {key: value for key, value in first.items() if value != AUTO or key == "model.dtype"}
    draft = build(RunSpec, nested(known))
    size = model_size(draft.model)
    return _interpolated(values | {key: AUTOMATIC[key](draft, size) for key in automatic})


def _interpolated(values: dict[str, Any]) -> dict[str, Any]:
    with explained():
        return _as_declared(interpolated(values))


def _reads_only_shipped(loader: ConfigLoader) -> bool:
    places = {item.path.removeprefix("file://") for item in loader.get_search_path().get_path()}
    folders = {str((config_root() / name).resolve()) for name in ("conf", "sweeps")}
    return places <= {*folders, "pkg://hydra.conf", "structured://"}


def _refuse_shadowed(folder: Path, pattern: str) -> None:
    """Hydra looks in conf/ first, and would pass over a user's file of the same name."""
    conf = config_root() / "conf"
    for shipped in conf.glob(pattern):
        mine = folder / shipped.relative_to(conf)
        if mine.is_file() and not mine.samefile(shipped):
            raise BadInput(f"{mine} has the name of a config that is built in. Rename it.")


def _refuse_bare_labels(given: dict[str, Any], composed: dict[str, Any]) -> None:
    """In these groups the name only labels the other keys."""
    for group in ("algo", "offload"):
        key = f"{group}.name"
        alone = [name for name in given if name.startswith(f"{group}.")] == [key]
        if alone and given[key] != composed[key]:
            raise BadInput(f"{key} is only a label, and changes nothing. Use {group}={given[key]}.")


def _is_section(key: str) -> bool:
    return any(name.startswith(f"{key}.") for name in KEYS)


def _as_declared(values: dict[str, Any]) -> dict[str, Any]:
    """Hydra reads `2024` as a number even where the key holds text, such as a column's name."""
    return {key: _as_kind(value, KEYS.get(key)) for key, value in values.items()}


def _as_kind(value: Any, kind: Any) -> Any:
    if isinstance(value, list) and kind == list[str]:
        return [_as_kind(item, str) for item in value]
    return str(value) if kind in (str, str | None) and type(value) in (int, float) else value


@contextmanager
def explained() -> Iterator[None]:
    """Turn Hydra's, OmegaConf's and YAML's complaints into one line."""
    try:
        yield
    except yaml.YAMLError as error:
        raise BadInput(f"A config is not valid YAML: {' '.join(str(error).split())}") from None
    except (HydraException, OmegaConfBaseException) as error:
        cause = error if isinstance(error, OmegaConfBaseException) else error.__context__
        lines = str(error).split("\n\n")[0].splitlines()[:1]
        if isinstance(cause, OmegaConfBaseException):
            lines = [] if cause is error else [re.sub(r": \w+ raised.*", "", x) for x in lines]
            lines.append(f"{cause.full_key}: {str(cause).splitlines()[0]}")
            if isinstance(cause, KeyError | AttributeError) and cause.parent_node is not None:
                if str(cause.full_key).startswith("hydra.sweeper.compare."):
                    lines.append("To add a setting, begin the override with +")
                elif str(cause.full_key).startswith("hydra."):
                    lines.append(suggest(str(cause.key), [str(key) for key in cause.parent_node]))
                else:
                    lines.append(hints.for_key(str(cause.full_key), list(KEYS)))
        raise BadInput(" ".join(_sentence(line) for line in lines)) from None


def _sentence(line: str) -> str:
    return line if line.endswith((".", "?")) else f"{line}."
