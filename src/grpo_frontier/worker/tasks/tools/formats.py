"""The ways in which chat templates write a call, as response templates for transformers' parser."""

from typing import Any

_NAMED = {"name": "{name}", "arguments": "{content}"}
_THINK = ("<think>", "</think>")
_PARAMETER = r"<parameter=(?P<key>[^<>\s]+)>\n?(?P<value>.*?)\n?</parameter>"
_ARG = r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"


def _format(function: Any = _NAMED, thought: tuple[str, str] = _THINK, **calls: Any) -> Any:
    transform = {"type": "function", "function": function}
    fields = {
        "reasoning_content": {"open": thought[0], "close": thought[1]},
        "tool_calls": {"content": "json", "repeats": True, "transform": transform, **calls},
        "content": {"repeats": True, "join": "", "content_args": {"strip": False}},
    }
    # Of the prompt, only a `<think>` at its very end belongs to the turn.
    return {"start_anchor_pattern": r"\A.*?(?=(?:<think>\s*)?\Z)", "fields": fields}


def _tagged(opening: str, argument: str) -> Any:
    options: dict[str, Any] = {"content": "xml-inline", "content_args": {"tag_pattern": argument}}
    return _format(open_pattern=rf"<tool_call>\s*{opening}", close="</tool_call>", **options)


FORMATS = {
    # Qwen2.5, Qwen3 and chatml_tools write hermes. Qwen3.5, 3.6 and Nemotron 3 write qwen3_coder.
    "hermes": _format("{content}", open="<tool_call>", close="</tool_call>"),
    "qwen3_coder": _tagged(r"<function=(?P<name>[^<>\s]+)>", _PARAMETER),
    "glm": _tagged(r"(?P<name>[\w.-]+)", _ARG),
    "llama3": _format(
        open_pattern=r'\A\s*(?:<\|python_tag\|>\s*)?\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?'
        r'"name"\s*:\s*"(?P<name>[^"]+)"\s*,\s*"(?:parameters|arguments)"\s*:\s*(?=\{)',
        close_pattern=r"\}\s*(?:<\|eo[tm]_id\|>|\Z)",
    ),
    "mistral": _format(
        thought=("[THINK]", "[/THINK]"),
        open_pattern=r"\[TOOL_CALLS\](?P<name>[\w.-]+)\[ARGS\]",
        close_pattern=r"(?=\[TOOL_CALLS\])",
    ),
    "lfm2": _format(
        {"name": "{name}", "arguments": "{arguments}"},
        open="<|tool_call_start|>",
        close="<|tool_call_end|>",
        content="python-call-list",
        transform_each=True,
    ),
    "gemma4": _format(
        thought=("<|channel>thought", "<channel|>"),
        open_pattern=r"<\|tool_call>call:(?P<name>[\w.-]+)",
        close="<tool_call|>",
        content_args={"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
    ),
}
