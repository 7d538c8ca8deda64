"""What the readers of a task share, and which split each of them takes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from grpo_frontier.errors import BadInput
from grpo_frontier.spec import TaskSpec

_HELD_OUT = ("test", "validation", "valid", "val", "dev", "eval")  # in order of preference


@dataclass(frozen=True)
class Reading:
    spec: TaskSpec
    prompts: tuple[str, ...]  # folded names of the columns that a prompt may come from
    notices: list[str] = field(default_factory=list)
    keys_used: set[str] = field(default_factory=set)  # of those that only some sources obey
    held_out: bool = False

    @property
    def split(self) -> str | None:
        return self.spec.eval_split if self.held_out else self.spec.split

    def choose_split(self, name: str, splits: Sequence[str]) -> str:
        """The split that was asked for. Held-out rows come from a test or validation split."""
        self.keys_used.add("eval_split" if self.held_out else "split")
        if self.split or len(splits) == 1:
            return self.split or splits[0]
        found = [split for usual in _HELD_OUT for split in splits if split.lower() == usual]
        if not found:
            raise BadInput(
                f"{name} has no test or validation split. Its splits: {', '.join(splits)}. "
                "Name the held-out one with task.eval_split."
            )
        self.notices.append(
            f"{name}: evaluating on its {found[0]} split. task.eval_split chooses another."
        )
        return found[0]
