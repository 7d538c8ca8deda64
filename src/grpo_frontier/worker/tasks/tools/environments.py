"""TRL's environments: an object for each rollout, which is made once and reset for each episode."""

import copy
import inspect
import random
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from grpo_frontier.errors import BadInput, is_out_of_memory
from grpo_frontier.worker.tasks.data.examples import REFERENCE
from grpo_frontier.worker.tasks.tools.functions import as_text
from grpo_frontier.worker.tasks.tools.threads import EventLoop, Job, RolloutThread, side_by_side
from grpo_frontier.worker.tasks.user_rewards import describe
from grpo_frontier.worker.types import Prompt

_COLUMN = "environment"  # of a row, where there are several to choose from


@dataclass(frozen=True)
class Instance:
    """The user's object, and the thread that runs all of its sync code."""

    environment: Any
    thread: RolloutThread

    @property
    def tools(self) -> list[Callable[..., Any]]:
        """Found on the class, since looking through the object would run its properties."""
        methods = inspect.getmembers(type(self.environment), inspect.isfunction)
        return [
            getattr(self.environment, name)
            for name, _ in methods
            if name[0] != "_" and name not in ("reset", "get_reward")
        ]

    @property
    def reward_name(self) -> str | None:
        return type(self.environment).__name__ if hasattr(self.environment, "get_reward") else None


class Environments:
    def __init__(self, entry: str, found: Any, loop: EventLoop, at_once: int) -> None:
        """`found` makes an environment when it is called, or maps names to such factories."""
        self._entry, self._loop, self._at_once = entry, loop, at_once
        self._factories = dict(found) if isinstance(found, Mapping) else {None: found}
        if not self._factories or not all(map(callable, self._factories.values())):
            raise BadInput(
                f"task.environment names {entry}, which is of type {type(found).__name__}. Name a "
                "class, a function that makes an environment, or a mapping of names to those."
            )
        self.examples = {kind: self._make(kind) for kind in self._factories}
        self._pools = {kind: [instance] for kind, instance in self.examples.items()}
        names = (instance.reward_name for instance in self.examples.values())
        self.reward_names = [name for name in dict.fromkeys(names) if name]

    def kind_of(self, columns: Mapping[str, Any], where: str = "A row") -> Any:
        if None in self._factories:
            return None
        if not isinstance(kind := columns.get(_COLUMN), str) or kind not in self._factories:
            raise BadInput(
                f"{where}: the column {_COLUMN} must be one of "
                f"{', '.join(map(str, self._factories))}, as in {self._entry}, not {kind!r}."
            )
        return kind

    def take(self, prompts: Sequence[Prompt]) -> list[Instance]:
        """An object for each prompt. One whose call timed out may still be busy, and is dropped."""
        for pool in self._pools.values():
            pool[:] = [instance for instance in pool if not instance.thread.was_abandoned]
        taken, counts = [], Counter[Any]()
        for kind in (self.kind_of(prompt.columns) for prompt in prompts):
            if counts[kind] == len(self._pools[kind]):
                self._pools[kind].append(self._make(kind))
            taken.append(self._pools[kind][counts[kind]])
            counts[kind] += 1
        return taken

    def reset(
        self, instances: Sequence[Instance], prompts: Sequence[Prompt], seeds: Sequence[str]
    ) -> list[str]:
        """What each adds to its prompt. Sync ones take turns, as they share the seeded streams."""
        resets = [instance.environment.reset for instance in instances]
        jobs = list(map(_seeded_reset, resets, map(self._row, prompts), seeds))
        is_async = all(map(inspect.iscoroutinefunction, resets))
        at_once = self._at_once if is_async else min(1, self._at_once)
        values = self._run("reset", [instance.thread for instance in instances], jobs, at_once)
        try:
            return ["" if value is None else as_text(value) for value in values]
        except TypeError as error:
            raise BadInput(f"The reset of the environment {self._entry}: {error}.") from None

    def rewards(self, instances: Sequence[Instance]) -> dict[str, list[Any]]:
        """By class: what `get_reward` returns, and None for the rollouts of other classes."""
        jobs = [getattr(one.environment, "get_reward", lambda: None) for one in instances]
        values = self._run("get_reward", [one.thread for one in instances], jobs, self._at_once)
        return {
            name: [
                v if i.reward_name == name else None for i, v in zip(instances, values, strict=True)
            ]
            for name in self.reward_names
        }

    def _row(self, prompt: Prompt) -> dict[str, Any]:
        hidden = {REFERENCE} if None in self._factories else {REFERENCE, _COLUMN}
        row = {**prompt.columns, "prompt": prompt.content}
        return {name: value for name, value in row.items() if name not in hidden}

    def _make(self, kind: Any) -> Instance:
        thread = RolloutThread(self._loop, lasts=True)
        (environment,) = self._run("constructor", [thread], [self._factories[kind]], self._at_once)
        if not callable(getattr(environment, "reset", None)):
            raise BadInput(
                f"The environment {self._entry} has no method reset. Add one that takes the "
                "row's columns as keywords, and returns text for the prompt or None."
            )
        return Instance(environment, thread)

    def _run(
        self, what: str, threads: list[RolloutThread], jobs: Sequence[Job], at_once: int
    ) -> list[Any]:
        """A failure stops the run, as a reward's does, unless a call that timed out may be why."""
        work = [(thread, [job]) for thread, job in zip(threads, jobs, strict=True)]
        results = [result for (result,) in side_by_side(work, at_once)]
        for thread, result in zip(threads, results, strict=True):
            if not (error := result.error) or thread.was_abandoned:
                continue
            if is_out_of_memory(error):
                raise error
            raise BadInput(
                f"The {what} of the environment {self._entry} raised {describe(error)}. Fix it; "
                "`grpo-frontier preview` calls it without loading a model. Code that needs the "
                "main thread needs rollout.tool_concurrency=0."
            ) from error
        return [result.value for result in results]


def _seeded_reset(reset: Callable[..., Any], row: dict[str, Any], seed: str) -> Job:
    """A group's members then draw the same problem, and so does a resumed run."""
    parameters = inspect.signature(reset).parameters
    if not any(item.kind is item.VAR_KEYWORD for item in parameters.values()):
        row = {name: value for name, value in row.items() if name in parameters}

    def seeded() -> Any:
        random.seed(seed)
        np.random.seed(zlib.crc32(seed.encode()))
        return reset(**copy.deepcopy(row))

    async def on_the_loop() -> Any:
        return await seeded()

    return on_the_loop if inspect.iscoroutinefunction(reset) else seeded
