"""Attention over a packed row of tokens, plugged in through transformers' attention interface.

The model runs on one row [1, T] with explicit positions. Each call carries a `Layout`, which knows
what each token may attend to: its ancestors in a prefix tree, or a KV cache in the sampler.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from grpo_frontier.ops.widening import needs_widening
from grpo_frontier.worker.model import short_attention

IMPLEMENTATION = "grpo_frontier"

# Arguments that do not change what attention computes. Any other one that is set is refused.
_HARMLESS = {"position_ids", "cache_position", "return_dict", "logits_to_keep", "is_causal"}


class CannotPack(ValueError):
    """Why a model does not run on packed rows, as a clause that follows "because"."""


@dataclass(frozen=True)
class Call:
    """One layer's request."""

    query: Tensor  # [1, heads, T, d]
    key: Tensor  # [1, kv heads, T, d]
    value: Tensor
    scale: float | None
    window: int | None  # a token sees itself and the window − 1 before it
    mask_rule: Callable[..., Tensor] | None  # the rule that the model would build its mask from


class Layout(Protocol):
    """One that can take a hybrid model also has `mix`, as `TreeLayout` does."""

    def __call__(self, call: Call) -> Tensor:
        """The attention output, [1, heads, T, d]."""


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Any, scale: float | None) -> Tensor:
    """`mask` is additive, or None for causal attention among tokens that see nothing else."""
    if needs_widening(query):
        mask = None if mask is None else mask.float()
        return attend(query.float(), key.float(), value.float(), mask, scale).to(query.dtype)
    if short_attention.suits(query, key):
        return short_attention.attend(query, key, value, mask, scale)
    repeats = query.shape[1] // key.shape[1]
    if query.is_cuda and repeats > 1 and not _takes_flash(query, key, value, mask):
        # CUDA's other lean kernel lacks grouped queries.
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    grouped = query.shape[1] != key.shape[1]
    return F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=grouped
    )


def _takes_flash(query: Tensor, key: Tensor, value: Tensor, mask: Any) -> bool:
    if type(mask) is Tensor:  # and not one of torch's causal biases
        return False
    parameters = torch.backends.cuda.SDPAParams(query, key, value, None, 0.0, False, True)
    return torch.backends.cuda.can_use_flash_attention(parameters)


def causal_mask(keys: int, call: Call) -> Any:
    """For queries that are the last of so many consecutive tokens."""
    queries, window = call.query.shape[2], call.window or keys
    if keys <= window and queries == keys:
        return None
    if keys <= window and call.query.is_cuda:
        from torch.nn.attention.bias import causal_lower_right

        return causal_lower_right(queries, keys)
    mask = call.query.new_full((queries, keys), -torch.inf).triu_(keys - queries + 1)
    if keys > window:
        mask += torch.full_like(mask, -torch.inf).tril_(keys - queries - window)
    return mask


def tree_mask(queries: Tensor, keys: Tensor, ends: Tensor, positions: Tensor, call: Call) -> Tensor:
    """The mask between two lists of nodes."""
    hidden = (keys > queries[:, None]) | (queries[:, None] >= ends[keys])
    if call.window:
        hidden |= positions[queries, None] - call.window >= positions[keys]
    return call.query.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    layout: Layout,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **rest: Any,
) -> tuple[Tensor, None]:
    for name, given in rest.items():
        if name not in _HARMLESS and (isinstance(given, Tensor) or given):
            raise CannotPack(f"its attention takes {name}")
    if isinstance(attention_mask, Tensor):
        raise CannotPack("it builds attention masks of its own")
    output = layout(Call(query, key, value, scaling, sliding_window, attention_mask))
    return output.transpose(1, 2).contiguous(), None


class _MaskRule:
    """Takes the mask's place on its way through the model, and carries the rule that it follows."""

    def __init__(self, *, mask_function: Callable[..., Tensor], **_: Any) -> None:
        self._rule = mask_function

    def __call__(self, *indices: Tensor) -> Tensor:
        return self._rule(*indices)

    def __getitem__(self, index: Any) -> Tensor:
        raise CannotPack("it cuts its attention mask between layers")


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _MaskRule)
