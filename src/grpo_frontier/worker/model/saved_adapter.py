"""Writing adapters that PEFT loads, and reading back the one that a run trained."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from grpo_frontier.records import RunFolder
from grpo_frontier.worker.model.adapter_names import PREFIX
from grpo_frontier.worker.model.lora import TRAINED, LowRank, add_factors
from grpo_frontier.worker.model.source import ModelSource, open_source, recorded_commits

_TENSORS = "adapter_model.safetensors"
_AS_TRAINED = "as_trained"


def save_as_trained(model: Any, folder: Path) -> None:
    """The run's own adapter, where the saved one is absent or joined with the starting one."""
    (folder / _AS_TRAINED).mkdir()
    safetensors.torch.save_file(_adapter_tensors(model), folder / _AS_TRAINED / _TENSORS)


def read_as_trained(run: RunFolder, folder: Path) -> tuple[ModelSource, dict[str, Tensor]] | None:
    """What the run started from and the adapter that it trained, if that model folder has one."""
    spec = run.spec_to_load()
    files = [folder / place / _TENSORS for place in (_AS_TRAINED, "adapter", ".")]
    if not (file := next(filter(Path.exists, files), None)):
        return None
    source = open_source(spec.model, **recorded_commits(run))
    is_joined = source.adapter and file != files[0]
    return None if is_joined else (source, safetensors.torch.load_file(file))


def set_adapter_tensors(model: Any, tensors: dict[str, Tensor]) -> None:
    from peft import set_peft_model_state_dict

    if tensors.keys() != _adapter_tensors(model).keys():
        raise ValueError("its adapter is not the one that its run's settings describe")
    set_peft_model_state_dict(model, {name.removeprefix(PREFIX): x for name, x in tensors.items()})


def save_adapter(model: Any, source: ModelSource, folder: Path) -> None:
    config, local = copy.deepcopy(model.peft_config[TRAINED]), Path(source.base)
    config.base_model_name_or_path = str(local.absolute()) if local.is_dir() else source.base
    config.revision, config.task_type = source.revision, "CAUSAL_LM"
    config.save_pretrained(folder)
    safetensors.torch.save_file(_adapter_tensors(model), folder / _TENSORS)
    source.tokenizer.save_pretrained(folder)


def save_joined(
    model: Any, parts: Sequence[LowRank], whole: set[str], source: ModelSource, folder: Path
) -> None:
    """One adapter for all `parts`, with the modules `whole` as they stand. It changes `model`."""
    config = add_factors(model, parts, TRAINED, whole)
    model.peft_config[TRAINED] = config  # as it was asked for: PEFT rewrites the one that it gets
    save_adapter(model, source, folder)


def _adapter_tensors(model: Any) -> dict[str, Tensor]:
    from peft import get_peft_model_state_dict

    # PEFT compares each key with each adapted layer, and a 4-bit weight has five keys.
    state = {key: x for key, x in model.state_dict().items() if ".base_layer.weight" not in key}
    tensors = get_peft_model_state_dict(model, state, save_embedding_layers=False)
    return {PREFIX + name: x.to("cpu", copy=True).contiguous() for name, x in tensors.items()}
