"""How much measured costs vary from one run to the next."""

from dataclasses import dataclass, fields

from grpo_frontier.errors import BadInput
from grpo_frontier.records.metrics import MEMORY, TIME, Quantity


@dataclass(frozen=True)
class Noise:
    """The share by which two runs of one setting may differ."""

    memory: float = MEMORY.noise or 0
    time: float = TIME.noise or 0

    def of(self, quantity: Quantity) -> float | None:
        return {MEMORY: self.memory, TIME: self.time}.get(quantity, quantity.noise)

    def __post_init__(self) -> None:
        for item in fields(self):
            if not 0 <= (share := getattr(self, item.name)) < 1:
                raise BadInput(
                    f"--{item.name}-noise {share:g} must be a share from 0 to below 1, as in 0.05."
                )
