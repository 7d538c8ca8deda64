"""How much measured costs vary from one run to the next."""

from dataclasses import dataclass, fields

from grpo_frontier.errors import BadInput


@dataclass(frozen=True)
class Noise:
    """The share by which two runs of one setting may differ."""

    memory: float = 0.02
    time: float = 0.10

    def __post_init__(self) -> None:
        for item in fields(self):
            if not 0 <= (share := getattr(self, item.name)) < 1:
                raise BadInput(
                    f"--{item.name}-noise {share:g} must be a share from 0 to below 1, as in 0.05."
                )
