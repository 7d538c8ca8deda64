"""Which of several rewards says whether a completion is right."""

from grpo_frontier.spec.task import ANSWER_REWARDS, TaskSpec

_ABOUT_FORM = ("format", "length")


def main_reward(task: TaskSpec) -> str | None:
    """The correctness reward, or the heaviest. None where there is nothing to choose from."""
    if len(task.rewards) < 2:
        return None
    weights = dict(zip(task.rewards, task.reward_weights, strict=False))

    def rank(entry: str) -> tuple[bool, bool, float]:
        is_about_form = any(word in entry.rpartition(":")[2].lower() for word in _ABOUT_FORM)
        return entry in ANSWER_REWARDS, not is_about_form, weights.get(entry, 1.0)

    return max(task.rewards, key=rank)
