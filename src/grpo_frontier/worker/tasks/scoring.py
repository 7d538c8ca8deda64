"""Calling reward functions as TRL does, and checking what they return."""

import asyncio
import copy
import functools
import inspect
import math
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from types import ModuleType
from typing import Any

from grpo_frontier import rewards
from grpo_frontier.errors import BadInput, is_out_of_memory
from grpo_frontier.spec import RunSpec
from grpo_frontier.spec.task import ANSWER_REWARDS, BUILT_IN_REWARDS
from grpo_frontier.worker.tasks.data.examples import REFERENCE, reference_of
from grpo_frontier.worker.tasks.data.readers.columns import fold
from grpo_frontier.worker.tasks.data.readers.record import shown
from grpo_frontier.worker.tasks.user_rewards import describe, import_reward
from grpo_frontier.worker.types import Completion, Prompt, Scores

_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids")
_TRL_LOGGERS = ("log_metric", "log_extra")  # a function may ask for these; they record nothing
_NUMBER_TYPES: Any = int | float | Decimal | Fraction
_LARGEST = 1e18  # its square, in a group's variance, still fits float32


@dataclass(frozen=True)
class _Reward:
    entry: str  # as task.rewards gives it
    function: Callable[..., Any]
    weight: float

    @functools.cached_property
    def parameters(self) -> list[inspect.Parameter]:
        try:
            return list(inspect.signature(self.function).parameters.values())
        except ValueError:  # compiled functions may not tell
            return [inspect.Parameter("keywords", inspect.Parameter.VAR_KEYWORD)]


class Scorer:
    def __init__(self, spec: RunSpec) -> None:
        task = spec.task
        self._require_finished = task.require_finished
        self._lengths = {
            "max_new_tokens": spec.rollout.max_new_tokens,
            "free_tokens": task.free_tokens,
        }
        self._columns: list[str] = []
        self._loop: asyncio.AbstractEventLoop | None = None

        files: dict[Path, ModuleType] = {}
        names = [entry.rpartition(":")[2] for entry in task.rewards]
        weights = task.reward_weights or [1.0] * len(names)
        self._rewards: dict[str, _Reward] = {}
        for i, (entry, name, weight) in enumerate(zip(task.rewards, names, weights, strict=True)):
            built_in = entry in BUILT_IN_REWARDS
            function = getattr(rewards, entry) if built_in else import_reward(entry, files)
            unique = name if built_in or names.count(name) == 1 else f"{name}_{i + 1}"
            self._rewards[unique] = _Reward(entry, function, weight)

    def expect(self, columns: Collection[str]) -> None:
        """Take the data's column names, and refuse a function that needs another."""
        self._columns = sorted(set(columns) - {REFERENCE, *_ALWAYS_GIVEN})
        given = [*_ALWAYS_GIVEN, *self._columns]
        known = {fold(name) for name in (*given, *_TRL_LOGGERS)}
        for reward in self._rewards.values():
            for item in [] if reward.entry in BUILT_IN_REWARDS else reward.parameters:
                variadic = item.kind in (item.VAR_POSITIONAL, item.VAR_KEYWORD)
                if not variadic and item.default is item.empty and fold(item.name) not in known:
                    raise BadInput(
                        f"The reward {reward.entry} needs the argument {item.name}, but is given "
                        f"only {', '.join(map(shown, given))}. Rename it, or add such a column."
                    )

    def score(self, prompts: Sequence[Prompt], completions: Sequence[Completion]) -> Scores:
        parts = {}
        for name, reward in self._rewards.items():
            call = self._built_in if reward.entry in BUILT_IN_REWARDS else self._users
            parts[name] = call(reward, prompts, completions) if completions else []
        weights = [reward.weight for reward in self._rewards.values()]
        total = []
        for values in zip(*parts.values(), strict=True):
            terms = [w * v for w, v in zip(weights, values, strict=True) if v is not None]
            total.append(math.fsum(terms) if terms else None)
        return Scores(total, parts)

    def _built_in(
        self, reward: _Reward, prompts: Sequence[Prompt], completions: Sequence[Completion]
    ) -> list[float | None]:
        blank = self._require_finished and reward.entry in ANSWER_REWARDS
        return list(
            reward.function(
                completions=["" if blank and c.truncated else c.text for c in completions],
                completion_ids=[completion.ids for completion in completions],
                answer=[reference_of(prompt.columns) for prompt in prompts],
                **self._lengths,
            )
        )

    def _users(
        self, reward: _Reward, prompts: Sequence[Prompt], completions: Sequence[Completion]
    ) -> list[float | None]:
        keywords = {name: [p.columns.get(name) for p in prompts] for name in self._columns}
        keywords["prompts"] = [prompt.content for prompt in prompts]
        keywords["completion_ids"] = [completion.ids for completion in completions]
        keywords["completions"] = [
            c.text if isinstance(p.content, str) else [{"role": "assistant", "content": c.text}]
            for p, c in zip(prompts, completions, strict=True)
        ]
        # Copies, so that a function that edits its arguments changes no one else's.
        arguments = _matched(copy.deepcopy(keywords), reward.parameters)
        try:
            result = reward.function(**arguments)
            if inspect.isawaitable(result):
                result = self._event_loop().run_until_complete(result)
        except (Exception, SystemExit) as error:
            if is_out_of_memory(error):
                raise
            raise BadInput(
                f"The reward {reward.entry} raised {describe(error)}. "
                "Fix it; `grpo-frontier preview` calls it without loading a model."
            ) from error
        return _checked(result, reward.entry, len(completions))

    def _event_loop(self) -> asyncio.AbstractEventLoop:
        """One for the run: a client that an async function keeps is bound to its first loop."""
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            weakref.finalize(self, self._loop.close)
        return self._loop


def _matched(keywords: dict[str, Any], parameters: list[inspect.Parameter]) -> dict[str, Any]:
    """What a function takes. A column `Ground Truth` fills a parameter `ground_truth`."""
    takes_all = any(item.kind is item.VAR_KEYWORD for item in parameters)
    arguments = dict(keywords) if takes_all else {}
    folded = {fold(name): value for name, value in keywords.items()}
    for item in parameters:
        if item.kind in (item.VAR_POSITIONAL, item.VAR_KEYWORD):
            continue
        if fold(item.name) in folded:
            arguments[item.name] = keywords.get(item.name, folded[fold(item.name)])
        elif item.name in _TRL_LOGGERS:
            arguments[item.name] = lambda *_, **__: None
    return arguments


def _checked(result: Any, entry: str, count: int) -> list[float | None]:
    rule = "It must return a list with one number, or None, for each completion."
    result = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(result, list | tuple):
        kind = type(result).__name__
        raise BadInput(f"The reward {entry} returned {shown(result)}, of type {kind}. {rule}")
    if len(result) != count:
        raise BadInput(
            f"The reward {entry} returned {len(result)} values for {count} completions. {rule}"
        )
    values: list[float | None] = []
    for place, item in enumerate(result, 1):
        value = item.tolist() if hasattr(item, "tolist") else item  # NumPy's and torch's scalars
        if value is None or value != value:  # NaN, like None, is no verdict
            values.append(None)
        elif isinstance(value, _NUMBER_TYPES) and abs(value) <= _LARGEST:
            values.append(float(value))
        else:
            raise BadInput(
                f"The reward {entry} returned {shown(value)}, of type {type(value).__name__}, for "
                f"completion {place}. {rule} Numbers must lie within ±{_LARGEST:.0e}."
            )
    return values
