"""The settings that choose prompts and rewards."""

from dataclasses import dataclass

from grpo_frontier.spec.fields import setting
from grpo_frontier.spec.groups import Group


@dataclass(frozen=True)
class TaskSpec(Group):
    name: str = setting("arithmetic", choices=("arithmetic", "gsm8k", "file", "synthetic"))
    path: str | None = None
    eval_path: str | None = None
    eval_size: int = setting(64, at_least=0)
    max_prompt_tokens: int = setting(256, at_least=1)
    rewards: list[str] = setting(["number"])
