"""Hydra's door to `grpo_frontier.lab.sweep`.

Hydra imports this module in every application of the environment, so it imports the rest late.
"""

from typing import Any

from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class FrontierSweeper(Sweeper):
    def __init__(self, **settings: Any) -> None:
        """The settings are read, and checked, from the config that `setup` receives."""

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self.hydra_context = hydra_context
        self.config = config

    def sweep(self, arguments: list[str]) -> tuple[int, dict[str, Any]]:
        """Run the sweep, and return the command's exit code and the sweep's record."""
        from grpo_frontier.lab.sweep.driver import run_sweep

        assert self.hydra_context is not None
        assert self.config is not None
        return run_sweep(self.hydra_context, self.config, arguments)
