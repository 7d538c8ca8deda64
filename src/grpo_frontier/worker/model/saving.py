"""From a trained policy to a folder that loads wherever its source did."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from grpo_frontier.spec import RunSpec
from grpo_frontier.worker.model import multimodal
from grpo_frontier.worker.model.lora import add_lora, low_rank_factors, merge_adapter, tuner_layers
from grpo_frontier.worker.model.policy import Policy
from grpo_frontier.worker.model.rounding import Rounding, sample_of
from grpo_frontier.worker.model.saved_adapter import (
    adapter_tensors,
    save_adapter,
    save_as_trained,
    save_joined_adapter,
    set_adapter_tensors,
)
from grpo_frontier.worker.model.source import ModelSource, optional_file
from grpo_frontier.worker.model.weights import Origin, has_random_weights, load_weights

# What a text-and-vision checkpoint needs beside its tokenizer.
_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
)


def save_model(
    policy: Policy,
    source: ModelSource,
    spec: RunSpec,
    folder: Path,
    notice: Callable[[str], None] = lambda message: None,
) -> None:
    """Replaces `folder` in one step. With an adapter, `policy` is of no further use."""
    with replacing(folder) as partial_folder:
        if policy.origin.is_quantized and has_random_weights(spec.model):
            _save_with_base(policy.model, policy.origin, source, partial_folder, folder)
        elif spec.lora.rank:
            _save_adapted(policy.model, policy.origin, source, spec, partial_folder, notice)
        else:
            _save_whole(policy.origin, source, partial_folder)
        source.tokenizer.save_pretrained(partial_folder)


def save_snapshot(
    policy: Policy, source: ModelSource, spec: RunSpec, folder: Path, final: Path
) -> None:
    """Write the model to `folder`, which will be renamed `final`, and leave it fit to train on."""
    origin = policy.origin
    if not spec.lora.rank:
        _save_whole(origin, source, folder)
        multimodal.set_towers_aside(origin.whole)
    elif _has_plain_base(origin, spec):
        save_adapter(policy.model, source, folder)
    else:  # the adapter alone would load on no stored model, so a second copy takes it
        with torch.random.fork_rng([policy.device] if policy.device.type == "cuda" else []):
            torch.manual_seed(spec.seed)
            model, origin = load_weights(spec, source, policy.device, lambda message: None)
            add_lora(model, spec.lora, lambda message: None)
            set_adapter_tensors(model, adapter_tensors(policy.model))
            if origin.is_quantized and has_random_weights(spec.model):
                _save_with_base(model, origin, source, folder, final)
            else:
                _save_adapted(model, origin, source, spec, folder, lambda message: None)
    source.tokenizer.save_pretrained(folder)


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Gives a folder to write, which takes the place of `folder` once it is whole."""
    recover(folder)
    partial_folder, previous = _beside(folder)
    try:
        yield partial_folder
        if folder.exists():
            folder.rename(previous)
        partial_folder.rename(folder)
    finally:
        recover(folder)


def recover(folder: Path) -> None:
    """Clear up after `replacing`, wherever it was stopped."""
    partial_folder, previous = _beside(folder)
    if previous.exists() and not folder.exists():
        previous.rename(folder)
    for leftover in (partial_folder, previous):
        shutil.rmtree(leftover, ignore_errors=True)


def _beside(folder: Path) -> tuple[Path, Path]:
    return folder.with_name(f".{folder.name}.partial"), folder.with_name(f".{folder.name}.previous")


def _has_plain_base(origin: Origin, spec: RunSpec) -> bool:
    """Whether the trained adapter is all that sets the model apart from a stored one."""
    return spec.model.init == "pretrained" and spec.model.name != "tiny" and not origin.adapter


def master_rounding(policy: Policy, spec: RunSpec, master: Callable[[str], Tensor]) -> str | None:
    """A notice of what the saved weights lack of the float32 ones. Every process calls it."""
    rounding = Rounding()
    for name, start in policy.origin.samples.items():
        trained = master(f"model.{name}")
        rounding.add(start, sample_of(trained), trained.numel())
    loss = rounding.describe(spec.model.dtype)
    return loss and f"{loss} To keep it, set model.dtype=float32, or train an adapter: lora=r16."


def _save_adapted(
    model: Any,
    origin: Origin,
    source: ModelSource,
    spec: RunSpec,
    folder: Path,
    notice: Callable[[str], None],
) -> None:
    has_base, start = spec.model.init == "pretrained", origin.adapter
    if has_base and not start:
        save_adapter(model, source, folder / "adapter")
    if not _has_plain_base(origin, spec):
        save_as_trained(model, folder)
    trained = low_rank_factors(model) if start else {}
    if origin.is_quantized:
        message = (
            "The base is quantised, so only the adapter is saved. Merging would round it away."
        )
        if spec.model.quantize != "none":
            message += f" Load it with model.quantize={spec.model.quantize} for the same policy."
        notice(message)
    else:
        loss = merge_adapter(model).describe(spec.model.dtype)
        _save_whole(origin, source, folder)
        if loss:
            notice(f"{loss} The adapter in model/adapter keeps all of it." if has_base else loss)
    if has_base and start:
        multimodal.put_back(origin.whole, origin.towers)
        # It loads on the class that the starting adapter was made on.
        host = origin.whole if start.has_our_names else model
        save_joined_adapter(host, start, trained, source, folder / "adapter")
    if origin.is_quantized:  # where `from_pretrained` finds it, and the base through it
        shutil.copytree(folder / "adapter", folder, dirs_exist_ok=True)


def _save_with_base(
    model: Any, origin: Origin, source: ModelSource, folder: Path, final: Path
) -> None:
    """A random base exists nowhere else, and cannot be merged into: it is saved in its 4 bits."""
    save_adapter(model, replace(source, base=str(final.absolute() / "base"), revision=None), folder)
    for name, layer in reversed(tuner_layers(model).items()):
        model.set_submodule(name, layer.base_layer)
    multimodal.put_back(origin.whole, origin.towers)
    for weight in origin.whole.parameters():
        if state := getattr(weight, "quant_state", None):
            state.code = state.code.clone()  # safetensors refuses a tensor under several names
    _save_whole(origin, source, folder / "base")
    source.tokenizer.save_pretrained(folder / "base")


def _save_whole(origin: Origin, source: ModelSource, folder: Path) -> None:
    whole = origin.whole
    if whole.get_output_embeddings().weight is not whole.get_input_embeddings().weight:
        for config in (whole.config, whole.config.get_text_config()):
            if getattr(config, "tie_word_embeddings", False):
                config.tie_word_embeddings = False
    multimodal.put_back(whole, origin.towers)
    whole.save_pretrained(folder)
    for file in _PROCESSOR_FILES if multimodal.is_multimodal(whole.config) else ():
        if path := optional_file(source.base, source.revision, file):
            shutil.copyfile(path, folder / file)
