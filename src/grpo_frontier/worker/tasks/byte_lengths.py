"""The built-in shapes have a tokenizer of bytes, which makes real prompts look too long."""

from typing import Any

from grpo_frontier.spec import ModelSpec

_PROBE = "the answer"


def byte_lengths_note(spec: ModelSpec, tokenizer: Any) -> str:
    """For any message about a prompt's length. It is empty for a real tokenizer."""
    if len(tokenizer.encode(_PROBE, add_special_tokens=False)) < len(_PROBE):
        return ""
    has_own = spec.init == "random" and spec.name != "tiny"
    own = "set model.init=pretrained, or " if has_own else ""
    return (
        "Lengths are in bytes, about four to a real token, because this model's tokenizer has a "
        f"token for each byte. To count with a real tokenizer, {own}give model.name a hub id or a "
        "folder that has one; `preview` loads no weights."
    )
