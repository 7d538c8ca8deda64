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

    @property
    def split_key(self) -> str:
        return "eval_split" if self.held_out else "split"

    def choose_split(self, name: str, splits: Sequence[str], any_name: bool = False) -> str:
        """The split that was asked for. Held-out rows come from a test or validation split.

        `any_name`: an only split is taken whatever its name, as `data` in {"data": [...]} is.
        """
        if len(splits) == 1 and splits[0] != self.split and (any_name or not self.split):
            return splits[0]
        self.keys_used.add(self.split_key)
        wanted = [self.split] if self.split else _HELD_OUT
        found = [split for usual in wanted for split in splits if usual in (split, split.lower())]
        if not found:
            raise BadInput(
                f"{name} has no {self.split or 'test or validation'} split. Its splits: "
                f"{', '.join(splits)}. Name one with task.{self.split_key}."
            )
        if not self.split:
            self.notices.append(
                f"{name}: evaluating on its {found[0]} split. task.eval_split chooses another."
            )
        return found[0]
