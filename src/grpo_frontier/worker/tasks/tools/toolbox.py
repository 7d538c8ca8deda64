"""A run's tools and environments, loaded and checked."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from grpo_frontier.errors import BadInput
from grpo_frontier.spec import RunSpec
from grpo_frontier.worker.tasks.data.examples import Example, Examples
from grpo_frontier.worker.tasks.tools.calculator import calculator
from grpo_frontier.worker.tasks.tools.environments import Environments, Instance
from grpo_frontier.worker.tasks.tools.functions import Tools, by_name, schemas_of
from grpo_frontier.worker.tasks.tools.threads import EventLoop
from grpo_frontier.worker.tasks.user_rewards import import_function, import_named

_BUILT_IN = {"calculator": calculator}


class Toolbox:
    def __init__(self, spec: RunSpec, files: dict[Path, ModuleType]) -> None:
        task = spec.task
        self.loop = EventLoop()
        self._functions = [
            _BUILT_IN.get(entry) or import_function("tool", entry, files) for entry in task.tools
        ]
        self.environments: Environments | None = None
        examples: Mapping[Any, Instance | None] = {None: None}
        if entry := task.environment:
            found = import_named("environment", entry, files)
            self.environments = Environments(entry, found, self.loop, spec.rollout.tool_concurrency)
            examples = self.environments.examples
            if not (task.rewards or self.environments.reward_names):
                raise BadInput(
                    f"Nothing gives a reward: task.rewards is empty, and {entry} has no get_reward."
                )
        self._schemas = {kind: schemas_of(self.tools_of(one)) for kind, one in examples.items()}
        listed = (schema for schemas in self._schemas.values() for schema in schemas)
        self.names = list(dict.fromkeys(schema["function"]["name"] for schema in listed))

    def tools_of(self, instance: Instance | None) -> Tools:
        return by_name([*self._functions, *(instance.tools if instance else ())])

    def listed_in(self, examples: Examples) -> Examples:
        """The same rows, each with the schemas of its tools for the chat template."""
        replacing = "The run's own tools replace those in the column tools."

        def listing(rows: Iterable[Example]) -> Iterator[Example]:
            for row in rows:
                if "tools" in row.template_arguments and replacing not in examples.notices:
                    examples.notices.append(replacing)
                kind = self.environments and self.environments.kind_of(row.columns, row.where)
                # An empty list would still make Llama's template speak of tools.
                tools = {"tools": self._schemas[kind] or None}
                yield replace(row, template_arguments={**row.template_arguments, **tools})

        held_out = None if examples.held_out is None else listing(examples.held_out)
        return Examples(listing(examples.train), held_out, examples.notices)
