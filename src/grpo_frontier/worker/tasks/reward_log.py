"""What a reward function logs in one call, by TRL's `log_metric` and `log_extra`."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass
class RewardLog:
    metrics: dict[str, list[float]] = field(default_factory=dict)
    columns: dict[str, list[Any]] = field(default_factory=dict)  # a value for each completion

    def log_metric(self, name: str, value: Any) -> None:
        if value is not None and math.isfinite(number := float(value)):
            self.metrics.setdefault(str(name), []).append(number)

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self.columns.setdefault(str(column), []).extend(_as_json(list(values)))

    def log_rows(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """A mapping for each completion: each key is a column, and its numbers are a metric."""
        for key in dict.fromkeys(key for row in rows for key in row):
            self.log_extra(key, values := [plain(row.get(key)) for row in rows])
            for value in values:
                if isinstance(value, int | float):
                    self.log_metric(key, value)


def plain(value: Any) -> Any:
    """NumPy's and torch's arrays and scalars as Python's."""
    return value.tolist() if hasattr(value, "tolist") else value


def _as_json(value: Any) -> Any:
    """So that it can be sent to the first process, and written."""
    value = plain(value)
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, int | None) else str(value)
