"""A real run of a narrow copy of the model, for the two things that a trace cannot tell.

The checks at load need values to say which routes the architecture allows. And the libraries take
memory only as their code is first used, so the process's own share shows only after a step.
"""

import copy
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from grpo_frontier.ops import matmul
from grpo_frontier.ops.logit_transform import LogitTransform
from grpo_frontier.ops.widening import needs_widening
from grpo_frontier.spec import RunSpec
from grpo_frontier.spec.prediction import CannotPredict
from grpo_frontier.worker.build import Factories
from grpo_frontier.worker.measure.meters import Meters
from grpo_frontier.worker.model import shapes
from grpo_frontier.worker.model.capabilities import why_not_split
from grpo_frontier.worker.model.fused_layers import FusedLayers
from grpo_frontier.worker.model.loading import load_policy
from grpo_frontier.worker.model.policy import Policy
from grpo_frontier.worker.model.source import ModelSource
from grpo_frontier.worker.model.weight_store import WeightStore
from grpo_frontier.worker.predict.libraries import nothing
from grpo_frontier.worker.predict.short_run import short_run, worst_case
from grpo_frontier.worker.train import Run

_WIDEST = 512
# By the last words of a config's key. Depth, the kinds of layer and the size of a head stay.
_WIDTHS = ("hidden_size", "n_embd", "d_model", "embed_proj_dim", "embed_dim", "d_ssm")
_HEADS = ("heads", "n_head")
_AT_MOST = {
    "vocab_size": 2048,
    "vocab_size_per_layer_input": 2048,
    "intermediate_size": 64,
    "intermediate_size_mlp": 64,
    "ffn_dim": 64,
    "ffn_hidden_size": 64,
    "n_inner": 64,
    "lora_rank": 32,
    "key_value_heads": 1,
    "kv_heads": 1,
    "num_experts": 8,
    "local_experts": 8,
    "routed_experts": 8,
    "experts_per_tok": 2,
    "n_group": 1,
    "n_groups": 1,
    "topk_group": 1,
}


@dataclass(frozen=True)
class Capabilities:
    transform: LogitTransform | None
    packed: bool
    fused_layers: FusedLayers
    can_split: bool


def run_narrow_copy(spec: RunSpec, source: ModelSource, trains: bool) -> Capabilities:
    """For a GPU it only loads, since the libraries that would train there are not the CPU's."""
    small = worst_case(spec, longest_prompt=6, steps=1)
    small = replace(
        small,
        task=replace(small.task, eval_size=0),
        train=replace(small.train, prompts=spec.train.processes, group_size=2, save_model=False),
        rollout=replace(small.rollout, max_new_tokens=2, max_sequences=0, cache_tokens=0),
        offload=replace(small.offload, moments_to_disk=False, reference=False, activations=False),
        cuda_graph=replace(small.cuda_graph, name="none"),
    )
    config = narrowed(source.config)
    vocab = config.get_text_config().vocab_size
    narrow = ModelSource(source.base, None, None, config, shapes.byte_tokenizer(), vocab, False)

    def with_the_real_length(small: RunSpec, *given: Any) -> Policy:
        """Which fused layers are looked for depends on how long completions are."""
        return load_policy(replace(small, rollout=replace(spec.rollout, cache_tokens=0)), *given)

    in_memory, cpu = WeightStore(Path(), host_bytes=2**60), torch.device("cpu")
    make = Factories(lambda *_: narrow, with_the_real_length, lambda *_: in_memory)
    with short_run(small, cpu) as (_, small, world, logger):
        run = Run(small, world, logger, Meters(cpu, nothing), make)
        if trains:
            run.run()
            _multiply_at_full_width(source.config, getattr(torch, spec.model.dtype))
    policy = run.trainer.policy
    with policy.placement.model():
        transform = policy.head().transform if policy.has_linear_head else None
        can_split = why_not_split(policy) is None
    return Capabilities(transform, policy.packed, policy.fused_layers, can_split)


def _multiply_at_full_width(config: Any, dtype: torch.dtype) -> None:
    """The libraries have other kernels for large products, and keep buffers for them."""
    products: list[Callable[..., torch.Tensor]] = [torch.mm, matmul.product]
    width = min(config.get_text_config().hidden_size, 1024)
    for kind in (
        {torch.float32} if needs_widening(torch.empty(0, dtype=dtype)) else {torch.float32, dtype}
    ):
        weight = torch.ones(2 * width, width, dtype=kind)
        for rows, multiply in itertools.product((8, 32, 512), products):
            states = multiply(weight[:rows], weight.T)
            multiply(states, weight), multiply(states.T, weight[:rows])


def narrowed(config: Any) -> Any:
    config = copy.deepcopy(config)
    _narrow(config, config.get_text_config())
    if config.get_text_config().hidden_size > _WIDEST:
        raise CannotPredict("this architecture, as no narrow copy of it could be made")
    return config


def _narrow(config: Any, text: Any) -> None:
    """Widths and counts of heads are divided alike, as far as they can be."""

    def ends(key: str, *endings: str) -> bool:
        return any(f"_{key}".endswith(f"_{ending}") for ending in endings)

    sizes = {key: value for key, value in vars(config).items() if type(value) is int and value > 0}
    capped = {key: most for key in sizes for end, most in _AT_MOST.items() if ends(key, end)}
    heads = [n for key, n in sizes.items() if ends(key, *_HEADS) and key not in capped]
    widths = [n for key, n in sizes.items() if ends(key, *_WIDTHS) and key not in capped]
    eighths = (width // math.gcd(width, 8) for width in widths)  # experts need rows of 16 bytes
    divisor = math.gcd(*heads, *eighths) if heads else max(1, math.gcd(*widths) // 64)
    for key, value in list(vars(config).items()):
        if key in config.sub_configs and value is not None:
            _narrow(value, text)
        elif key.endswith("token_id") and config is text:
            setattr(config, key, None)
        elif key in capped:
            setattr(config, key, min(value, capped[key]))
        elif key in sizes and ends(key, *_HEADS, *_WIDTHS):
            setattr(config, key, value // divisor)
        elif ends(key, "intermediate_size") and isinstance(value, list):
            setattr(config, key, [_AT_MOST["intermediate_size"]] * len(value))
