"""A prefix tree in chunks of consecutive nodes, each of which attends to the chunks before it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from grpo_frontier.ops.transfer import send
from grpo_frontier.worker.model.attention import Call, attend, causal_mask, tree_mask
from grpo_frontier.worker.model.prefix_tree import PrefixTree

Nodes = slice | Tensor  # a slice takes no copy


@dataclass(frozen=True)
class Chunk:
    """Every ancestor that its nodes have outside it is an ancestor of its first node."""

    rows: slice
    ancestors: Tensor  # of its first node, by position
    lowest_position: int
    is_chain: bool  # each of its nodes follows the one before
    ends: Tensor  # this and the next are of the whole tree
    positions: Tensor

    def visible(self, call: Call) -> tuple[Nodes, Any]:
        """The nodes that some node of the chunk attends to, and the mask over them."""
        start, stop = self.rows.start, self.rows.stop
        first = max(0, self.lowest_position - call.window + 1) if call.window else 0
        if self.is_chain and len(self.ancestors) == start:  # all earlier nodes are ancestors
            return slice(first, stop), causal_mask(stop - first, call)
        own = torch.arange(start, stop, device=self.ancestors.device)
        nodes = torch.cat([self.ancestors[first:], own])
        if self.is_chain:
            return nodes, causal_mask(len(nodes), call)
        return nodes, tree_mask(own, nodes, self.ends, self.positions, call)


def chunks_of(tree: PrefixTree, size: int, device: torch.device) -> list[Chunk]:
    ends = send(torch.tensor(tree.ends), device)
    positions = send(torch.tensor(tree.positions, dtype=torch.int32), device)
    paths = [(path[-1], send(torch.tensor(path), device)) for path, _ in tree.branches]
    chunks = []
    for start in range(0, len(tree.tokens), size):
        rows = slice(start, min(start + size, len(tree.tokens)))
        last, path = next(branch for branch in paths if start <= branch[0])
        ancestors, lowest = path[: tree.positions[start]], min(tree.positions[rows])
        chunks.append(Chunk(rows, ancestors, lowest, rows.stop - 1 <= last, ends, positions))
    return chunks


class KeysAndValues:
    """One layer's, for the whole tree."""

    def __init__(self, tokens: int) -> None:
        self._keys, self._values = _States(tokens), _States(tokens)

    def store(self, chunk: Chunk, call: Call) -> None:
        self._keys.store(chunk.rows, call.key)
        self._values.store(chunk.rows, call.value)

    def attend(self, chunk: Chunk, call: Call) -> Tensor:
        """The chunks before this one must be stored. Backward, the later ones must be done."""
        self.store(chunk, call)
        nodes, mask = chunk.visible(call)
        key = _Read.apply(call.key, self._keys, chunk.rows, nodes)
        value = _Read.apply(call.value, self._values, chunk.rows, nodes)
        return attend(call.query, key, value, mask, call.scale)


@dataclass
class _States:
    """Keys or values [1, kv heads, tokens, d], and the sum of their gradients so far."""

    tokens: int
    whole: Any = None
    gradient: Any = None

    def store(self, rows: slice, new: Tensor) -> None:
        if self.whole is None:
            self.whole = new.new_empty(1, new.shape[1], self.tokens, new.shape[3])
        self.whole[:, :, rows] = new.detach()


class _Read(torch.autograd.Function):
    """Gives the stored states of `nodes`. Only those of `rows` pass their gradient on for now."""

    @staticmethod
    def forward(ctx: Any, new: Tensor, states: _States, rows: slice, nodes: Nodes) -> Tensor:
        ctx.given = states, rows, nodes
        return states.whole[:, :, nodes].detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        states, rows, nodes = ctx.given
        if states.gradient is None:
            dtype = torch.promote_types(upstream.dtype, torch.float32)
            states.gradient = torch.zeros_like(states.whole, dtype=dtype)
        states.gradient[:, :, nodes] += upstream
        return states.gradient[:, :, rows].to(upstream.dtype, copy=True), None, None, None
