"""What can be known of a model without its weights: where it is, its config and its tokenizer."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer
from transformers.utils import find_adapter_config_file

from grpo_frontier.errors import BadInput, is_out_of_memory
from grpo_frontier.spec import ModelSpec
from grpo_frontier.worker.model import shapes


@dataclass(frozen=True)
class ModelSource:
    base: str  # the hub id or folder that holds the weights
    adapter: str | None  # a PEFT adapter to start from
    config: Any
    tokenizer: Any


def open_source(spec: ModelSpec) -> ModelSource:
    if shapes.is_built_in(spec):
        config = shapes.built_in_config(spec.name)
        return ModelSource(spec.name, None, config, shapes.byte_tokenizer())

    name = str(Path(spec.name).expanduser()) if spec.name.startswith("~") else spec.name
    if (name.startswith((".", "/")) or name.count("/") > 1) and not Path(name).is_dir():
        raise BadInput(f"model.name={spec.name} is not a folder. Give a model folder or a hub id.")
    remote = {"trust_remote_code": spec.trust_remote_code}
    with explaining_failure(spec):
        base, adapter = name, None
        if adapter_file := find_adapter_config_file(name):
            adapter = name
            base = json.loads(Path(adapter_file).read_text())["base_model_name_or_path"]
        config = AutoConfig.from_pretrained(base, **remote)
        has_own = adapter is not None and Path(adapter, "tokenizer_config.json").exists()
        tokenizer = AutoTokenizer.from_pretrained(name if has_own else base, **remote)
    if not tokenizer.encode("test", add_special_tokens=False):
        raise BadInput(f"model.name={spec.name} has no tokenizer files. Save its tokenizer there.")
    return ModelSource(base, adapter, config, tokenizer)


@contextmanager
def explaining_failure(spec: ModelSpec) -> Iterator[None]:
    """Turn the libraries' complaints about a model into one message with a fix."""
    try:
        yield
    except (OSError, SafetensorError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        if "trust_remote_code" in str(error):
            raise BadInput(
                f"{spec.name} comes with its own Python code. "
                "If you trust it, set model.trust_remote_code=true."
            ) from error
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(". ")
        raise BadInput(
            f"Cannot load model.name={spec.name}: {cause}. Give the hub id or folder of a causal "
            "language model; a private one needs HF_TOKEN."
        ) from error
