"""Calling a user's reward function as TRL or verl would, and checking what it returns."""

import asyncio
import copy
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any

from grpo_frontier.errors import BadInput, is_out_of_memory
from grpo_frontier.worker.tasks.data.readers.columns import fold
from grpo_frontier.worker.tasks.data.readers.record import shown
from grpo_frontier.worker.tasks.reward_log import RewardLog, plain
from grpo_frontier.worker.tasks.user_rewards import describe

Values = list[float | None]

# verl's names for one completion, and those of its batch reward manager.
VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
ENVIRONMENTS = "environments"
_FOR_THE_BATCH = ("trainer_state", "log_metric", "log_extra")
_NUMBER_TYPES: Any = int | float | Decimal | Fraction
_LARGEST = 1e18  # its square, in a group's variance, still fits float32


@dataclass(frozen=True)
class Batch:
    """What a function may be given."""

    columns: dict[str, list[Any]]  # TRL's keywords, each with one item for each completion
    verl: dict[str, list[Any]]  # the same under verl's names
    trainer_state: Any
    environments: list[Any]  # the objects themselves, which are never copied


class UserReward:
    def __init__(self, entry: str, function: Callable[..., Any]) -> None:
        self.entry, self.function = entry, function  # `entry` is as task.rewards gives it
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except ValueError:  # A compiled function may have no signature.
            parameters = [inspect.Parameter("keywords", inspect.Parameter.VAR_KEYWORD)]
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        starred = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
        self._named = {p.name: p for p in parameters if p.kind not in starred}
        # What follows verl's names: nothing, or `s` for a batch. It is None for TRL's signature.
        suffixes = (suffix for suffix in ("", "s") if f"solution_str{suffix}" in self._named)
        self._verl_suffix = None if "completions" in self._named else next(suffixes, None)

    def expect(self, given: Collection[str]) -> None:
        """Refuse a function that needs an argument which nothing fills."""
        if self._verl_suffix is not None:
            given = [*dict.fromkeys([*(name + self._verl_suffix for name in VERL), *given])]
        known = {fold(name) for name in (*given, *_FOR_THE_BATCH)}
        for name, item in self._named.items():
            if item.default is item.empty and fold(name) not in known:
                raise BadInput(
                    f"The reward {self.entry} needs the argument {name}, but is given "
                    f"only {', '.join(map(shown, given))}. Rename it, or add such a column."
                )

    def call(self, batch: Batch, log: RewardLog) -> list[Any]:
        """The result of each call, which an async function has yet to work out."""
        keywords, suffix = batch.columns, self._verl_suffix
        if suffix is not None:
            wanted = {fold(name) for name in self._named}
            keywords = {name: values for name, values in keywords.items() if fold(name) in wanted}
            keywords |= {name + suffix: values for name, values in batch.verl.items()}
        calls = [keywords]
        if suffix == "":
            rows = zip(*keywords.values(), strict=True)
            calls = [dict(zip(keywords, row, strict=True)) for row in rows]
        hooks = (batch.trainer_state, log.log_metric, log.log_extra)
        shared = dict(zip(_FOR_THE_BATCH, hooks, strict=True))
        shared |= {ENVIRONMENTS: batch.environments} if batch.environments else {}
        if suffix is not None:  # verl passes none of these, so they go only where they are named.
            shared = {name: value for name, value in shared.items() if name in self._named}
        with self.explaining():
            # Copies, so that a function that edits its arguments changes no one else's.
            return [
                self.function(**copy.deepcopy(self._matched(one)) | self._matched(shared))
                for one in calls
            ]

    def values(self, results: list[Any], count: int, log: RewardLog) -> Values:
        """One for each completion. What verl's mapping holds beside `score` is logged."""
        rule = "It must return a list with one number, or None, for each completion."
        if self._verl_suffix == "":
            rule, items = "It must return a number, or a mapping with one under `score`.", results
        elif not isinstance(items := plain(results[0]), list | tuple):
            kind = type(items).__name__
            raise BadInput(
                f"The reward {self.entry} returned {shown(items)}, of type {kind}. {rule}"
            )
        if len(items) != count:
            raise BadInput(
                f"The reward {self.entry} returned {len(items)} values for {count} completions. "
                f"{rule}"
            )
        if self._verl_suffix is not None:
            scored = [x if isinstance(x, Mapping) and "score" in x else {"score": x} for x in items]
            items = [one["score"] for one in scored]
            log.log_rows([{k: v for k, v in one.items() if k != "score"} for one in scored])
        for column, values in log.columns.items():
            if len(values) != count:
                raise BadInput(
                    f"The reward {self.entry} gave log_extra {len(values)} values of "
                    f"{shown(column)} for {count} completions. Give one for each."
                )
        return [checked_number(self.entry, x, place, rule) for place, x in enumerate(items, 1)]

    def _matched(self, keywords: dict[str, Any]) -> dict[str, Any]:
        """Those that the function takes. A column `Ground Truth` fills `ground_truth`."""
        arguments = dict(keywords) if self._takes_all else {}
        folded = {fold(name): value for name, value in keywords.items()}
        for name in self._named:
            if fold(name) in folded:
                arguments[name] = keywords.get(name, folded[fold(name)])
        return arguments

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            if is_out_of_memory(error):
                raise
            raise BadInput(
                f"The reward {self.entry} raised {describe(error)}. "
                "Fix it; `grpo-frontier preview` calls it without loading a model."
            ) from error


def checked_number(reward: str, value: Any, place: int, rule: str) -> float | None:
    value = plain(value)
    if value is None or value != value:  # NaN, like None, is no verdict
        return None
    if isinstance(value, _NUMBER_TYPES) and abs(value) <= _LARGEST:
        return float(value)
    raise BadInput(
        f"The reward {reward} returned {shown(value)}, of type {type(value).__name__}, for "
        f"completion {place}. {rule} Numbers must lie within ±{_LARGEST:.0e}."
    )


async def side_by_side(started: list[tuple[UserReward, list[Any]]]) -> None:
    """Replace each awaitable by its result. The first failure cancels the others."""

    async def fill(reward: UserReward, results: list[Any], place: int) -> None:
        with reward.explaining():
            results[place] = await results[place]

    try:
        async with asyncio.TaskGroup() as group:
            for reward, results in started:
                for place, result in enumerate(results):
                    if inspect.isawaitable(result):
                        group.create_task(fill(reward, results, place))
    except ExceptionGroup as failures:
        first = failures.exceptions[0]
        raise first from first.__cause__
