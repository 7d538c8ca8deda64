"""`hydra.sweeper`, checked. conf/hydra/sweeper/frontier.yaml says what each key means."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.overrides import written
from grpo_frontier.lab.sweep import named
from grpo_frontier.records.metrics import REWARD, describe
from grpo_frontier.spec import limits
from grpo_frontier.spec.fields import build, flatten, setting

FEWEST_SEEDS = 3  # with a resolution. Two seeds give an interval too wide to settle anything


def check_seed_count(count: int) -> None:
    limits.check("The number of seeds", count, limits.SEEDS, "Name fewer.")


@dataclass(frozen=True)
class SweepSettings:
    name: str | None = None
    params: list[str] = setting([])  # as overrides
    sampler: str = setting("grid", choices=("grid", "random", "tpe", "nsga2", "fit"))
    sampler_seed: int = setting(0, at_least=0)
    n_trials: int | None = setting(None, at_least=1)
    minimize: list[str] = setting([])
    maximize: list[str] = setting([])
    constraints: list[str] = setting([])
    seeds: list[int] = setting([], at_least=0, below=2**32)
    prune: bool | None = None
    headroom: float = setting(0.03, at_least=0, below=1)
    parallel: int = setting(1, at_least=0)
    storage: str | None = None
    compare: dict[str, list[str]] = setting({})  # each named setting's overrides
    tune: list[str] = setting([])
    tune_runs: int = setting(8, at_least=2)
    tune_seeds: int = setting(2, at_least=1, at_most=limits.SEEDS)
    untuned: list[str] = setting([])
    control: bool = False
    only: list[str] = setting([])
    resolution: float | None = setting(None, above=0)
    max_seeds: int = setting(20, at_least=FEWEST_SEEDS, at_most=limits.SEEDS)
    skip_predicted: float | None = setting(None, at_least=1)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        values = {key: value for key, value in data.items() if key != "_target_"}
        space = values.get("params") or {}
        if not isinstance(space, Mapping):
            raise BadInput(
                "hydra.sweeper.params must map keys to sweeps, as in `entropy.k: 64,256`."
            )
        values["params"] = [
            f"{key}={value}" if isinstance(value, str) else written(key, value)
            for key, value in flatten(space, whole=()).items()
        ]
        values["compare"] = named.read(values.get("compare") or {})
        if type(values.get("name")) is int:
            values["name"] = str(values["name"])
        settings = build(cls, values, "hydra.sweeper.")
        if settings.control:
            settings = replace(settings, compare=named.with_control(settings.compare))
        settings._check()
        return settings

    @property
    def objectives(self) -> dict[str, str]:
        return dict.fromkeys(self.minimize, "minimize") | dict.fromkeys(self.maximize, "maximize")

    @property
    def is_search(self) -> bool:
        return self.sampler not in ("grid", "fit")

    @property
    def may_prune(self) -> bool:
        """A lagging reward curve says something only about an objective that is a reward."""
        has_one_aim = len(self.objectives) == len(self.maximize) == 1
        is_reward = has_one_aim and describe(self.maximize[0]).quantity is REWARD
        return is_reward and self.prune is not False

    @property
    def prunes(self) -> bool:
        """A grid is asked to measure every setting, and the best may be one that learns late."""
        return self.may_prune and (self.prune or self.sampler != "grid")

    def _check(self) -> None:
        if len(self.objectives) < len(self.minimize) + len(self.maximize):
            raise BadInput(
                "hydra.sweeper.minimize and .maximize name a metric twice. Name it once."
            )
        limits.check_keys(flatten(vars(self), "hydra.sweeper."))
        check_seed_count(len(self.seeds))
        if len(set(self.seeds)) < len(self.seeds):
            raise BadInput(f"hydra.sweeper.seeds={self.seeds} repeats a seed. Name each once.")
        if len(set(self.tune)) < len(self.tune):
            raise BadInput("hydra.sweeper.tune names a key twice. Name it once.")
        if self.sampler == "fit" and (self.tune or self.compare):
            raise BadInput(
                f"hydra.sweeper.{'tune' if self.tune else 'compare'} does not work with "
                "hydra.sweeper.sampler=fit, which measures the memory and time of one setting. "
                "Use the grid or another sampler."
            )
        for key, names in ("only", self.only), ("untuned", self.untuned):
            if unknown := [name for name in names if name not in self.compare]:
                raise BadInput(
                    f"hydra.sweeper.{key} names {unknown[0]}, which is not in "
                    f"hydra.sweeper.compare. That has: {', '.join(self.compare) or 'no setting'}."
                )
        for key in ("resolution", "only", "control"):
            if getattr(self, key) and (self.sampler != "grid" or self.prunes or self.n_trials):
                raise BadInput(
                    f"hydra.sweeper.{key} needs a whole grid, whose runs all finish. Leave out "
                    "hydra.sweeper.sampler, .n_trials and .prune."
                )
        if self.sampler in ("tpe", "nsga2", "fit") and not self.objectives:
            raise BadInput(
                f"hydra.sweeper.sampler={self.sampler} needs something to aim for, as in "
                "hydra.sweeper.minimize=[memory/peak_mib,time/step_s]."
            )
