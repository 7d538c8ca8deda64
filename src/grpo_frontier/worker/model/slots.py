"""Two buffers on a GPU, which layers take in turn: one computes while the next is copied in.

A layer's weights are views of its buffer throughout. Whatever autograd has saved of them is
therefore right again once the layer has been copied back for the backward pass.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

_ALIGNMENT = 512  # bytes, as CUDA's allocator gives a tensor of its own
_PINNED_BYTES = 2**25  # of each of the two buffers through which a layer leaves the host


class Slots:
    def __init__(
        self, layers: Sequence[Sequence[Tensor]], device: torch.device, pin_memory: bool
    ) -> None:
        """`layers` has each one's tensors on the host."""
        on_cuda = device.type == "cuda"
        starts = [[0, *accumulate(t.nbytes + -t.nbytes % _ALIGNMENT for t in x)] for x in layers]
        sizes = (max((each[-1] for each in starts[slot::2]), default=0) for slot in (0, 1))
        slots = [torch.empty(size, dtype=torch.uint8, device=device) for size in sizes]
        self.views = [
            [
                slots[number % 2][start : start + t.nbytes].view(t.dtype).view(t.shape)
                for t, start in zip(tensors, starts[number], strict=False)
            ]
            for number, tensors in enumerate(layers)
        ]
        size, is_pinned = min(_PINNED_BYTES, len(slots[0])), pin_memory and on_cuda
        self._staging = [torch.empty(size, dtype=torch.uint8, pin_memory=is_pinned) for _ in slots]
        self._copies = [[*self._copies_of(*pair)] for pair in zip(layers, self.views, strict=True)]
        self._stream = torch.cuda.Stream(device) if on_cuda else None

    def fill(self, number: int) -> None:
        """Call it in the fetching thread, while that layer's buffer is unused. It blocks."""
        # For good: going back to a new thread's stream would put each process on GPU 0 as well.
        if self._stream:
            torch.cuda.set_stream(self._stream)
        for source, staged, target in self._copies[number]:
            staged.copy_(source)
            self._wait()  # for the piece before, whose buffer the next one takes
            target.copy_(staged, non_blocking=True)
        self._wait()

    def wait_until_unused(self) -> None:
        """For the work that the caller has queued on the device."""
        if self._stream:
            torch.cuda.current_stream(self._stream.device).synchronize()

    def _wait(self) -> None:
        if self._stream:
            self._stream.synchronize()

    def _copies_of(
        self, stored: Sequence[Tensor], views: Sequence[Tensor]
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Each piece of a layer, where it waits, and its place on the device."""
        pairs = zip(stored, views, strict=True)
        pieces = (p for pair in pairs for p in zip(*map(self._pieces, pair), strict=True))
        for count, (source, target) in enumerate(pieces):
            yield source, self._staging[count % 2][: len(source)], target

    def _pieces(self, tensor: Tensor) -> Sequence[Tensor]:
        return tensor.reshape(-1).view(torch.uint8).split(len(self._staging[0]))
