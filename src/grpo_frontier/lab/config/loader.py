"""Hydra's config loader, without the work that it would repeat for every composition."""

import copy
from typing import Any, Self

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult

# The providers whose files come with an installed package. A user's may be edited at any time.
_UNCHANGING = ("hydra", "main", "sweeps")
_PARSED: dict[tuple[str, str], ConfigResult | None] = {}


class Loader(ConfigLoaderImpl):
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
