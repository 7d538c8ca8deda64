"""Adding, saving and merging LoRA adapters. PEFT is imported only by runs that use one."""

from pathlib import Path
from typing import Any

from torch import nn

from grpo_frontier.errors import BadInput
from grpo_frontier.spec import LoraSpec


def add_lora(model: Any, spec: LoraSpec) -> None:
    from peft import LoraConfig, inject_adapter_in_model

    names = [name for name, _ in model.named_modules()]
    for target in spec.targets:
        if not any(f".{name}".endswith(f".{target}") for name in names):
            linear = {
                n.rpartition(".")[2] for n, m in model.named_modules() if isinstance(m, nn.Linear)
            }
            raise BadInput(
                f"lora.targets names {target}; this model has {', '.join(sorted(linear))}."
            )
    config = LoraConfig(
        r=spec.rank, lora_alpha=spec.alpha, target_modules=spec.targets or "all-linear"
    )
    try:
        inject_adapter_in_model(config, model)
    except ValueError as error:
        cause = str(error).splitlines()[0]
        raise BadInput(f"LoRA cannot adapt these modules ({cause}). Set lora.targets.") from error


def save_adapter(model: Any, base: str, folder: Path) -> None:
    from peft import get_peft_model_state_dict
    from safetensors.torch import save_file

    config = model.peft_config["default"]
    config.base_model_name_or_path, config.task_type = base, "CAUSAL_LM"
    config.save_pretrained(folder)
    weights = get_peft_model_state_dict(model, save_embedding_layers=False)
    named = {f"base_model.model.{name}": weight.contiguous() for name, weight in weights.items()}
    save_file(named, folder / "adapter_model.safetensors")


def merge_adapter(model: Any) -> None:
    from peft.tuners.tuners_utils import BaseTunerLayer

    untie_adapted_ends(model)
    # Innermost first: an adapter on experts' weights wraps another.
    for name, module in reversed(list(model.named_modules())):
        if isinstance(module, BaseTunerLayer):
            module.merge()
            model.set_submodule(name, module.base_layer)
    del model.peft_config


def untie_adapted_ends(model: Any) -> None:
    """Merging an adapter into a tied head would change the embeddings too."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    embeddings, head = (getattr(end, "base_layer", end) for end in ends)
    if (embeddings, head) != ends and head.weight is embeddings.weight:
        head.weight = nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = False
