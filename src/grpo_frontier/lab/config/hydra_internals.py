"""Every use of Hydra's private modules. Check this file when Hydra's version changes.

Its public `compose` works through one global instance and gives no loader, which sweepers,
launchers and tab completion all take.
"""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.core_plugins.bash_completion import BashCompletion
from hydra._internal.core_plugins.fish_completion import FishCompletion
from hydra._internal.utils import create_config_search_path
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult
from hydra.types import HydraContext
from omegaconf import DictConfig

# The providers whose files come with an installed package. A user's may be edited at any time.
_UNCHANGING = ("hydra", "main", "sweeps")
_PARSED: dict[tuple[str, str], ConfigResult | None] = {}

SHELLS = {"bash": BashCompletion, "zsh": BashCompletion, "fish": FishCompletion}


def open_loader(conf: Path, sweeps: Path, own_folders: Sequence[Path]) -> ConfigLoader:
    """It looks in `conf`, then in the user's folders, and last in `sweeps`."""
    path = create_config_search_path(str(conf))
    providers = [*(("command-line", folder) for folder in own_folders), ("sweeps", sweeps)]
    for provider, folder in providers:
        path.prepend(provider, f"file://{folder.resolve()}", SearchPathQuery(provider="schema"))
    return _Loader(path)


def sweep_context(loader: ConfigLoader, config: DictConfig) -> HydraContext:
    return HydraContext(loader, Callbacks(config))


def completions(loader: ConfigLoader, config_name: str, line: str) -> list[str]:
    return BashCompletion(loader)._query(config_name, line)


class _Loader(ConfigLoaderImpl):
    """Leaves out the work that Hydra would repeat for every composition."""

    def __init__(self, path: ConfigSearchPath) -> None:
        super().__init__(path)
        self.repository = _Repository(path)


class _Repository(ConfigRepository):
    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Each composition takes a copy, whose list of sources it may replace but never edits."""
        return copy.copy(self)

    def load_config(self, config_path: str) -> ConfigResult | None:
        source = self._find_object_source(config_path, ObjectType.CONFIG)
        if source is None or source.provider not in _UNCHANGING:
            return super().load_config(config_path)
        key = (source.full_path(), config_path)
        if key not in _PARSED:
            _PARSED[key] = super().load_config(config_path)
        return copy.deepcopy(_PARSED[key])  # composing edits what it is given
