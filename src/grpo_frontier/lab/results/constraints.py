"""A limit on a metric, such as `gradient/error <= 0.02`."""

import math
import re
from dataclasses import dataclass
from typing import Self

from grpo_frontier.errors import BadInput


@dataclass(frozen=True)
class Constraint:
    metric: str
    sign: str
    bound: float

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(
            r"\s*([^<>=\s][^<>=]*?)\s*([<>]=)\s*([-+]?[\d.]+(?:e[-+]?\d+)?)\s*", text
        )
        try:
            if match and math.isfinite(float(match[3])):
                return cls(match[1], match[2], float(match[3]))
        except ValueError:
            pass
        raise BadInput(
            f"Cannot read the constraint '{text}'. Write a metric, <= or >=, and a number, "
            "as in 'entropy/error_mean <= 0.05'."
        )

    def excess(self, value: float) -> float:
        """Above 0 when it is broken. Relative, so that MiB and nats weigh alike."""
        over = value - self.bound if self.sign == "<=" else self.bound - value
        return over / (abs(self.bound) or 1)

    def __str__(self) -> str:
        return f"{self.metric} {self.sign} {self.bound:.10g}"
