"""Where optimizer state is kept: in memory, or in files that pass through a small buffer.

Either way, the tensors of one name and dtype lie end to end in one flat array.
"""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from grpo_frontier.worker.optim.types import Layout, Span
from grpo_frontier.worker.runtime.scratch import read_tensor, scratch_file, write_tensor

_Array = tuple[str, torch.dtype]


class _Place(NamedTuple):
    array: _Array
    start: int  # in elements
    stop: int


class _Part(NamedTuple):
    """A `Span` that has not been read yet."""

    parameter: str
    elements: slice
    places: dict[str, _Place]


class MemoryStorage:
    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._layout, (places, sizes) = layout, _arrange(layout)
        arrays = {
            key: torch.zeros(size, dtype=key[1], device=device) for key, size in sizes.items()
        }
        self._state = {
            parameter: {name: arrays[at.array][at.start : at.stop] for name, at in own.items()}
            for parameter, own in places.items()
        }

    def windows(self) -> Iterator[list[Span]]:
        yield [Span(parameter, slice(None), state) for parameter, state in self._state.items()]

    def read(self, parameter: str, name: str) -> Tensor:
        return self._state[parameter][name].view(self._layout[parameter][name].shape)

    def write(self, parameter: str, name: str, value: Tensor) -> None:
        self.read(parameter, name).copy_(value)


class DiskStorage:
    """The state of an `elementwise` rule is cut to fit the buffer. Any other is kept whole."""

    def __init__(
        self, layout: Layout, device: torch.device, folder: Path, buffer_mib: int, elementwise: bool
    ) -> None:
        self._layout, self._device = layout, device
        self._places, sizes = _arrange(layout)
        self._files = {key: scratch_file(folder, n * key[1].itemsize) for key, n in sizes.items()}
        self._windows = list(_windows(self._places, buffer_mib * 2**20, elementwise))
        longest: Counter[_Array] = Counter()
        for window in self._windows:
            longest |= Counter({key: len(run) for key, run in _extents(window).items()})
        self._buffers = {
            key: torch.empty(longest[key], dtype=key[1], pin_memory=device.type == "cuda")
            for key in sizes
        }

    def windows(self) -> Iterator[list[Span]]:
        # A file and a thread for each array, since writers of one file wait for each other.
        with ThreadPoolExecutor(max(1, len(self._files))) as threads:
            for window in self._windows:
                extents = _extents(window)
                files = [self._files[key] for key in extents]
                hosts = [self._buffers[key][: len(run)] for key, run in extents.items()]
                offsets = [run.start * key[1].itemsize for key, run in extents.items()]
                list(threads.map(read_tensor, files, hosts, offsets))
                loaded = {key: h.to(self._device) for key, h in zip(extents, hosts, strict=True)}
                yield [_span(part, loaded, extents) for part in window]
                for host, updated in zip(hosts, loaded.values(), strict=True):
                    if updated is not host:
                        host.copy_(updated)
                list(threads.map(write_tensor, files, hosts, offsets))

    def read(self, parameter: str, name: str) -> Tensor:
        (shape, dtype), at = self._layout[parameter][name], self._places[parameter][name]
        into = torch.empty(shape, dtype=dtype)
        return read_tensor(self._files[at.array], into, at.start * dtype.itemsize)

    def write(self, parameter: str, name: str, value: Tensor) -> None:
        at = self._places[parameter][name]
        write_tensor(self._files[at.array], value, at.start * value.itemsize)


def _arrange(layout: Layout) -> tuple[dict[str, dict[str, _Place]], Counter[_Array]]:
    """Each tensor's place, and each array's length."""
    places: dict[str, dict[str, _Place]] = {parameter: {} for parameter in layout}
    sizes: Counter[_Array] = Counter()
    for parameter, types in layout.items():
        for name, kind in types.items():
            array = name, kind.dtype
            places[parameter][name] = _Place(array, sizes[array], sizes[array] + kind.numel)
            sizes[array] += kind.numel
    return places, sizes


def _windows(
    places: dict[str, dict[str, _Place]], capacity: int, elementwise: bool
) -> Iterator[list[_Part]]:
    """Consecutive parts of at most `capacity` bytes, unless one that cannot be cut is larger."""
    window: list[_Part] = []
    room = capacity
    for parameter, own in places.items():
        nbytes = sum((at.stop - at.start) * at.array[1].itemsize for at in own.values())
        cuts = elementwise and nbytes > 0
        units = next(at.stop - at.start for at in own.values()) if cuts else 1
        unit_bytes, done = nbytes // units, 0
        while done < units:
            if window and room < unit_bytes:
                yield window
                window, room = [], capacity
            count = min(units - done, room // unit_bytes) if cuts else 1
            run = slice(done, done + count) if cuts else slice(None)
            window.append(_Part(parameter, run, {n: _cut(at, run) for n, at in own.items()}))
            done, room = done + count, room - count * unit_bytes
    yield window


def _cut(place: _Place, elements: slice) -> _Place:
    run = range(place.start, place.stop)[elements]
    return _Place(place.array, run.start, run.stop)


def _extents(window: list[_Part]) -> dict[_Array, range]:
    """The run of each array that a window covers."""
    extents: dict[_Array, range] = {}
    for array, start, stop in (place for part in window for place in part.places.values()):
        extents[array] = range(extents[array].start if array in extents else start, stop)
    return extents


def _span(part: _Part, loaded: dict[_Array, Tensor], extents: dict[_Array, range]) -> Span:
    state = {
        name: loaded[array].narrow(0, start - extents[array].start, stop - start)
        for name, (array, start, stop) in part.places.items()
    }
    return Span(part.parameter, part.elements, state)
