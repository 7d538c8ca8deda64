"""A Python function as a tool: its schema, and a call of it as a job that returns text."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

from transformers.utils import get_json_schema

from grpo_frontier.errors import BadInput, first_line
from grpo_frontier.worker.tasks.tools.threads import Job

Tools = Mapping[str, Callable[..., Any]]


class Malformed(Exception):
    """A call that cannot be made as it was written. The message is for the model."""


def by_name(functions: Iterable[Callable[..., Any]]) -> Tools:
    tools = {}
    for function in functions:
        if not hasattr(function, "__name__"):
            raise BadInput(f"The tool {function!r} has no name. Wrap it in a function.")
        if function.__name__ in tools:
            raise BadInput(f"Two tools are called {function.__name__}. Rename or drop one.")
        tools[function.__name__] = function
    return tools


def schemas_of(tools: Tools) -> list[dict[str, Any]]:
    schemas = []
    for name, function in tools.items():
        try:
            schemas.append(get_json_schema(function))
        except Exception as error:  # its own two kinds, and whatever resolving a hint raises
            raise BadInput(
                f"Cannot describe the tool {name} to the model: {first_line(error)}. A tool needs "
                "type hints, and a docstring that lists each argument under `Args:`. Begin the "
                "name of a method that is no tool with an underscore."
            ) from error
    return schemas


def job_of(name: str, arguments: Mapping[str, Any], tools: Tools) -> Job:
    if name not in tools:
        raise Malformed(f"There is no tool {name}. The tools are: {', '.join(tools)}.")
    try:
        inspect.signature(tools[name]).bind(**arguments)
    except TypeError as error:
        raise Malformed(f"Wrong arguments for {name}: {error}.") from None

    async def once_awaited(value: Awaitable[Any]) -> str:
        return as_text(await value)

    def job() -> str | Awaitable[str]:
        value = tools[name](**arguments)
        return once_awaited(value) if inspect.isawaitable(value) else as_text(value)

    return job


def as_text(value: Any) -> str:
    """TRL also takes a list of content blocks, of which only text can be used here."""
    is_blocks = isinstance(value, list) and all(
        isinstance(part, dict) and isinstance(kind := part.get("type"), str) and kind in part
        for part in value
    )
    if is_blocks and value:
        if other := {part["type"] for part in value} & {"image", "audio", "video"}:
            raise TypeError(f"only text can be given to the model, not {min(other)}")
        if all(part["type"] == "text" for part in value):
            value = "".join(str(part["text"]) for part in value)
    return str(value).encode(errors="replace").decode()  # a tokenizer refuses lone surrogates
