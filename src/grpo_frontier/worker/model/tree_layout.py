"""Attention over a prefix tree, in which each token sees its ancestors."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from grpo_frontier.ops.transfer import send
from grpo_frontier.worker.model import mixers, varlen
from grpo_frontier.worker.model.attention import Call, Layout, attend, causal_mask, tree_mask
from grpo_frontier.worker.model.mixers import State, TreeMixing
from grpo_frontier.worker.model.prefix_tree import PrefixTree

# Short branches share a masked call up to this many tokens; a longer one gets a call of its own.
BLOCK_TOKENS = 192
# One call for all branches gives each a copy of its ancestors: up to this many times the tree.
_MOST_COPIES = 4
VARLEN_DEVICES = {"cuda"}
# Whether variable-length attention takes that type and (heads, kv heads, key size, value size).
HasVarlen = Callable[[torch.device, torch.dtype, tuple[int, ...]], bool]


@dataclass
class _Block:
    """Consecutive nodes. Their ancestors outside the block are all ancestors of the first."""

    start: int
    size: int
    above: Tensor
    is_chain: bool = True
    masks: dict[int | None, Any] = field(default_factory=dict)  # by window; shared by the layers


class TreeLayout:
    """Each token attends to its ancestors, at a cost that follows the branches' own lengths."""

    def __init__(
        self,
        tree: PrefixTree,
        device: torch.device,
        has_varlen: HasVarlen,
        taken: set[str] | None = None,
    ) -> None:
        self._tree, self._device, self._has_varlen = tree, device, has_varlen
        copies = sum(len(path) for path, _ in tree.branches) / max(1, len(tree.tokens))
        self._taken = set() if taken is None else taken  # it gets the names of the kernels
        self._may_be_one_call = copies <= _MOST_COPIES

    def __call__(self, call: Call) -> Tensor:
        query, key, value = call.query, call.key, call.value
        if self._may_be_one_call:
            sizes = query.shape[1], key.shape[1], key.shape[3], value.shape[3]
            if self._has_varlen(query.device, query.dtype, sizes):
                self._taken.add("flash")
                return self._branches(call)
        self._taken.add("sdpa")
        return self._blocks(call)

    def mix(self, mixer: nn.Module, hidden: Tensor) -> Tensor:
        """A recurrent layer's output, for the row's tokens [T, H]."""
        return self._mixing(mixer, hidden)

    @cached_property
    def _mixing(self) -> TreeMixing:
        return TreeMixing(self._tree, self._device)

    @cached_property
    def _branches(self) -> Layout:
        return _Branches(self._tree, self._device)

    @cached_property
    def _blocks(self) -> Layout:
        return _Blocks(self._tree, self._device)


class WatchedLayout:
    """A tree's layout that notes what the layers ask of it."""

    def __init__(self, layout: Any) -> None:
        self._layout, self.calls = layout, list[Call]()
        self.states: list[State] = []  # of each recurrent layer, for one sequence
        self.steps: list[tuple[Tensor, Tensor]] = []  # its output token by token, and at once

    def __call__(self, call: Call) -> Tensor:
        self.calls.append(call)
        return self._layout(call)

    def mix(self, mixer: nn.Module, hidden: Tensor) -> Tensor:
        with torch.no_grad():
            start, *tokens = hidden[None, :4].split([2, 1, 1], 1)
            outputs = [mixers.run(mixer, start, state := State())]
            state.in_place = True
            outputs += [mixers.run(mixer, token, state) for token in tokens]
        self.states.append(state)
        output: Tensor = self._layout.mix(mixer, hidden)
        self.steps.append((torch.cat(outputs, 1)[0], output[:4].detach()))
        return output


class _Branches:
    """One call of variable-length attention: a branch's queries end where its keys do."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        own = [len(path) - shared for path, shared in tree.branches]
        whole = [len(path) for path, _ in tree.branches]
        nodes = [node for path, _ in tree.branches for node in path]
        self._nodes, self._longest = send(torch.tensor(nodes), device), (max(own), max(whole))
        offsets = [[0, *accumulate(lengths)] for lengths in (own, whole)]
        self._offsets = [send(torch.tensor(x, dtype=torch.int32), device) for x in offsets]

    def __call__(self, call: Call) -> Tensor:
        query, key, value = (x[0].transpose(0, 1) for x in (call.query, call.key, call.value))
        output: Tensor = varlen.kernel()(
            query,
            key.index_select(0, self._nodes),
            value.index_select(0, self._nodes),
            *self._offsets,
            *self._longest,
            scale=call.scale,
            window_size=((call.window or 0) - 1, 0),
            enable_gqa=True,
        )
        return output.transpose(0, 1)[None]


@cache
def varlen_works(device: torch.device, dtype: torch.dtype, sizes: tuple[int, ...]) -> bool:
    """Whether it gives the blocks' outputs and gradients, with and without a window."""
    if device.type not in VARLEN_DEVICES:
        return False
    heads, kv_heads, size, value_size = sizes
    tree = PrefixTree.of([[1, 2, 3, 4, 5], [1, 2, 3, 6, 7, 8], [9, 9]])
    shapes = (heads, size), (kv_heads, size), (kv_heads, value_size)

    def results(kind: Callable[[PrefixTree, torch.device], Layout]) -> list[Tensor]:
        found, layout = [], kind(tree, device)
        for window in (None, 3):
            some = (varlen.some_states(1, h, 10, d, dtype=dtype, device=device) for h, d in shapes)
            query, key, value = leaves = [states.requires_grad_() for states in some]
            output = layout(Call(query, key, value, 0.8 * size**-0.5, window, None))
            found += [output, *torch.autograd.grad(output, leaves, output.detach() / heads)]
        return found

    # Its first call may come from sampling, or from a layer whose activations are recomputed.
    unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with torch.inference_mode(False), torch.enable_grad(), unhooked:
        return varlen.agrees(partial(results, _Branches), results(_Blocks))


class _Blocks:
    """A call for each long branch, and a masked one for each run of short ones."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self._ends = send(torch.tensor(tree.ends), device)
        self._positions = send(torch.tensor(tree.positions, dtype=torch.int32), device)
        self._blocks: list[_Block] = []
        for path, shared in tree.branches:
            size = len(path) - shared
            if self._blocks and self._blocks[-1].size + size <= BLOCK_TOKENS:
                self._blocks[-1].size += size
                self._blocks[-1].is_chain = False
            else:
                above = send(torch.tensor(path[:shared], dtype=torch.long), device)
                self._blocks.append(_Block(path[shared], size, above))
        self._above = torch.cat([block.above for block in self._blocks])

    def __call__(self, call: Call) -> Tensor:
        sizes = [block.size for block in self._blocks]
        above = self._above
        depths = [len(block.above) for block in self._blocks]

        def with_ancestors(states: Tensor) -> list[Tensor]:
            # One gather and one split: slicing per block would cost a whole gradient per block.
            pairs = zip(
                states.index_select(2, above).split(depths, 2), states.split(sizes, 2), strict=True
            )
            return [torch.cat(pair, 2) if pair[0].numel() else pair[1] for pair in pairs]

        queries = call.query.split(sizes, 2)
        pieces = zip(
            self._blocks, queries, *map(with_ancestors, (call.key, call.value)), strict=True
        )
        outputs = [
            attend(
                query, key, value, self._mask(block, replace(call, query=query)), call.scale
            ).transpose(1, 2)
            for block, query, key, value in pieces
        ]
        return (torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]).transpose(1, 2)

    def _mask(self, block: _Block, call: Call) -> Any:
        if call.window not in block.masks and block.is_chain:
            block.masks[call.window] = causal_mask(len(block.above) + block.size, call)
        elif call.window not in block.masks:
            own = torch.arange(block.start, block.start + block.size, device=self._ends.device)
            keys = torch.cat([block.above, own])
            block.masks[call.window] = tree_mask(own, keys, self._ends, self._positions, call)
        return block.masks[call.window]
