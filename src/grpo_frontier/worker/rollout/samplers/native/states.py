"""The recurrent states of a hybrid model's running rows, by slot."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from grpo_frontier.ops.transfer import send
from grpo_frontier.worker.model import mixers
from grpo_frontier.worker.model.mixers import State


class RecurrentStates:
    """A layer's are allocated when it first calls, since only then are their shapes known."""

    def __init__(self, slots: int) -> None:
        self._slots, self._layers = slots, dict[nn.Module, State]()

    @property
    def pools(self) -> list[Tensor]:
        return [pool for state in self._layers.values() for pool in state.tensors.values()]

    def start(self, mixer: nn.Module, hidden: Tensor, slot: int) -> Tensor:
        """The layer's output for the first tokens [T, H] of the sequence in that slot."""
        output = mixers.run(mixer, hidden[None], state := State())
        if mixer not in self._layers:
            self._layers[mixer] = state.repeated(self._slots)
        for key, pool in self._layers[mixer].tensors.items():
            pool[slot] = state.tensors[key][0]
        return output[0]

    def go_on(self, mixer: nn.Module, hidden: Tensor, first: int = 0) -> Tensor:
        """The same for the next tokens [B, T, H] of the sequences in the slots from `first`."""
        pools = self._layers[mixer].tensors
        own = {key: pool[first : first + len(hidden)] for key, pool in pools.items()}
        return mixers.run(mixer, hidden, State(own, in_place=True))

    def copy(self, moves: list[tuple[int, int]]) -> None:
        """From the first slot of each pair to the second. All are read before any is written."""
        if moves and (pools := self.pools):
            sources, targets = send(torch.tensor(moves), pools[0].device).T
            for pool in pools:
                pool.index_copy_(0, targets, pool.index_select(0, sources))

    def saved(self) -> Callable[[], None]:
        """A function that puts them back as they are now. Meanwhile they wait on the host."""
        copies = [(pool, pool.to("cpu", copy=True)) for pool in self.pools]

        def restore() -> None:
            for pool, before in copies:
                pool.copy_(before)

        return restore
