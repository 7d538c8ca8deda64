"""The ways in which chat templates write a call, as response templates for transformers' parser.

Few tokenizers come with a response template. For the others, the one that is used is the first of
these that reads back a call as the chat template wrote it.
"""

from dataclasses import dataclass
from typing import Any

_NAMED = {"name": "{name}", "arguments": "{content}"}
_THINK = {"open": "<think>", "close": "</think>"}


@dataclass(frozen=True)
class CallFormat:
    name: str
    template: dict[str, Any]
    sign: str | None = None  # left over in a reply's text, it shows a call that could not be read


def _format(
    name: str, sign: str | None, function: Any, thought: dict[str, str] = _THINK, **calls: Any
) -> CallFormat:
    transform = {"type": "function", "function": function}
    fields = {
        "reasoning_content": thought,
        "tool_calls": {"repeats": not calls.get("transform_each"), "transform": transform, **calls},
        "content": {"repeats": True, "join": "", "content_args": {"strip": False}},
    }
    template = {"defaults": {"role": "assistant"}, "start_anchor_pattern": r"\A", "fields": fields}
    return CallFormat(name, template, sign)


FORMATS = (
    _format(
        "hermes",
        "<tool_call>",
        "{content}",
        open="<tool_call>",
        close="</tool_call>",
        content="json",
    ),
    _format(
        "qwen3_coder",
        "<tool_call>",
        _NAMED,
        open_pattern=r"<tool_call>\s*<function=(?P<name>[^<>\s]+)>",
        close="</tool_call>",
        content="xml-inline",
        content_args={
            "tag_pattern": r"<parameter=(?P<key>[^<>\s]+)>\n?(?P<value>.*?)\n?</parameter>"
        },
    ),
    _format(
        "glm",
        "<tool_call>",
        _NAMED,
        open_pattern=r"<tool_call>\s*(?P<name>[\w.-]+)",
        close="</tool_call>",
        content="xml-inline",
        content_args={
            "tag_pattern": r"<arg_key>(?P<key>.*?)</arg_key>\s*"
            r"<arg_value>(?P<value>.*?)</arg_value>"
        },
    ),
    _format(
        "llama3",
        "<|python_tag|>",
        {"name": "{content.name}", "arguments": "{content.parameters}"},
        open_pattern=r'\A\s*(?:<\|python_tag\|>)?(?=\{\s*"(?:name|type)")',
        close=["<|eot_id|>", "<|eom_id|>"],
        content="json",
    ),
    _format(
        "mistral",
        "[TOOL_CALLS]",
        _NAMED,
        {"open": "[THINK]", "close": "[/THINK]"},
        open_pattern=r"\[TOOL_CALLS\](?P<name>[\w.-]+)\[ARGS\]",
        close_pattern=r"(?=\[TOOL_CALLS\])",
        content="json",
    ),
    _format(
        "lfm2",
        "<|tool_call_start|>",
        {"name": "{name}", "arguments": "{arguments}"},
        open="<|tool_call_start|>",
        close="<|tool_call_end|>",
        content="python-call-list",
        transform_each=True,
    ),
    _format(
        "gemma4",
        "<|tool_call>",
        _NAMED,
        {"open": "<|channel>thought", "close": "<channel|>"},
        open_pattern=r"<\|tool_call>call:(?P<name>[\w.-]+)",
        close="<tool_call|>",
        content="json",
        content_args={"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
    ),
)
