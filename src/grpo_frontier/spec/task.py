"""The settings that choose prompts and rewards."""

import codecs
from dataclasses import dataclass, fields
from typing import Any

from grpo_frontier.errors import BadInput
from grpo_frontier.spec.fields import setting, suggest
from grpo_frontier.spec.groups import Group, Inert
from grpo_frontier.spec.objects import by_name

GYM = "reasoning_gym"  # a task, and the reward that scores it
# These compare with the row's answer.
ANSWER_REWARDS = ("number", "math", "exact", "characters", "choice", GYM)
BUILT_IN_REWARDS = (*ANSWER_REWARDS, "r1_format", "length_penalty")
BUILT_IN_TOOLS = ("calculator",)

_GENERATED = ("arithmetic", "digits", "numbers", "calculator", "environment", GYM)
_SOURCE_KEYS = {"path", "eval_path", "dataset", "eval_split"}
_READING_KEYS = _SOURCE_KEYS | {
    "subset",
    "split",
    "prompt_column",
    "answer_column",
    "encoding",
    "delimiter",
    "decimal_mark",
    "skip_bad_rows",
    "join_columns",
}
# For each generated task: the prompts that are never trained on, however few are evaluated,
RESERVED = {
    "arithmetic": 64,
    "digits": 624,
    "numbers": 960,
    "calculator": 1024,
    "environment": 8192,
}
# and the most that can be held out.
_MOST_HELD_OUT = RESERVED | {"arithmetic": 200}


@dataclass(frozen=True)
class TaskSpec(Group):
    name: str = setting("arithmetic", choices=(*_GENERATED, "gsm8k", "file", "synthetic"))
    path: str | None = None
    eval_path: str | None = None
    dataset: str | None = None
    subset: str | None = None
    split: str = "train"
    eval_split: str | None = None
    prompt_column: str | None = None
    answer_column: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    decimal_mark: str = setting("auto", choices=("auto", "point", "comma"))
    skip_bad_rows: bool = False
    eval_size: int | None = setting(64, at_least=0)
    max_prompt_tokens: int | None = setting(256, at_least=1)
    prompt_template: str | None = None
    system_prompt: str | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = setting({})
    prompt_format: str = setting("auto", choices=("auto", "chat", "text"))
    rewards: list[str] = setting(["number"])
    reward_weights: list[float] = setting([])
    require_finished: bool | None = True
    free_tokens: int = setting(0, at_least=0)
    tools: list[str] = setting([])
    environment: str | None = None
    distinct_prompts: bool = False
    main_reward: str | None = None
    join_columns: bool = False

    @property
    def evaluates(self) -> bool:
        return self.eval_size != 0

    @property
    def reads_rows(self) -> bool:
        """Whether its prompts come from a file or a dataset, and are not generated."""
        return self.name in ("file", "gsm8k")

    @property
    def has_tools(self) -> bool:
        return bool(self.tools or self.environment)

    @property
    def needs_answers(self) -> bool:
        return any(name in ANSWER_REWARDS for name in self.rewards)

    @property
    def reserves_held_out(self) -> bool:
        """Whether the held-out prompts would stay out of training with `eval_size=0` too."""
        fits = self.eval_size is not None and self.eval_size <= RESERVED.get(self.name, 0)
        return self.name == "synthetic" or fits

    def check(self) -> None:
        self._check_source()
        self._check_rewards()
        self._check_tools()
        if self.eval_size is None and not (self.eval_path or self.eval_split):
            raise BadInput(
                "task.eval_size=null scores all of task.eval_path or task.eval_split, and neither "
                "is set. Give the number of prompts to hold out."
            )
        if self.max_prompt_tokens is None and self.name == "synthetic":
            raise BadInput("With task=synthetic, task.max_prompt_tokens must be a number.")
        most = _MOST_HELD_OUT.get(self.name)
        if most and (self.eval_size or 0) > most:
            raise BadInput(
                f"task.eval_size={self.eval_size} leaves too few prompts to train on. "
                f"With task={self.name} it is at most {most}."
            )
        for key in ("chat_template", "chat_template_kwargs"):
            if self.prompt_format == "text" and getattr(self, key):
                raise BadInput(
                    f"task.{key} has no effect with task.prompt_format=text. Drop one of them."
                )

    def check_has_rows(self) -> None:
        """Apart from `check`, since `task=file` must compose before it is given a source."""
        if self.name == "file" and not (self.path or self.dataset):
            raise BadInput("task=file needs rows. Set task.path=<file> or task.dataset=<hub id>.")
        if self.name == "environment" and not self.environment:
            raise BadInput("task=environment needs one. Set task.environment=file.py:Class.")

    def inert(self) -> Inert:
        if self.name == "synthetic":
            read = {"name", "eval_size", "max_prompt_tokens", "distinct_prompts"}
            return {key.name: "with task=synthetic" for key in fields(self) if key.name not in read}
        reading = _READING_KEYS - {"subset"} if self.name == GYM else _READING_KEYS
        unread = ("distinct_prompts", *(reading if self.name in _GENERATED else ()))
        keys: Inert = dict.fromkeys(unread, f"with task={self.name}")
        if not self.needs_answers:
            keys["require_finished"] = "without a built-in reward that compares answers"
        if "length_penalty" not in self.rewards:
            keys["free_tokens"] = "without the reward length_penalty"
        if all(weight == 1 for weight in self.reward_weights):
            keys["reward_weights"] = None
        return keys

    def _check_source(self) -> None:
        given = sorted(key for key in _SOURCE_KEYS if getattr(self, key))
        if given and self.name in (*_GENERATED, "synthetic"):
            raise BadInput(
                f"task={self.name} makes its own prompts and would ignore task.{given[-1]}. "
                "To read your data, add task=file."
            )
        if self.path and self.dataset:
            raise BadInput("task.path and task.dataset are both set. Keep one of them.")
        delimiter = self.delimiter or ","
        if delimiter not in ("tab", "\\t") and (len(delimiter) > 1 or delimiter in '" \r\n'):
            raise BadInput(
                f"task.delimiter={delimiter!r} must be tab, or one character that is not a "
                "quote, a space or a line end."
            )
        if self.encoding is not None:
            try:
                "".encode(codecs.lookup(self.encoding).name)
            except (LookupError, ValueError):
                raise BadInput(
                    f"task.encoding={self.encoding} is not a text encoding that Python knows. "
                    "Examples: utf-8, utf-16, cp1252, cp1251, gbk."
                ) from None

    def _check_tools(self) -> None:
        for name in self.tools:
            if name not in BUILT_IN_TOOLS and not all(name.rpartition(":")):
                raise BadInput(
                    f"task.tools names {name}, which is not built in. "
                    f"{suggest(name, BUILT_IN_TOOLS)} "
                    "Give your own as module:function or file.py:function."
                )
        if self.environment is not None and not all(self.environment.rpartition(":")):
            raise BadInput(
                f"task.environment={self.environment} must be module:Class or file.py:Class."
            )
        key = "task.tools" if self.tools else "task.environment"
        conflicts = {
            f"task=synthetic calls no tool and would ignore {key}. For a worst case with turns, "
            "set rollout.max_turns alone.": self.name == "synthetic",
            f"{key} needs a chat template, which task.prompt_format=text leaves out. "
            "Drop one of them.": self.prompt_format == "text",
            f"{key} gives the chat template its tools, so drop "
            "task.chat_template_kwargs.tools.": "tools" in self.chat_template_kwargs,
        }
        for message, conflict in conflicts.items():
            if conflict and self.has_tools:
                raise BadInput(message)
        if self.name == "environment" and (self.needs_answers or self.prompt_template):
            raise BadInput(
                "task=environment has no rows, so neither task.prompt_template nor a reward that "
                "compares with a row's answer can work. For rows too, use task=file."
            )

    def _check_rewards(self) -> None:
        if not (self.rewards or self.environment or self.name == "environment"):
            raise BadInput("task.rewards is empty. Name at least one, as in task.rewards=[number].")
        if GYM in self.rewards and self.name not in (GYM, "synthetic"):
            raise BadInput(f"The reward {GYM} scores only the rows of task={GYM}. Name another.")
        for name in self.rewards:
            if name not in BUILT_IN_REWARDS and not all(name.rpartition(":")):
                raise BadInput(
                    f"task.rewards names {name}, which is not built in. "
                    f"{suggest(name, BUILT_IN_REWARDS)} "
                    "Give your own as module:function or file.py:function."
                )
            if self.rewards.count(name) > 1:
                raise BadInput(
                    f"task.rewards names {name} twice. Name it once, and set task.reward_weights."
                )
        known = by_name([*self.rewards, *filter(None, [self.environment])])
        if self.main_reward is not None and self.main_reward not in known:
            raise BadInput(
                f"task.main_reward={self.main_reward} is not one of task.rewards. "
                + suggest(self.main_reward, known)
            )
        if self.reward_weights and len(self.reward_weights) != len(self.rewards):
            raise BadInput(
                f"task.reward_weights has {len(self.reward_weights)} values and task.rewards has "
                f"{len(self.rewards)}. Give one weight per reward, or [] to weigh each 1."
            )
