"""The worst case for memory and time, identical for every setting compared."""

import itertools
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from grpo_frontier.spec import RunSpec, sizing
from grpo_frontier.worker.tasks.types import Turn
from grpo_frontier.worker.types import Completion, Prompt, Scores


@dataclass(frozen=True)
class _FullTurns:
    """Every token is sampled, since a tool's output would cost less: the head never sees it."""

    prompts: Sequence[Prompt]
    lengths: Sequence[int]
    environments: Sequence[Any] = ()

    def allowance(self, number: int, tokens_left: int) -> int:
        return self.lengths[number - 1]

    def reply(self, number: int, turns: Sequence[Turn]) -> list[list[int] | None]:
        return [[] if turn.tokens_left else None for turn in turns]

    def finish(self, episode: int, joined: Completion) -> Completion:
        return joined


class SyntheticTask:
    """Random prompts of the maximum length, and random rewards that ignore the completion."""

    fixed_length = True

    def __init__(self, spec: RunSpec, tokenizer: Any, notices: list[str]) -> None:
        self.notices = notices
        special = set(tokenizer.all_special_ids)
        self._ids = [i for i in range(tokenizer.vocab_size) if i not in special]
        self._tokenizer = tokenizer
        self._seed = spec.seed
        self._turns, self._distinct = (
            sizing.synthetic_turns(spec.rollout),
            spec.task.distinct_prompts,
        )
        self._per_step, self._group_size = spec.train.prompts, spec.train.group_size
        assert spec.task.max_prompt_tokens is not None
        assert spec.task.eval_size is not None
        self.longest_prompt = spec.task.max_prompt_tokens
        self.held_out = [self._prompt("held out", index) for index in range(spec.task.eval_size)]
        self.facts: Mapping[str, Any] = {
            "task.eval_rows": len(self.held_out),
            "task.data_hash": "synthetic",
        }

    def prompts(self, cursor: int, count: int) -> list[Prompt]:
        places = (divmod(i, self._per_step) for i in range(cursor, cursor + count))
        return [self._prompt(f"{self._seed}/{step + 1}", index) for step, index in places]

    def begin(self, prompts: Sequence[Prompt], seeds: Sequence[str]) -> _FullTurns:
        if self._distinct:
            prompts = [
                replace(self._prompt("episode", index), columns=prompt.columns)
                for index, prompt in enumerate(prompts)
            ]
        return _FullTurns(prompts, self._turns)

    def score(
        self,
        prompts: Sequence[Prompt],
        completions: Sequence[Completion],
        steps_done: int = 0,
        environments: Sequence[Any] = (),
    ) -> Scores:
        rewards: list[float | None] = []
        for draw, group in itertools.groupby(prompts, lambda prompt: prompt.columns["draw"]):
            for place, _ in enumerate(group):
                rewards.append(random.Random(f"{draw}/{place % self._group_size}").random())
        return Scores(rewards, {"random": list(rewards)})

    def _prompt(self, stream: str, index: int) -> Prompt:
        # Distinct first tokens, as far as the vocabulary has them, leave no prefix to share.
        offset, draw = random.Random(stream).randrange(len(self._ids)), f"{stream}/{index}"
        rest = random.Random(draw).choices(self._ids, k=self.longest_prompt - 1)
        ids = [self._ids[(offset + index) % len(self._ids)], *rest]
        return Prompt(ids, self._tokenizer.decode(ids), {"draw": draw})
