"""The one use of Hydra's private modules. Check it when Hydra's version changes.

Sweepers and launchers take a `HydraContext`, and only `@hydra.main` builds one publicly.
"""

from hydra._internal.callbacks import Callbacks
from hydra.core.config_loader import ConfigLoader
from hydra.types import HydraContext
from omegaconf import DictConfig


def sweep_context(loader: ConfigLoader, config: DictConfig) -> HydraContext:
    return HydraContext(loader, Callbacks(config))
