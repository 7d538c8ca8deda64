"""Which of several rewards says whether a completion is right."""

import re

from grpo_frontier.spec.objects import by_name
from grpo_frontier.spec.task import ANSWER_REWARDS, TaskSpec

_ABOUT_FORM = re.compile(r"(?<![a-z])(?:format|length)|overlong|penalty", re.IGNORECASE)
_ABOUT_CORRECTNESS = re.compile(r"(?<![a-z])(?:correct|accura)", re.IGNORECASE)


def main_reward(task: TaskSpec) -> str | None:
    """The correctness reward, or the heaviest. None where there is nothing to choose from."""
    return by_name(judges(task)[0]) if len(task.rewards) + bool(task.environment) > 1 else None


def judges(task: TaskSpec) -> list[str]:
    """The entries that may say whether a completion is right, the likeliest first."""
    weights = dict(zip(task.rewards, task.reward_weights, strict=False))
    entries = [*task.rewards, *filter(None, [task.environment])]
    names = {entry: entry.rpartition(":")[2] for entry in entries}

    def rank(entry: str) -> tuple[bool, bool, float]:
        is_named_so = bool(_ABOUT_CORRECTNESS.search(names[entry]))
        return entry in ANSWER_REWARDS, is_named_so, weights.get(entry, 1.0)

    about_content = [entry for entry in entries if not _ABOUT_FORM.search(names[entry])]
    return sorted(about_content or entries, key=rank, reverse=True)
