"""A real run of a narrow copy of the model, for the two things that a trace cannot tell.

The checks at load need values to say which routes the architecture allows. And the libraries take
memory only as their code is first used, so the process's own share shows only after a step.
"""

import copy
import itertools
from dataclasses import dataclass, replace
from typing import Any

import torch

from grpo_frontier.ops import matmul
from grpo_frontier.ops.logit_transform import LogitTransform
from grpo_frontier.spec import RunSpec, sizing
from grpo_frontier.worker.measure.meters import Meters
from grpo_frontier.worker.model import loading, shapes, weights
from grpo_frontier.worker.model.shortcuts import Shortcuts
from grpo_frontier.worker.model.source import ModelSource
from grpo_frontier.worker.model.widening import needs_widening
from grpo_frontier.worker.predict.patching import nothing
from grpo_frontier.worker.predict.rehearsal import Rehearsal, worst_case

_VOCAB, _WIDTH, _HEADS = 2048, 64, 4
# By the last words of a config's key, the most that it may be. Depth and the kinds of layer stay.
_NARROW = {
    "vocab_size": _VOCAB,
    "vocab_size_per_layer_input": _VOCAB,
    "hidden_size": _WIDTH,
    "n_embd": _WIDTH,
    "d_model": _WIDTH,
    "embed_proj_dim": _WIDTH,
    "intermediate_size": _WIDTH,
    "intermediate_size_mlp": _WIDTH,
    "ffn_dim": _WIDTH,
    "n_inner": _WIDTH,
    "lora_rank": _WIDTH // 2,
    "num_attention_heads": _HEADS,
    "num_heads": _HEADS,
    "n_head": _HEADS,
    "n_heads": _HEADS,
    "num_key_heads": _HEADS,
    "num_value_heads": _HEADS,
    "num_key_value_heads": _HEADS,
    "num_experts": 8,
    "local_experts": 8,
    "routed_experts": 8,
    "experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
}


@dataclass(frozen=True)
class Capabilities:
    transform: LogitTransform | None
    packed: bool
    shortcuts: Shortcuts


def run_miniature(spec: RunSpec, source: ModelSource) -> Capabilities:
    small = worst_case(spec, longest_prompt=6, steps=1)
    small = replace(
        small,
        task=replace(small.task, eval_size=0),
        train=replace(small.train, prompts=spec.train.processes, group_size=2, save_model=False),
        rollout=replace(small.rollout, max_new_tokens=2, max_sequences=0),
        offload=replace(small.offload, moments_to_disk=False, reference=False),
        cuda_graph=replace(small.cuda_graph, name="none"),
    )
    config = narrowed(source.config)
    vocab = config.get_text_config().vocab_size
    narrow = ModelSource(source.base, None, None, config, shapes.byte_tokenizer(), vocab)
    copies = sizing.copies_weights(spec.rollout)
    with Rehearsal(small, narrow, torch.device("cpu")) as rehearsal:
        rehearsal.set(weights, "has_random_weights", lambda model: True)
        rehearsal.set(loading.sizing, "copies_weights", lambda rollout: copies)
        rehearsal.run(Meters(torch.device("cpu"), nothing))
        policy = rehearsal.trained.trainer.policy
    _multiply_at_full_width(source.config, getattr(torch, spec.model.dtype))
    return Capabilities(
        policy.head().transform if policy.splits else None, policy.packed, policy.shortcuts
    )


def _multiply_at_full_width(config: Any, dtype: torch.dtype) -> None:
    """The libraries have other kernels for large products, and keep buffers for them."""
    width = min(config.get_text_config().hidden_size, 1024)
    for kind in (
        {torch.float32} if needs_widening(torch.empty(0, dtype=dtype)) else {torch.float32, dtype}
    ):
        weight = torch.ones(2 * width, width, dtype=kind)
        for rows, multiply in itertools.product((8, 32, 512), (torch.mm, matmul.product)):
            states = multiply(weight[:rows], weight.T)
            multiply(states, weight), multiply(states.T, weight[:rows])


def narrowed(config: Any) -> Any:
    config = copy.deepcopy(config)
    _narrow(config, is_text=config.get_text_config() is config)
    return config


def _narrow(config: Any, is_text: bool) -> None:
    values = dict(vars(config))
    heads, width = (getattr(config, key, None) for key in ("num_attention_heads", "hidden_size"))
    for key, value in values.items():
        if key in config.sub_configs and value is not None:
            _narrow(value, value is config.get_text_config())
        elif key.endswith("token_id") and is_text:
            setattr(config, key, None)
        elif type(value) is int:
            most = (most for end, most in _NARROW.items() if f"_{key}".endswith(f"_{end}"))
            setattr(config, key, min(value, next(most, value)))
    if heads and width and values.get("head_dim") == width // heads:  # some models rely on that
        config.head_dim = config.hidden_size // config.num_attention_heads
    if heads and values.get("num_key_value_heads") not in (None, heads):
        config.num_key_value_heads = 1
