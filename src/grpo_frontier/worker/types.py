"""A step's rollouts, and their division into micro-batches."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from grpo_frontier.worker.model.prefix_tree import common_prefix
from grpo_frontier.worker.tasks.types import Completion, Prompt, Scores


@dataclass(frozen=True)
class MicroBatch:
    inputs: list[list[int]]  # each prompt and its completion, less the last token
    targets: list[list[int]]  # the completions, predicted from the last tokens of the inputs
    tokens: Tensor  # where those targets lie among all the step's completion tokens

    def size(self, packed: bool) -> int:
        """The tokens that the model or the head gets, whichever are more."""
        computed = len(self.inputs) * max(map(len, self.inputs))
        if packed:
            pairs = itertools.pairwise([[], *sorted(self.inputs)])
            computed = sum(len(row) - common_prefix(before, row) for before, row in pairs)
        return max(computed, len(self.tokens))


@dataclass(frozen=True)
class Rollouts:
    """Sequences, group after group. Per-token tensors are unpadded, in that order, on the CPU."""

    prompts: list[Prompt]  # one for each sequence
    completions: list[Completion]
    scores: Scores
    group_size: int

    @cached_property
    def rewards(self) -> Tensor:
        """[groups, group size], NaN where there is none."""
        known = [torch.nan if reward is None else reward for reward in self.scores.total]
        return torch.tensor(known, dtype=torch.float64).view(-1, self.group_size)

    @cached_property
    def lengths(self) -> Tensor:
        return torch.tensor([len(completion.ids) for completion in self.completions])

    @cached_property
    def truncated(self) -> Tensor:
        return torch.tensor([completion.truncated for completion in self.completions])

    @cached_property
    def sampler_logp(self) -> Tensor:
        return torch.cat([torch.tensor(completion.logps) for completion in self.completions])

    @cached_property
    def sequence_of_token(self) -> Tensor:
        return torch.repeat_interleave(self.lengths)

    def micro_batch(self, sequences: list[int]) -> MicroBatch:
        return MicroBatch(
            [self._inputs[i] for i in sequences],
            [self.completions[i].ids for i in sequences],
            torch.cat([torch.arange(self._starts[i], self._starts[i + 1]) for i in sequences]),
        )

    def micro_batches(
        self, sequences: Iterable[int], budget: int, packed: bool
    ) -> list[MicroBatch]:
        """Neither model nor head gets more than `budget` tokens, but for a lone sequence."""
        inputs = self._inputs
        # Sorted, sequences lie beside those that they share most with, or need least padding for.
        order = sorted(sequences, key=lambda i: inputs[i] if packed else [len(inputs[i])])
        groups: list[list[int]] = []
        computed = scored = 0
        for i in order:
            length, completion = len(inputs[i]), len(self.completions[i].ids)
            if groups and packed:
                computed += length - common_prefix(inputs[groups[-1][-1]], inputs[i])
            elif groups:
                computed = length * (len(groups[-1]) + 1)
            scored += completion
            if not groups or max(computed, scored) > budget:
                groups.append([])
                computed, scored = length, completion
            groups[-1].append(i)
        return [self.micro_batch(group) for group in groups]

    @cached_property
    def _inputs(self) -> list[list[int]]:
        return [p.ids + c.ids[:-1] for p, c in zip(self.prompts, self.completions, strict=True)]

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(self.lengths.tolist())]
