"""Attention in one sampling step: rows that extend the cache, then prompts that enter it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from grpo_frontier.ops.widening import needs_widening
from grpo_frontier.worker.model.attention import Call, Layout, attend, causal_mask, tree_mask
from grpo_frontier.worker.rollout.samplers.native.cache import (
    CachePartition,
    KVCache,
    in_dtype,
    read,
)
from grpo_frontier.worker.rollout.samplers.native.kernels import ChooseKernel, Reach, Window
from grpo_frontier.worker.rollout.samplers.native.states import RecurrentStates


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
class Decoding:
    """Row i is the step's token i. It attends to its prompt, and to its own slot i.

    The rows of a group attend to their prompt together, so that it is read once. Each row's two
    results are then weighted by their shares of the softmax's sum.
    """

    choose_kernel: ChooseKernel
    partition: CachePartition
    row_span: int  # how much of each slot to read
    prompt_span: int
    wraps: bool  # under `rollout.window`, rows outgrow their slots
    positions: Tensor  # by row
    places: Tensor  # by row: where the cache takes this token
    lengths: Tensor  # by row: the tokens in its slot, with this one
    prompt_of: Tensor  # by row: its prompt's slot
    member_of: Tensor  # by row: its place among that prompt's rows
    members: Tensor  # [prompts, places]: the inverse of those two, with any row in the gaps
    prompt_lengths: Tensor  # by prompt
    _reaches: dict[int | None, tuple[Reach, Reach]] = field(default_factory=dict)
    _shares: dict[tuple[torch.Size, torch.dtype], Tensor] = field(default_factory=dict)

    def __call__(self, call: Call, pools: list[Tensor]) -> Tensor:
        partition, count = self.partition, len(self.lengths)
        query = call.query[0, :, :count].transpose(0, 1).unflatten(1, (call.key.shape[1], -1))
        if needs_widening(query):
            query = query.float()
        longest = partition.prompt_length + partition.row_length
        window = call.window if call.window and (self.wraps or call.window < longest) else None
        in_row, in_prompt = self._reach(window)
        heads, value_size = tuple(query.shape[1:]), call.value.shape[-1]
        kernel = self.choose_kernel(query.device, query.dtype, heads, value_size, bool(window))

        def over(queries: Tensor, first: int, length: int, reach: Reach) -> tuple[Tensor, Tensor]:
            slots = (pool[first : first + len(queries) * length] for pool in pools)
            keys, values = (
                in_dtype(x.unflatten(0, (-1, length))[:, : reach.span], query.dtype) for x in slots
            )
            return kernel(queries, keys, values, reach, call.scale or heads[2] ** -0.5)

        own, own_lse = over(query[:, None], 0, partition.row_length, in_row)
        first_prompt = partition.of_prompt(0, 0).start
        shared = over(self._grouped(query), first_prompt, partition.prompt_length, in_prompt)
        output, lse = (x[self.prompt_of, self.member_of] for x in shared)
        share = torch.sigmoid(own_lse[:, 0] - lse, out=self._share_like(lse, query.dtype))
        output = output.lerp_(own[:, 0], share[..., None])
        return in_dtype(output, call.query.dtype).flatten(1, 2).transpose(0, 1)[None]

    def _grouped(self, query: Tensor) -> Tensor:
        """[prompts, places, kv heads, heads to each, d]"""
        return query.index_select(0, self._flat_members).unflatten(0, self.members.shape)

    @cached_property
    def _flat_members(self) -> Tensor:
        return self.members.flatten()

    def _share_like(self, lse: Tensor, dtype: torch.dtype) -> Tensor:
        if (lse.shape, dtype) not in self._shares:
            self._shares[lse.shape, dtype] = lse.new_empty(lse.shape, dtype=dtype)
        return self._shares[lse.shape, dtype]

    def _reach(self, window: int | None) -> tuple[Reach, Reach]:
        if window not in self._reaches:
            in_row = Reach(self.row_span, self.lengths)
            in_prompt = Reach(self.prompt_span, self.prompt_lengths)
            if window:
                length = self.partition.row_length
                in_row.window = Window(window, self.places[:, None] % length, length)
                in_prompt.window = Window(window, self.positions[self.members])
            self._reaches[window] = in_row, in_prompt
        return self._reaches[window]


@dataclass
class PrefillLayout:
    """The next tokens of one sequence, whose earlier ones are in the cache."""

    cache: KVCache
    states: RecurrentStates
    slot: int
    places: Tensor  # of all its tokens so far, with these
    _layer: int = 0

    def __call__(self, call: Call) -> Tensor:
        count = call.query.shape[2]
        pools = self.cache.write(self._layer, self.places[-count:], call)
        self._layer += 1
        visible = self.places[-(count + call.window - 1) :] if call.window else self.places
        key, value = (read(pool, visible, call.query.dtype) for pool in pools)
        return attend(call.query, key, value, causal_mask(len(visible), call), call.scale)

    def mix(self, mixer: nn.Module, hidden: Tensor) -> Tensor:
        if len(hidden) == len(self.places):
            return self.states.start(mixer, hidden, self.slot)
        return self.states.go_on(mixer, hidden[None], self.slot)[0]


@dataclass
class StepLayout:
    cache: KVCache
    states: RecurrentStates
    slot_mapping: Tensor  # by token: where the cache takes it
    decoding: Decoding | None = None  # of the first tokens
    prompts: Layout | None = None  # attention among the tokens from `prompts_from` on
    prompts_from: int = 0
    extends: Tensor | None = None  # where those two ranges overlap: which tokens are really rows
    paths: Sequence[Tensor] = ()  # each new prompt's tokens, for recurrent layers
    _layer: int = 0

    def __call__(self, call: Call) -> Tensor:
        pools = self.cache.write(self._layer, self.slot_mapping, call)
        self._layer += 1
        if self.prompts is None:
            assert self.decoding
            return self.decoding(call, pools)

        start = self.prompts_from
        query, key, value = (x[:, :, start:] for x in (call.query, call.key, call.value))
        key, value = self.cache.as_stored(key), self.cache.as_stored(value)
        output = self.prompts(replace(call, query=query, key=key, value=value))
        if self.decoding is None:
            return output
        decoded = self.decoding(call, pools)
        count = decoded.shape[2]
        if self.extends is not None:
            decoded = decoded.where(self.extends[:, None], output[:, :, :count])
        return torch.cat([decoded, output[:, :, count - start :]], 2)

    def mix(self, mixer: nn.Module, hidden: Tensor) -> Tensor:
        """The new prompts take the slots after the running rows."""
        rows = len(self.decoding.lengths) if self.decoding else 0
        if not self.paths:
            return self.states.go_on(mixer, hidden[:, None])[:, 0]
        output = torch.empty_like(hidden)
        if rows:
            output[:rows] = self.states.go_on(mixer, hidden[:rows, None])[:, 0]
        for slot, path in enumerate(self.paths, rows):
            output[path] = self.states.start(mixer, hidden[path], slot)
        return output
