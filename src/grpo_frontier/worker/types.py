"""What the parts of a run hand to each other."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Prompt:
    ids: list[int]  # exactly what the model sees
    content: str | list[dict[str, Any]]  # text or chat messages, as reward functions get it
    columns: Mapping[str, Any] = field(default_factory=dict)  # the row's other columns
    template_arguments: Mapping[str, Any] = field(default_factory=dict)  # the row's own, and tools


@dataclass
class Conversation:
    """The turns of a completion that had tools, and how its calls went."""

    messages: list[dict[str, Any]] = field(default_factory=list)  # parsed, as rewards get them
    turns: list[dict[str, str]] = field(default_factory=list)  # the same, as they were written
    calls: int = 0
    malformed: int = 0
    raised: int = 0
    timed_out: int = 0
    cut: int = 0
    prompt_cut: bool = False  # what an environment's `reset` returned did not fit
    out_of_turns: bool = False  # its last turn made a call, which was not run


@dataclass(frozen=True)
class Completion:
    ids: list[int]  # with the end token, if one was sampled
    logps: list[float]  # of each id, as the sampler computed it
    text: str  # of its last turn
    truncated: bool  # ran into rollout.max_new_tokens
    # False at ids that the policy did not sample. They are attended to, and left out of the loss
    # and the metrics. None means that it sampled them all.
    loss_mask: list[bool] | None = None
    kept_mass: float = 0.0  # what top-k and top-p left to sample from, summed over its tokens
    conversation: Conversation | None = None

    def sampled(self, per_id: Iterable[T]) -> list[T]:
        """Of one value for each id, those that the loss mask keeps."""
        if self.loss_mask is None:
            return list(per_id)
        return [value for value, kept in zip(per_id, self.loss_mask, strict=True) if kept]


@dataclass(frozen=True)
class Scores:
    total: list[float | None]  # the weighted sum; None where no reward function gave a number
    parts: dict[str, list[float | None]]  # by reward function
    logged: dict[str, list[float]] = field(default_factory=dict)  # each call of `log_metric`
    extra: dict[str, list[Any]] = field(default_factory=dict)  # the columns of `log_extra`
    judges: tuple[str, ...] = ()  # the parts that say what is right: task.main_reward, then others

    def select(self, rows: Sequence[int]) -> Self:
        parts, extra = (
            {name: [values[row] for row in rows] for name, values in columns.items()}
            for columns in (self.parts, self.extra)
        )
        return replace(self, total=[self.total[row] for row in rows], parts=parts, extra=extra)

    @classmethod
    def concat(cls, pieces: Sequence[Self]) -> Self:
        sizes = [len(piece.total) for piece in pieces]
        return cls(
            [reward for piece in pieces for reward in piece.total],
            _joined([piece.parts for piece in pieces], sizes),
            _joined([piece.logged for piece in pieces], [0] * len(pieces)),
            _joined([piece.extra for piece in pieces], sizes),
            max((piece.judges for piece in pieces), default=()),  # an idle process has none
        )


def _joined(tables: Sequence[dict[str, list[Any]]], gaps: Sequence[int]) -> dict[str, list[Any]]:
    """Column by column. A table that lacks one gives it as many `None` as its gap says."""
    return {
        name: [
            value
            for table, gap in zip(tables, gaps, strict=True)
            for value in table.get(name, [None] * gap)
        ]
        for name in dict.fromkeys(name for table in tables for name in table)
    }


@dataclass(frozen=True)
class Rollouts:
    """Scored sequences, group after group.

    A per-token tensor has an entry for each sampled token, in that order, unpadded, on the CPU.
    """

    prompts: list[Prompt]  # one for each sequence
    completions: list[Completion]
    scores: Scores
    group_size: int
    chosen_from: "Rollouts | None" = None  # under dynamic sampling, all that the step sampled

    @property
    def all_sampled(self) -> "Rollouts":
        return self.chosen_from or self

    def select(self, groups: Iterable[int]) -> Self:
        """These groups, in the order given. An advantage needs its whole group."""
        size = self.group_size
        rows = [row for group in groups for row in range(group * size, (group + 1) * size)]
        prompts, completions = [self.prompts[i] for i in rows], [self.completions[i] for i in rows]
        return type(self)(prompts, completions, self.scores.select(rows), size)

    @classmethod
    def concat(cls, pieces: Sequence[Self]) -> Self:
        (group_size,) = {piece.group_size for piece in pieces}
        return cls(
            [prompt for piece in pieces for prompt in piece.prompts],
            [completion for piece in pieces for completion in piece.completions],
            Scores.concat([piece.scores for piece in pieces]),
            group_size,
        )

    @cached_property
    def rewards(self) -> Tensor:
        """[groups, group size], NaN where there is none."""
        return self._by_group(self.scores.total)

    @cached_property
    def main_rewards(self) -> Tensor:
        """The same for task.main_reward, unweighted. The next judge takes a group it skips."""
        parts = [self._by_group(self.scores.parts[name]) for name in self.scores.judges]
        main, *others = parts or [self.rewards]
        for other in others:
            main = other.where(main.isnan().all(1, keepdim=True), main)
        return main

    def _by_group(self, values: Sequence[float | None]) -> Tensor:
        known = [torch.nan if value is None else value for value in values]
        return torch.tensor(known, dtype=torch.float64).view(-1, self.group_size)

    @cached_property
    def lengths(self) -> Tensor:
        """The sampled tokens of each sequence."""
        return torch.tensor([len(c.sampled(c.ids)) for c in self.completions], dtype=torch.long)

    @cached_property
    def starts(self) -> list[int]:
        """Where each sequence begins in a per-token tensor, and then where the last one ends."""
        return [0, *itertools.accumulate(self.lengths.tolist())]

    @cached_property
    def truncated(self) -> Tensor:
        return torch.tensor([c.truncated for c in self.completions], dtype=torch.bool)

    @cached_property
    def sampler_logp(self) -> Tensor:
        return torch.tensor([logp for c in self.completions for logp in c.sampled(c.logps)])

    @cached_property
    def sequence_of_token(self) -> Tensor:
        return torch.repeat_interleave(self.lengths)


@dataclass(frozen=True)
class MicroBatch:
    """The sequences of one forward pass."""

    inputs: list[list[int]]  # each prompt and completion, up to its last sampled token
    places: list[list[int]]  # in each of the inputs, the tokens that a sampled one follows
    targets: list[int]  # those sampled tokens
    tokens: Tensor  # where the targets lie in a per-token tensor of their rollouts
    size: int  # the tokens that the model or the head gets at once, whichever are more
    is_split: bool = False  # each layer, and the head, takes it in chunks of that size

    @classmethod
    def of_one_token(cls) -> Self:
        """For a pass that must take place, and whose loss is zero."""
        return cls([[0]], [[0]], [0], torch.zeros(1, dtype=torch.long), size=1)
