"""From a trained policy to a folder that transformers loads."""

import shutil
from pathlib import Path

from grpo_frontier.spec import RunSpec
from grpo_frontier.worker.model.lora import merge_adapter, save_adapter
from grpo_frontier.worker.model.policy import Policy
from grpo_frontier.worker.model.source import ModelSource


def save_model(policy: Policy, source: ModelSource, spec: RunSpec, folder: Path) -> None:
    """Write a whole model, replacing `folder` in one step. Merges any adapter into `policy`."""
    partial_folder = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial_folder, ignore_errors=True)
    try:
        if spec.lora.rank:
            if spec.model.init == "pretrained" and source.adapter is None:
                save_adapter(policy.model, source.base, partial_folder / "adapter")
            merge_adapter(policy.model)
        policy.model.save_pretrained(partial_folder)
        source.tokenizer.save_pretrained(partial_folder)
        shutil.rmtree(folder, ignore_errors=True)
        partial_folder.rename(folder)
    finally:
        shutil.rmtree(partial_folder, ignore_errors=True)
