"""The static KV cache, and attention over it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from grpo_frontier.worker.model.attention import Call, Layout, additive, attend, tree_mask
from grpo_frontier.worker.model.widening import needs_widening


class KVCache:
    """A slot per running sequence; those in use are always the first, so a batch is a slice.

    New prompts' keys and values are staged as a prefix tree, then copied to their slots. Layers
    are allocated when they first call, since only then are their shapes known.
    """

    def __init__(self, slots: int, length: int, staged_tokens: int) -> None:
        self._slots, self._length, self._staged_tokens = slots, length, staged_tokens
        # Per layer, for keys and for values: [slots, kv heads, length, d], [kv heads, tokens, d]
        self.layers: list[list[tuple[Tensor, Tensor]]] = []

    def layer(self, index: int, call: Call) -> list[tuple[Tensor, Tensor]]:
        if index == len(self.layers):
            self.layers.append([self._allocate(call.key), self._allocate(call.value)])
        return self.layers[index]

    def fill(self, slot: int, nodes: Tensor) -> None:
        """Start a slot with the staged tokens `nodes`."""
        for stored, staged in self._pairs():
            stored[slot, :, : len(nodes)] = staged.index_select(1, nodes)

    def copy(self, sources: Tensor, targets: Tensor, length: int) -> None:
        for stored, _ in self._pairs():
            stored[targets, :, :length] = stored[sources, :, :length]

    def _allocate(self, like: Tensor) -> tuple[Tensor, Tensor]:
        # Zeros: a mask hides stale entries, but not a NaN among them.
        _, heads, _, size = like.shape
        stored = like.new_zeros(self._slots, heads, self._length, size)
        return stored, like.new_zeros(heads, self._staged_tokens, size)

    def _pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        return (pair for layer in self.layers for pair in layer)


@dataclass
class MaskedTree:
    """A prefix tree given as tensors, so that one graph serves any tree of the same size."""

    ends: Tensor
    positions: Tensor
    masks: dict[int | None, Tensor] = field(default_factory=dict)

    def __call__(self, call: Call) -> Tensor:
        if call.window not in self.masks:
            nodes = torch.arange(len(self.ends), device=self.ends.device)
            self.masks[call.window] = tree_mask(nodes, nodes, self.ends, self.positions, call)
        return attend(call.query, call.key, call.value, self.masks[call.window], call.scale)


@dataclass
class StepLayout:
    """One sampling step. Token i extends the sequence in slot i; new prompts follow those."""

    cache: KVCache
    positions: Tensor  # of the first tokens, which are taken to extend a slot
    span: int  # how much of each slot to read
    prompts: Layout | None = None  # attention among the tokens from `prompts_from` on
    prompts_from: int = 0
    extends: Tensor | None = None  # where those two ranges overlap: which tokens really extend
    _layer: int = 0
    _masks: dict[int | None, Tensor] = field(default_factory=dict)

    def __call__(self, call: Call) -> Tensor:
        (keys, staged_keys), (values, staged_values) = self.cache.layer(self._layer, call)
        self._layer += 1
        if self.prompts is None:
            return self._extend(call, keys, values)

        start, count = self.prompts_from, len(self.positions)
        query, key, value = (x[:, :, start:] for x in (call.query, call.key, call.value))
        staged_keys[:, start : call.key.shape[2]] = key[0]
        staged_values[:, start : call.key.shape[2]] = value[0]
        output = self.prompts(replace(call, query=query, key=key, value=value))
        if not count:
            return output
        extended = self._extend(call, keys, values)
        if self.extends is not None:
            extended = extended.where(self.extends[:, None], output[:, :, :count])
        return torch.cat([extended, output[:, :, count - start :]], 2)

    def _extend(self, call: Call, keys: Tensor, values: Tensor) -> Tensor:
        """A token that is only padding writes to a free slot, which is filled before it is read."""
        count, kv_heads = len(self.positions), keys.shape[1]
        for stored, new in ((keys, call.key), (values, call.value)):
            new = new[0, :, :count].transpose(0, 1)[:, :, None]
            stored[:count].scatter_(2, self.positions.view(-1, 1, 1, 1).expand_as(new), new)
        if call.window not in self._masks:
            distance = self.positions[:, None] - torch.arange(self.span, device=keys.device)
            self._masks[call.window] = additive(distance >= 0, distance, call)[:, None, None]
        # The heads that share a KV head become its queries, so the cache is read once.
        query = call.query[0, :, :count].transpose(0, 1).unflatten(1, (kv_heads, -1))
        keys, values = keys[:count, :, : self.span], values[:count, :, : self.span]
        mask = self._masks[call.window]
        if needs_widening(query):
            query, keys, values = query.float(), keys.float(), values.float()
        if query.is_cpu and query.dtype == torch.float32:  # faster than SDPA for so few queries
            scores = (query * (call.scale or query.shape[-1] ** -0.5)) @ keys.mT
            output = scores.add_(mask).softmax(-1) @ values
        else:
            output = F.scaled_dot_product_attention(query, keys, values, mask, scale=call.scale)
        return output.flatten(1, 2).transpose(0, 1)[None].to(call.query.dtype)
