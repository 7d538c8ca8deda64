"""A task over a fixed set of rows: what is left out, what is held out, and in which order."""

import hashlib
import random
import sys
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from grpo_frontier.errors import BadInput
from grpo_frontier.spec import RunSpec, limits
from grpo_frontier.worker.tasks.data.conflicts import refuse_conflicts
from grpo_frontier.worker.tasks.data.examples import BadRow, BadRows, Example, Examples
from grpo_frontier.worker.tasks.data.store import PromptStore
from grpo_frontier.worker.tasks.data.tokenize import PromptEncoder
from grpo_frontier.worker.tasks.scoring import Scorer
from grpo_frontier.worker.tasks.tools.episodes import ToolEpisodes, ToolUse
from grpo_frontier.worker.types import Completion, Prompt, Scores

_CHUNK_ROWS, _CHUNK_CHARACTERS = 256, 1 << 16  # encoded at once
_RESET_TOKENS = 1024  # for what an environment adds to the longest prompt, where no limit is set


class DatasetTask:
    fixed_length = False

    def __init__(
        self,
        spec: RunSpec,
        examples: Examples,
        encoder: PromptEncoder,
        scorer: Scorer,
        in_bytes: str,
        tools: ToolUse | None,
        context: int | None,
    ) -> None:
        """`context`: how many positions the model has, if that is known."""
        self._spec = spec.task
        self._seed, self._trains = spec.seed, not spec.eval.only
        self._scorer = scorer
        self._in_bytes, self._tools = in_bytes, tools
        self._too_long = 0
        self._context, self._new_tokens = context, spec.rollout.max_new_tokens
        # The most tokens that a prompt may have, or None for any number.
        self.limit = spec.task.max_prompt_tokens or (context and max(context - self._new_tokens, 1))
        self.notices = examples.notices

        # The small held-out file goes first, so that a fault in it is found at once.
        given = None
        if examples.held_out is not None and spec.task.evaluates:
            given = self._encode(examples.held_out, encoder, "held-out")
        self._store = self._encode(examples.train, encoder, "training")
        self._stores = [self._store] if given is None else [self._store, given]
        self.notices += encoder.notices
        if spec.task.join_columns and spec.task.reads_rows:
            refuse_conflicts(self._stores, spec.task)
        scorer.expect(set().union(*(store.column_names for store in self._stores)))

        source = self._stores[-1]
        chosen = self._carve() if given is None else self._to_score(given)
        limits.check_held_out(len(chosen), spec.eval.draws)
        self.held_out = [source[index] for index in chosen]
        self._rows = self._without({source.keys[index] for index in chosen}, given is None)
        self._epoch: tuple[int, Sequence[int]] = (-1, ())

        self.longest_prompt = max(self.lengths())
        if tools and spec.task.environment:  # whose `reset` may fill a prompt up to the limit
            room = min(self.longest_prompt + _RESET_TOKENS, self.limit or sys.maxsize)
            self.longest_prompt = tools.prompt_room = spec.task.max_prompt_tokens or room
        digest = hashlib.sha256(b"".join(store.digest() for store in self._stores))
        self.facts: Mapping[str, Any] = {
            "task.rows": sum(map(len, self._stores)) + self._too_long,
            "task.train_rows": len(self._rows),
            "task.eval_rows": len(self.held_out),
            "task.too_long_rows": self._too_long,
            "task.longest_prompt": self.longest_prompt,
            "task.data_hash": digest.hexdigest()[:12],
            **encoder.facts,
            **(tools.facts if tools else {}),
        }

    def prompts(self, cursor: int, count: int) -> list[Prompt]:
        places = (divmod(i, len(self._rows)) for i in range(cursor, cursor + count))
        return [self._store[self._order(epoch)[place]] for epoch, place in places]

    def begin(self, prompts: Sequence[Prompt], seeds: Sequence[str]) -> ToolEpisodes:
        assert self._tools
        return self._tools.begin(prompts, seeds)

    def score(
        self,
        prompts: Sequence[Prompt],
        completions: Sequence[Completion],
        steps_done: int = 0,
        environments: Sequence[Any] = (),
    ) -> Scores:
        rows = max(len(self._rows), 1)
        return self._scorer.score(prompts, completions, steps_done, rows, environments)

    def rows(self) -> Iterator[tuple[Prompt, str]]:
        """Every row that fits, with its place: the training data's, then any held-out data's."""
        for store in self._stores:
            yield from (store.row(index) for index in range(len(store)))

    def lengths(self) -> Iterator[int]:
        """Tokens in each training and held-out prompt."""
        yield from (self._store.lengths[index] for index in self._rows)
        yield from (len(prompt.ids) for prompt in self.held_out)

    def _order(self, epoch: int) -> Sequence[int]:
        if self._epoch[0] != epoch:
            order = self._rows[:]
            random.Random(f"{self._seed}/{epoch}").shuffle(order)
            self._epoch = (epoch, order)
        return self._epoch[1]

    def _encode(
        self, examples: Iterable[Example], encoder: PromptEncoder, kind: str
    ) -> PromptStore:
        store, limit = PromptStore(), self.limit or sys.maxsize
        count, longest, first = 0, 0, ""
        bad = BadRows(self._spec.skip_bad_rows)
        for chunk in _chunks(examples):
            fitting = []
            for example, prompt in zip(chunk, encoder.encode(chunk), strict=True):
                if isinstance(prompt, BadRow):
                    bad.add(str(prompt))
                elif len(prompt.ids) <= limit:
                    fitting.append((example, prompt))
                else:
                    count, longest = count + 1, max(longest, len(prompt.ids))
                    first = first or example.where
            store.extend(fitting)
        over, fix = f"task.max_prompt_tokens={limit}", f"Set task.max_prompt_tokens={longest}"
        if self._spec.max_prompt_tokens is None:
            over = (
                f"the {limit:,} tokens that rollout.max_new_tokens={self._new_tokens} leaves of "
                f"the model's context of {self._context}"
            )
            fix = f"A context of {longest + self._new_tokens} is needed"
        fix = f"{fix} to keep them all. {self._in_bytes}".strip()
        if not store and not count:
            raise bad.none_left(f"The {kind} data")
        self.notices += bad.notices(len(store) + count)
        if not store:
            raise BadInput(f"Every {kind} prompt is over {over}. {fix}")
        if count:
            self._too_long += count
            self.notices.append(
                f"Left out {count:,} of {count + len(store):,} {kind} rows: their prompts are over "
                f"{over} (the first: {first}). {fix}"
            )
        return store

    def _carve(self) -> list[int]:
        """The rows with the smallest keys: the same for any seed and any order of the file."""
        wanted = self._spec.eval_size or 0
        _, firsts = np.unique(np.asarray(self._store.keys), return_index=True)
        count = min(wanted, len(firsts) // 2)
        if count < wanted:
            self.notices.append(
                f"Held out {count} prompts, not task.eval_size={wanted}: at most half of the "
                "distinct prompts are. Give task.eval_path, or lower task.eval_size."
            )
        return list(map(int, firsts[:count]))

    def _to_score(self, store: PromptStore) -> list[int]:
        if self._spec.eval_size is None:
            return list(range(len(store)))
        first: dict[int, int] = {}
        for index, key in enumerate(store.keys):
            if len(first) < self._spec.eval_size:
                first.setdefault(key, index)
        if len(first) < len(store):
            self.notices.append(
                f"Evaluating on the first {len(first):,} distinct prompts of {len(store):,} "
                f"held-out rows (task.eval_size={self._spec.eval_size})."
            )
        return list(first.values())

    def _without(self, held_out: set[int], carved: bool) -> "array[int]":
        rows = array("I", (i for i, key in enumerate(self._store.keys) if key not in held_out))
        if not self._trains:
            return rows
        if not rows:
            raise BadInput(
                "Every training prompt is also a held-out prompt. "
                "Give other held-out data, or set task.eval_size=0."
            )
        if repeats := len(self._store) - len(rows) - (len(held_out) if carved else 0):
            self.notices.append(
                f"Left out {repeats:,} training rows that repeat a held-out prompt."
            )
        return rows


def _chunks(examples: Iterable[Example]) -> Iterator[list[Example]]:
    chunk, size = [], 0
    for example in examples:
        chunk.append(example)
        if (size := size + example.size) > _CHUNK_CHARACTERS or len(chunk) == _CHUNK_ROWS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
