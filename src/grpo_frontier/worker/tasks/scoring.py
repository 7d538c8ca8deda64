"""A run's reward functions: what each is given, and the weighted sum of what they return."""

import asyncio
import inspect
import math
import os
import weakref
from collections.abc import Collection, Coroutine, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from grpo_frontier import rewards
from grpo_frontier.errors import BadInput
from grpo_frontier.rewards.answers import closed_part
from grpo_frontier.rewards.cells import structured
from grpo_frontier.rewards.functions import opens_thought
from grpo_frontier.spec import RunSpec
from grpo_frontier.spec.main_reward import judges, main_reward
from grpo_frontier.spec.objects import by_name
from grpo_frontier.spec.task import ANSWER_REWARDS, BUILT_IN_REWARDS, GYM
from grpo_frontier.worker.tasks.data.cells import lookup
from grpo_frontier.worker.tasks.data.examples import REFERENCE, Content, reference_of
from grpo_frontier.worker.tasks.data.readers.columns import answer_names
from grpo_frontier.worker.tasks.gym import gym_rewards
from grpo_frontier.worker.tasks.reward_calls import (
    ENVIRONMENTS,
    VERL,
    Batch,
    UserReward,
    Values,
    checked_number,
    side_by_side,
)
from grpo_frontier.worker.tasks.reward_log import RewardLog
from grpo_frontier.worker.tasks.tools.environments import Instance
from grpo_frontier.worker.tasks.tools.toolbox import Toolbox
from grpo_frontier.worker.tasks.user_rewards import import_function
from grpo_frontier.worker.types import Completion, Prompt, Scores

_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids")
_PROMPT_END = 16  # tokens that hold a last `<think>`, even if each is a byte


def begins_in_thought(prompt: Prompt, tokenizer: Any) -> bool:
    """Whether the row or the chat template has opened `<think>` for the model."""
    return opens_thought(prompt.content) or opens_thought(
        tokenizer.decode(prompt.ids[-_PROMPT_END:])
    )


class Scorer:
    def __init__(
        self, spec: RunSpec, tokenizer: Any, files: dict[Path, ModuleType], toolbox: Toolbox | None
    ) -> None:
        self._spec, self._tokenizer, self._toolbox = spec, tokenizer, toolbox
        self._environments = toolbox.environments if toolbox else None
        self._columns: list[str] = []
        self._loop: asyncio.AbstractEventLoop | None = None

        names = [entry.rpartition(":")[2] for entry in spec.task.rewards]
        self._weights = spec.task.reward_weights or [1.0] * len(names)
        self._names: list[str] = []
        self._users: dict[str, UserReward] = {}
        for i, (entry, name) in enumerate(zip(spec.task.rewards, names, strict=True)):
            if entry not in BUILT_IN_REWARDS:
                name = name if names.count(name) == 1 else f"{name}_{i + 1}"
                self._users[name] = UserReward(entry, import_function("reward", entry, files))
            self._names.append(name)
        for name in self._environments.reward_names if self._environments else ():
            if name in self._names:
                raise BadInput(f"A reward and an environment are both called {name}. Rename one.")
            self._weights = [*self._weights, 1.0]
        self._judges = self._judge_names()

    def _judge_names(self) -> tuple[str, ...]:
        task = self._spec.task
        names = {entry: [name] for entry, name in zip(task.rewards, self._names, strict=True)}
        if self._environments and task.environment:
            names[task.environment] = self._environments.reward_names
        main = [entry for entry in names if by_name(entry) == task.main_reward]
        if main and not names[main[0]] and task.main_reward != main_reward(task):
            raise BadInput(
                f"task.main_reward={task.main_reward} has no method get_reward. Add one, or name "
                "one of task.rewards."
            )
        entries = dict.fromkeys([*main, *judges(task)])
        return tuple(name for entry in entries for name in names[entry])

    def expect(self, columns: Collection[str]) -> None:
        """Take the data's column names, and refuse a function that needs another."""
        self._columns = sorted(set(columns) - {REFERENCE, *_ALWAYS_GIVEN})
        live = [ENVIRONMENTS] if self._environments else []
        for reward in self._users.values():
            reward.expect([*_ALWAYS_GIVEN, *live, *self._columns])

    def score(
        self,
        prompts: Sequence[Prompt],
        completions: Sequence[Completion],
        steps_done: int,
        train_rows: int,
        instances: Sequence[Instance] = (),
    ) -> Scores:
        if not completions:
            return Scores([], {name: [] for name in self._names})
        logs = {name: RewardLog() for name in self._users}
        users = {}
        if self._users:
            state = self._trainer_state(steps_done, train_rows)
            users = self._call_users(self._batch(prompts, completions, state, instances), logs)
        parts = {
            name: users[name] if name in users else self._built_in(name, prompts, completions)
            for name in self._names
        }
        if self._environments:
            for name, given in self._environments.rewards(instances).items():
                parts[name] = [
                    checked_number(f"{name}.get_reward", value, place, "It must return a number.")
                    for place, value in enumerate(given, 1)
                ]
        total = []
        for values in zip(*parts.values(), strict=True):
            terms = [w * v for w, v in zip(self._weights, values, strict=True) if v is not None]
            total.append(math.fsum(terms) if terms else None)
        logged: dict[str, list[float]] = {}
        extra: dict[str, list[Any]] = {}
        for name, log in logs.items():
            for metric, numbers in log.metrics.items():
                logged.setdefault(metric, []).extend(numbers)
            for column, items in log.columns.items():
                extra[f"{name}/{column}" if column in extra else column] = items
        return Scores(total, parts, logged, extra, self._judges)

    def _built_in(
        self, name: str, prompts: Sequence[Prompt], completions: Sequence[Completion]
    ) -> Values:
        texts = [self._counted(c) if name in ANSWER_REWARDS else c.text for c in completions]
        if name == GYM:
            return gym_rewards(self._spec.task, texts, [prompt.columns for prompt in prompts])
        return list(
            getattr(rewards, name)(
                prompts=[
                    "<think>" if begins_in_thought(p, self._tokenizer) else "" for p in prompts
                ],
                completions=texts,
                completion_ids=[completion.ids for completion in completions],
                answer=[reference_of(prompt.columns) for prompt in prompts],
                max_new_tokens=self._spec.rollout.max_new_tokens,
                free_tokens=self._spec.task.free_tokens,
            )
        )

    def _counted(self, completion: Completion) -> str:
        """The text to read an answer from. A cut-off completion's last number is no answer."""
        require_finished = self._spec.task.require_finished
        if not completion.truncated or require_finished is False:
            return completion.text
        return "" if require_finished else closed_part(completion.text)

    def _call_users(self, batch: Batch, logs: Mapping[str, RewardLog]) -> dict[str, Values]:
        started = [(reward, reward.call(batch, logs[name])) for name, reward in self._users.items()]
        if any(inspect.isawaitable(result) for _, results in started for result in results):
            self._wait_for(side_by_side(started))
        count = len(batch.columns["completions"])
        return {
            name: reward.values(results, count, logs[name])
            for name, (reward, results) in zip(self._users, started, strict=True)
        }

    def _batch(
        self,
        prompts: Sequence[Prompt],
        completions: Sequence[Completion],
        state: Any,
        instances: Sequence[Instance],
    ) -> Batch:
        columns = {name: [p.columns.get(name) for p in prompts] for name in self._columns}
        columns["prompts"] = [prompt.content for prompt in prompts]
        columns["completion_ids"] = [completion.ids for completion in completions]
        columns["completions"] = list(map(_as_trl_gives_it, prompts, completions))
        answers = (*answer_names(self._spec.task), "answer")
        verl = (
            [_cell(prompt.columns, "data_source") for prompt in prompts],
            list(map(_all_turns, completions)),
            [_cell(prompt.columns, *answers) for prompt in prompts],
            [structured(_cell(prompt.columns, "extra_info")) or {} for prompt in prompts],
        )
        environments = [instance.environment for instance in instances]
        return Batch(columns, dict(zip(VERL, verl, strict=True)), state, environments)

    def _trainer_state(self, steps_done: int, train_rows: int) -> Any:
        from transformers import TrainerState  # loads accelerate, which built-in rewards can spare

        train = self._spec.train
        steps, steps_per_epoch = train.steps_over(train_rows), train_rows / train.prompts
        return TrainerState(
            global_step=steps_done,
            max_steps=steps,
            epoch=steps_done / steps_per_epoch,
            num_train_epochs=math.ceil(train.epochs or steps / steps_per_epoch),
            logging_steps=1,
            is_local_process_zero=os.environ.get("LOCAL_RANK", "0") == "0",
            is_world_process_zero=os.environ.get("RANK", "0") == "0",
        )

    def _wait_for(self, work: Coroutine[Any, Any, None]) -> None:
        """On one loop for the run: a client that async code keeps is bound to its first loop."""
        if self._toolbox:
            if error := self._toolbox.loop.start(work).result().error:
                raise error
            return
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            weakref.finalize(self, self._loop.close)
        self._loop.run_until_complete(work)


def _as_trl_gives_it(prompt: Prompt, completion: Completion) -> Content:
    if completion.conversation:
        return completion.conversation.messages
    if isinstance(prompt.content, str):
        return completion.text
    return [{"role": "assistant", "content": completion.text}]


def _all_turns(completion: Completion) -> str:
    if completion.conversation:
        return "\n".join(turn["content"] for turn in completion.conversation.turns)
    return completion.text


def _cell(columns: Mapping[str, Any], *names: str) -> Any:
    """The value under the first of these folded names. A dot steps into a nested value."""
    values = (lookup(columns, name, None) for name in names)
    return next((value for value in values if value is not None), None)
