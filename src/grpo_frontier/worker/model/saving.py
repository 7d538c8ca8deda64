"""From a policy to a folder in which `from_pretrained` finds that same policy."""

import copy
import shutil
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from grpo_frontier.records.files import replacing_folder
from grpo_frontier.spec import RunSpec
from grpo_frontier.spec.objects import BASE
from grpo_frontier.worker.model import lora, multimodal, nf4_experts
from grpo_frontier.worker.model.policy import Policy
from grpo_frontier.worker.model.saved_adapter import save_adapter, save_as_trained, save_joined
from grpo_frontier.worker.model.source import (
    ModelSource,
    end_ids,
    is_found_by_name,
    listed_end_ids,
    optional_file,
)
from grpo_frontier.worker.model.weight_store import SHARD_BYTES

_USUAL_SHARD_BYTES = 50 * 10**9  # as in transformers
# What a text-and-vision checkpoint needs beside its tokenizer.
_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)


def save_model(
    policy: Policy,
    source: ModelSource,
    spec: RunSpec,
    folder: Path,
    notice: Callable[[str], None] = lambda message: None,
    may_merge: bool = True,
    add_files: Callable[[Path], None] = lambda folder: None,
) -> None:
    """Replaces `folder` in one step, and leaves `policy` as it was, bit for bit.

    An adapter is merged only into float32 weights, since any others would round it away.
    """
    origin, tokenizer = policy.origin, copy.copy(source.tokenizer)
    tokenizer.chat_template = origin.chat_template or tokenizer.chat_template
    source = replace(source, tokenizer=tokenizer)
    merges = may_merge and spec.model.dtype == "float32" and not origin.is_quantized
    with replacing_folder(folder) as partial, origin.store.paged_out():
        if spec.lora.rank and spec.model.init == "pretrained":
            _save_for_original_base(policy, source, partial / "adapter")
        if spec.lora.rank and (origin.adapter or spec.model.init != "pretrained"):
            save_as_trained(policy.model, partial)
        if not spec.lora.rank or merges:
            _save_whole(policy, source, partial, merges=bool(spec.lora.rank))
        else:
            _save_unmerged(policy, source, partial, folder)
            notice(
                "The model is saved as an adapter, which transformers loads with its base. For "
                "plain weights that can be moved, run grpo-frontier export with --merge."
            )
        add_files(partial)


def _save_for_original_base(policy: Policy, source: ModelSource, folder: Path) -> None:
    if not (start := policy.origin.adapter):
        save_adapter(policy.model, source, folder)
        return
    model, whole = _copies(policy, to_host=False)
    trained = lora.low_rank_factors(model)
    lora.merge_adapters([model, whole], start.rewrites, in_place=False)
    # It loads on the class that the starting adapter was made on.
    host = model if start.is_for_text_class else whole
    save_joined(host, [start.factors, trained], start.rewritten, source, folder)


def _save_unmerged(policy: Policy, source: ModelSource, folder: Path, final: Path) -> None:
    """The adapter, and its base too unless `from_pretrained` would load that very base."""
    origin, whole = policy.origin, policy.origin.whole
    same_ends = end_ids(source.tokenizer, whole) == listed_end_ids(whole.generation_config)
    if not (origin.is_as_stored and same_ends and is_found_by_name(source)):
        _save_whole(policy, source, folder / BASE, merges=False)
        source = replace(source, base=str(final.absolute() / BASE), revision=None)
    if origin.adapter:
        model, _ = _copies(policy, to_host=False)
        parts = [lora.low_rank_factors(model, name) for name in (lora.START, lora.TRAINED)]
        lora.merge_adapters([model], lambda module: False)
        save_joined(model, parts, set(), source, folder)
    else:
        save_adapter(policy.model, source, folder)


def _save_whole(policy: Policy, source: ModelSource, folder: Path, merges: bool) -> None:
    """With the adapters merged in, or else without them."""
    # transformers copies some weights to rearrange them, such as experts', which a GPU is spared.
    shares_weights = merges and not policy.model.get_input_embeddings().weight.is_cuda
    model, whole = _copies(policy, to_host=policy.on_cuda)
    if merges:
        lora.untie_adapted_ends(model)
    with lora.weights_restored(model, folder) if shares_weights else nullcontext():
        if hasattr(model, "peft_config"):
            lora.merge_adapters([model, whole], lambda module: merges)
        whole.config = copy.deepcopy(whole.config)
        if whole.get_output_embeddings().weight is not whole.get_input_embeddings().weight:
            for config in (whole.config, whole.config.get_text_config()):
                if getattr(config, "tie_word_embeddings", False):
                    config.tie_word_embeddings = False
        shard_bytes = SHARD_BYTES if policy.origin.store.file_bytes else _USUAL_SHARD_BYTES
        nf4_experts.save_pretrained(whole, folder, shard_bytes)
    source.tokenizer.save_pretrained(folder)
    if (ends := end_ids(source.tokenizer, whole)) != listed_end_ids(whole.generation_config):
        generation = copy.deepcopy(whole.generation_config)
        generation.eos_token_id = sorted(ends)
        # Once changed, it would be refused by `save_pretrained` for any oddity that it came with.
        generation.to_json_file(folder / "generation_config.json")
    template = () if policy.origin.chat_template else ("chat_template.json",)
    for file in (*_PROCESSOR_FILES, *template) if multimodal.is_multimodal(whole.config) else ():
        if path := optional_file(source.base, source.revision, file):
            shutil.copyfile(path, folder / file)


def _copies(policy: Policy, to_host: bool) -> tuple[Any, Any]:
    """Copies of the text model and the whole one, which share its weights unless `to_host`."""
    copies: dict[Any, Any] = {None: None}

    def of_weight(weight: Any) -> Any:
        if getattr(weight, "quant_state", None):
            weight = copy.copy(weight)
            weight.quant_state = state = copy.copy(weight.quant_state)
            state.code = state.code.clone()  # safetensors refuses a tensor under several names
        elif type(weight) is nn.Parameter:
            return nn.Parameter(weight.detach().cpu() if to_host else weight.detach(), False)
        return weight

    def of(part: Any) -> Any:
        if part not in copies and isinstance(part, nn.Module):
            copies[part] = module = copy.copy(part)
            for table in ("_modules", "_parameters"):
                vars(module)[table] = {name: of(x) for name, x in vars(part)[table].items()}
        elif part not in copies:
            copies[part] = of_weight(part)
        return copies[part]

    whole = of(policy.origin.whole)
    for name, tower in policy.origin.towers.items():
        whole.set_submodule(name, of(tower))
    return of(policy.model), whole
