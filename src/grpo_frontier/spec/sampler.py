"""The choice of sampler."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from grpo_frontier.spec.fields import setting
from grpo_frontier.spec.groups import Group


@dataclass(frozen=True)
class SamplerSpec(Group):
    name: str = setting("native", choices=("native",))

    def check_beside(self, others: Mapping[str, Any]) -> None:
        """Refuse what this sampler cannot honour, of a run's dotted keys."""
