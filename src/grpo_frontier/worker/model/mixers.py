"""The layers of a hybrid model that mix tokens by a recurrent state, and not by attention.

Each is found by its short convolution. It keeps its own code and kernels, and only the state that
it starts from is ours. On a packed row it hands its input to the layout, as attention does.
Jamba, and hybrids whose attention has no positions, such as Nemotron-H, take the fallback instead.
"""

from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from grpo_frontier.ops.transfer import send
from grpo_frontier.worker.model.prefix_tree import PrefixTree

_MOST_PADDING = 32  # tokens that a sequence may be shorter than others in its batch


@dataclass
class State:
    """One layer's, for a batch. Its methods are those that the layer calls on transformers' cache.

    Unless it is `in_place`, no tensor is overwritten, so a gradient passes through it.
    """

    tensors: dict[tuple[str, int], Tensor] = field(default_factory=dict)
    in_place: bool = False

    def repeated(self, count: int) -> "State":
        return State({key: x.repeat_interleave(count, 0) for key, x in self.tensors.items()})

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.tensors.get(("conv", state_idx))

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.tensors.get(("recurrent", state_idx))

    def update_conv_state(
        self, inputs: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int
    ) -> Tensor:
        """Returns the inputs, after those that came before them."""
        before = self.get_conv_state(layer_idx, state_idx)
        if before is None:
            before = inputs.new_zeros(*inputs.shape[:-1], conv_kernel_size)
        inputs = torch.cat([before, inputs], -1)
        self._keep(("conv", state_idx), inputs[..., -conv_kernel_size:].contiguous())
        return inputs

    def update_recurrent_state(self, new: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        self._keep(("recurrent", state_idx), new)
        return new

    def is_recording_past(self, layer_idx: int) -> bool:
        return not self.in_place  # a layer then leaves the state that it was given as it is

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0

    def increase_count(self, layer_idx: int, state_idx: int = 0) -> None:
        pass

    def _keep(self, key: tuple[str, int], new: Tensor) -> None:
        self.tensors[key] = self.tensors[key].copy_(new) if self.in_place else new


def find(model: nn.Module) -> list[Any]:
    return [m for m in model.modules() if any(isinstance(x, nn.Conv1d) for x in m.children())]


def install(model: nn.Module) -> None:
    for mixer in find(model):
        mixer.forward = partial(_forward, mixer)


def _forward(mixer: Any, hidden_states: Tensor, *args: Any, layout: Any = None, **more: Any) -> Any:
    if layout is None:
        return type(mixer).forward(mixer, hidden_states, *args, **more)
    return layout.mix(mixer, hidden_states[0])[None]


def run(mixer: Any, hidden: Tensor, state: State) -> Tensor:
    """On [B, T, H]. It leaves in `state` what the next tokens would start from."""
    return type(mixer).forward(mixer, hidden, cache=state)


class TreeMixing:
    """A start that branches share is computed once, and their rests go on from it as batches."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self._parts: list[tuple[Tensor, list[Tensor]]] = []
        computed: list[int] = []
        for paths, shared in _sharing(tree):
            rests = sorted((path[shared:] for path in paths if path[shared:]), key=len)
            batches = [_padded([*x]) for _, x in groupby(rests, lambda r: len(r) // _MOST_PADDING)]
            computed += paths[0][:shared] + [node for b in batches for row in b for node in row]
            start, *others = (
                send(torch.tensor(x), device) for x in ([paths[0][:shared]], *batches)
            )
            self._parts.append((start, others))
        first = {node: place for place, node in reversed([*enumerate(computed)])}
        self._places = send(torch.tensor([first[n] for n in range(len(tree.tokens))]), device)

    def __call__(self, mixer: nn.Module, hidden: Tensor) -> Tensor:
        outputs = []
        for start, batches in self._parts:
            outputs.append(run(mixer, hidden[start], state := State()))
            outputs += [run(mixer, hidden[nodes], state.repeated(len(nodes))) for nodes in batches]
        return torch.cat([x.flatten(0, 1) for x in outputs]).index_select(0, self._places)


def _sharing(tree: PrefixTree) -> list[tuple[list[list[int]], int]]:
    """Runs of branches, and the length that each shares. A branch joins if that saves tokens."""
    runs: list[tuple[list[list[int]], int]] = []
    for path, shared in tree.branches:
        paths, length = runs[-1] if runs else ([], 0)
        if shared and len(paths) * min(length, shared) >= (len(paths) - 1) * length:
            runs[-1] = [*paths, path], min(length, shared)
        else:
            runs.append(([path], len(path)))
    return runs


def _padded(rows: list[list[int]]) -> list[list[int]]:
    """To at least two tokens, since the kernel for a single one may have no backward pass."""
    width = max(2, *map(len, rows))
    return [row + row[-1:] * (width - len(row)) for row in rows]
