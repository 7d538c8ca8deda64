"""Telling the user when the last steps' metrics show that nothing can be learned."""

from collections import deque
from collections.abc import Callable, Sequence

from grpo_frontier.spec import RunSpec

_PATIENCE = 3  # steps in a row before advice is given: one flat batch is only chance


class Advisor:
    """Gives each kind of advice once."""

    def __init__(self, spec: RunSpec, notice: Callable[[str], None]) -> None:
        self._spec, self._notice = spec, notice
        self._recent: deque[dict[str, float]] = deque(maxlen=_PATIENCE)
        self._given: set[str] = set()

    def watch(self, metrics: dict[str, float]) -> None:
        self._recent.append(metrics)
        message = _advice(self._spec, self._recent)
        if message and (opening := message[:20]) not in self._given:
            self._given.add(opening)
            self._notice(message)


def _advice(spec: RunSpec, recent: Sequence[dict[str, float]]) -> str | None:
    """What to change, given the last steps' metrics."""
    if len(recent) < min(_PATIENCE, spec.train.steps):
        return None

    def always(name: str, value: float | None) -> bool:
        return all(metrics.get(name) == value for metrics in recent)

    all_flat = always("reward/flat_group_share", 1)
    if always("completion/truncated_share", 1):
        stuck = all_flat or spec.algo.mask_truncated
        return (
            f"Every completion is cut off{', so nothing is being learned' if stuck else ''}. "
            f"Raise rollout.max_new_tokens={spec.rollout.max_new_tokens}, or set rollout.stop."
        )
    if always("reward/missing_share", 1):
        return "No completion gets a reward, so nothing is being learned. Check task.rewards."
    if always("reward/std", 0) and always("reward/mean", reward := recent[0].get("reward/mean")):
        return (
            f"The reward is always {reward:g}, so nothing is being learned. Check task.rewards "
            "with `grpo-frontier preview`; if it is right, the task is too hard or already solved."
        )
    if all_flat:
        return (
            "Within each group all rewards are equal, so nothing is being learned. "
            "Raise rollout.temperature or train.group_size, or use a reward with partial credit."
        )
    return None
