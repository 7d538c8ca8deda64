"""The policy as vLLM takes it: a config, plain weights, and a checksum of them."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from grpo_frontier.worker.model.lora import tuner_layers

_MODULUS = 2**32


def plain_config(model: Any) -> Any:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    if any(hasattr(end, "base_layer") for end in ends):  # an adapter makes the two differ
        config.tie_word_embeddings = False
    return config


def plain_weights(model: Any) -> Iterator[tuple[str, Tensor]]:
    """Each adapter is added to a copy of its weight, one at a time. A tied weight comes twice."""
    adapters = defaultdict(list)
    for name, layer in tuner_layers(model).items() if hasattr(model, "peft_config") else ():
        target = getattr(layer, "parameter_name", None) or "weight"
        adapters[_unwrapped(f"{name}.{target}")].append(layer)
    for stored, weight in model.named_parameters(remove_duplicate=False):
        if ".lora_" not in stored:
            name, merged = _unwrapped(stored), weight.detach()
            for layer in adapters[name]:
                merged = layer.get_delta_weight("default").float().add_(merged)
            yield name, merged.to(weight.dtype)


def _unwrapped(name: str) -> str:
    return name.replace(".base_layer", "")


def checksum(weight: Tensor) -> Tensor:
    """Σ b² + b over the elements' bits, modulo 2³², on the weight's device.

    vLLM joins projections, pads the vocabulary with zeros and may transpose, and none of that
    changes such a sum. The square keeps one step up and one step down from cancelling.
    """
    bits = weight.detach().reshape(-1).view(torch.int32 if weight.itemsize == 4 else torch.int16)
    pieces = (piece.int() for piece in bits.split(2**24 if weight.is_cuda else 2**18))
    sums = [torch.addcmul(piece, piece, piece).sum(dtype=torch.int32) for piece in pieces]
    return torch.stack(sums).sum(dtype=torch.int32)


def agree(sent: Sequence[Tensor], held: Sequence[Tensor], head: Tensor) -> bool:
    """Of two sets of checksums. vLLM may or may not hold a tied head apart."""
    missing = int(torch.stack(list(sent)).sum()) - int(torch.stack(list(held)).sum())
    return missing % _MODULUS in (0, int(head) % _MODULUS)


def head_name(model: Any) -> str:
    head = model.get_output_embeddings()
    return next(f"{name}.weight" for name, module in model.named_modules() if module is head)
