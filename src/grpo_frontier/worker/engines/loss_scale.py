"""Dynamic loss scaling, without which small float16 gradients would round to zero."""

from dataclasses import dataclass

_FIRST, _HIGHEST = 2.0**12, 2.0**24
_PATIENCE = 50  # updates without an overflow before the scale doubles


@dataclass
class LossScale:
    """Always a power of two, so that scaling rounds nothing. For other types it stays at 1."""

    is_dynamic: bool
    value: float = 1.0
    quiet_updates: int = 0
    overflows: int = 0  # since `take_metrics`

    @classmethod
    def for_dtype(cls, dtype: str) -> "LossScale":
        return cls(True, _FIRST) if dtype == "float16" else cls(False)

    def lower(self) -> bool:
        """After a gradient that was not finite. False if scaling cannot have been the cause."""
        if self.value == 1:
            return False
        self.value, self.quiet_updates, self.overflows = self.value / 2, 0, self.overflows + 1
        return True

    def count_update(self) -> None:
        self.quiet_updates += self.is_dynamic
        if self.quiet_updates >= _PATIENCE:
            self.value, self.quiet_updates = min(2 * self.value, _HIGHEST), 0

    def take_metrics(self) -> dict[str, float]:
        metrics = {"update/loss_scale": self.value, "update/overflows": self.overflows}
        self.overflows = 0
        return metrics if self.is_dynamic else {}
