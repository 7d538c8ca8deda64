"""Where Hydra looks for configs: in `conf/`, then in the user's folders, and last in `sweeps/`."""

import functools
import glob
from collections.abc import Sequence
from pathlib import Path

from hydra import initialize_config_dir
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.plugins.search_path_plugin import SearchPathPlugin

import grpo_frontier
from grpo_frontier.errors import BadInput
from grpo_frontier.spec import RunSpec
from grpo_frontier.spec.fields import suggest

BASE_CONFIG = "config"


def config_root() -> Path:
    """The folder that holds `conf/` and `sweeps/`: the installed package, or the checkout."""
    package = Path(grpo_frontier.__file__).resolve().parent
    return package if (package / "conf").is_dir() else package.parents[1]


def find_config(name: str, config_dir: Path | None) -> tuple[ConfigLoader, str]:
    """A loader that finds what -cn and -cd name, and the name by which it does."""
    own = []
    if name.endswith(".yaml") and Path(name).is_file():
        own.append(Path(name).parent)
        name = Path(name).name
        _refuse_shadowed(own[0], glob.escape(name))
    if config_dir:
        if not config_dir.is_dir():
            raise BadInput(f"--config-dir {config_dir} is not a folder.")
        own.append(config_dir)
        _refuse_shadowed(config_dir, "**/*.yaml")
    name, known = name.removesuffix(".yaml"), config_names(own)
    if name not in (BASE_CONFIG, *known):
        raise BadInput(f"There is no config or sweep named {name}. {suggest(name, known)}")
    # Compositions are cached by their loader, and a user's files may be edited between two calls.
    return _new_loader(own) if own else _shipped_loader(), name


def config_names(own_folders: Sequence[Path]) -> list[str]:
    folders = [*own_folders, config_root() / "sweeps"]
    return sorted({file.stem for folder in folders for file in folder.glob("*.yaml")})


class _MoreFolders(SearchPathPlugin):
    """Unlike `hydra.searchpath`, a plugin can also add the folder of the primary config."""

    folders: Sequence[Path] = ()

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for folder in self.folders:
            search_path.append("grpo-frontier", f"file://{folder.resolve()}")


def _new_loader(own_folders: Sequence[Path]) -> ConfigLoader:
    ConfigStore.instance().store(name="schema", node=RunSpec().to_dict())
    Plugins.instance().register(_MoreFolders)
    _MoreFolders.folders = [*own_folders, config_root() / "sweeps"]
    with initialize_config_dir(str(config_root() / "conf"), "grpo-frontier", version_base="1.3"):
        _MoreFolders.folders = ()
        return GlobalHydra.instance().config_loader()


@functools.cache
def _shipped_loader() -> ConfigLoader:
    return _new_loader([])


def _refuse_shadowed(folder: Path, pattern: str) -> None:
    """Hydra looks in conf/ first, and would pass over a user's file of the same name."""
    conf = config_root() / "conf"
    for shipped in conf.glob(pattern):
        mine = folder / shipped.relative_to(conf)
        if mine.is_file() and not mine.samefile(shipped):
            raise BadInput(f"{mine} has the name of a config that is built in. Rename it.")
