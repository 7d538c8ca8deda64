"""Where optimizer state is kept: beside the weights, or on the host or a disk behind a buffer.

Either way, the tensors of one name and dtype lie end to end in one flat array.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from grpo_frontier.spec import OffloadSpec
from grpo_frontier.worker.optim.types import Layout, Optimizer, Span, Storage
from grpo_frontier.worker.runtime.scratch import read_tensor, scratch_file, write_tensor

_Array = tuple[str, torch.dtype]
_Extents = dict[_Array, range]
_Buffers = dict[_Array, Tensor]
_WHOLE = slice(None)
_HALVES = slice(0, None, 2), slice(1, None, 2)  # the windows that each takes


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
        self.resident = list(arrays.values())
        self._state = {
            parameter: {name: arrays[at.array][at.start : at.stop] for name, at in own.items()}
            for parameter, own in places.items()
        }

    def windows(self, only: str | None = None) -> Iterator[list[Span]]:
        wanted = [only] if only else self._state
        yield [Span(parameter, _WHOLE, self._state[parameter]) for parameter in wanted]

    def read(self, parameter: str, name: str) -> Tensor:
        return self._state[parameter][name].view(self._layout[parameter][name].shape)

    def write(self, parameter: str, name: str, value: Tensor) -> None:
        self.read(parameter, name).copy_(value)


class Backing(Protocol):
    """Bytes that start as zeros, away from the device."""

    resident: list[Tensor]

    def read(self, into: Tensor, offset: int) -> None: ...

    def write(self, values: Tensor, offset: int) -> None: ...


class OnDisk:
    def __init__(self, folder: Path, size: int) -> None:
        self._file = scratch_file(folder, size)
        self.resident: list[Tensor] = []

    def read(self, into: Tensor, offset: int) -> None:
        read_tensor(self._file, into, offset)

    def write(self, values: Tensor, offset: int) -> None:
        write_tensor(self._file, values, offset)


class OnHost:
    """Only the buffer is pinned: torch rounds pinned memory up to a power of two."""

    def __init__(self, size: int) -> None:
        self._bytes = torch.zeros(size, dtype=torch.uint8)
        self.resident = [self._bytes]

    def read(self, into: Tensor, offset: int) -> None:
        into.copy_(self._like(into, offset))

    def write(self, values: Tensor, offset: int) -> None:
        self._like(values, offset).copy_(values)

    def _like(self, tensor: Tensor, offset: int) -> Tensor:
        return self._bytes[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape)


class StreamedStorage:
    """The buffer has two halves, which windows take in turn: one is updated while the other is
    written back and filled again.

    State is cut to fit a half between blocks of `granule` elements, or with None not cut.
    """

    def __init__(
        self,
        layout: Layout,
        device: torch.device,
        backing: Callable[[int], Backing],
        buffer_mib: int,
        granule: int | None,
        pin_memory: bool = True,
    ) -> None:
        self._layout, self._device = layout, device
        self._places, sizes = _arrange(layout)
        self._arrays = {key: backing(n * key[1].itemsize) for key, n in sizes.items()}
        choices = {None: self._places} | {name: {name: own} for name, own in self._places.items()}
        self._windows = {
            only: list(_windows(places, buffer_mib * 2**20 // 2, granule))
            for only, places in choices.items()
        }
        on_cuda = device.type == "cuda"
        self._streams = [torch.cuda.Stream(device) if on_cuda else None for _ in _HALVES]
        self._halves = [
            _buffers(
                [window for each in self._windows.values() for window in each[half]],
                pin_memory=pin_memory and on_cuda,
            )
            for half in _HALVES
        ]
        kept = (tensor for array in self._arrays.values() for tensor in array.resident)
        self.resident = [*(buffer for half in self._halves for buffer in half.values()), *kept]

    def windows(self, only: str | None = None) -> Iterator[list[Span]]:
        windows, halves = self._windows[only], self._halves
        if self._device != torch.device("cpu"):
            halves = [_buffers(windows[half], device=self._device) for half in _HALVES]
        for stream in filter(None, self._streams):  # earlier work may still use that memory
            stream.wait_stream(torch.cuda.current_stream())
        extents = [*map(_extents, windows), {}, {}]
        # A file and a thread for each array, since writers of one file wait for each other.
        with ThreadPoolExecutor(max(1, 2 * len(self._arrays))) as threads:

            def swap(half: int, done: _Extents, wanted: _Extents) -> Iterator[None]:
                return threads.map(partial(self._swap, half, done, wanted), done | wanted)

            swaps = [swap(half, {}, extents[half]) for half in (0, 1)]
            for number, window in enumerate(windows):
                half, own = number % 2, extents[number]
                list(swaps[half])
                with _copied(self._halves[half], halves[half], own, self._streams[half]):
                    yield [_span(part, halves[half], own) for part in window]
                swaps[half] = swap(half, own, extents[number + 2])
            list(chain(*swaps))

    def _swap(self, half: int, done: _Extents, wanted: _Extents, key: _Array) -> None:
        if stream := self._streams[half]:
            stream.synchronize()
        array, buffer = self._arrays[key], self._halves[half][key]
        for move, extents in ((array.write, done), (array.read, wanted)):
            if run := extents.get(key):
                move(buffer[: len(run)], run.start * buffer.itemsize)

    def read(self, parameter: str, name: str) -> Tensor:
        (shape, dtype), at = self._layout[parameter][name], self._places[parameter][name]
        values = torch.empty(shape, dtype=dtype)
        self._arrays[at.array].read(values, at.start * dtype.itemsize)
        return values

    def write(self, parameter: str, name: str, value: Tensor) -> None:
        at = self._places[parameter][name]
        self._arrays[at.array].write(value, at.start * value.itemsize)


def place_state(
    spec: OffloadSpec, device: torch.device, optimizer: Optimizer, backing: Callable[[int], Backing]
) -> Callable[[Layout], Storage]:
    """How an engine is to keep that optimizer's state. `backing` holds it if it is streamed."""
    if not spec.streams_state:
        return lambda state: MemoryStorage(state, device)
    granule = optimizer.granule if optimizer.elementwise else None
    size, is_pinned = spec.disk_buffer_mib, spec.pin_memory or spec.moments_to_disk
    return lambda state: StreamedStorage(state, device, backing, size, granule, is_pinned)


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
    places: dict[str, dict[str, _Place]], capacity: int, granule: int | None
) -> Iterator[list[_Part]]:
    """Consecutive parts of at most `capacity` bytes, unless one that cannot be cut is larger."""
    window: list[_Part] = []
    bytes_left = capacity
    for parameter, own in places.items():
        nbytes = sum((at.stop - at.start) * at.array[1].itemsize for at in own.values())
        cuts = granule is not None and nbytes > 0
        units = max(at.stop - at.start for at in own.values()) // (granule or 1) if cuts else 1
        unit_bytes, done = nbytes // units, 0
        while done < units:
            if window and bytes_left < unit_bytes:
                yield window
                window, bytes_left = [], capacity
            count = min(units - done, bytes_left // unit_bytes) if cuts else 1
            run = slice(done * granule, (done + count) * granule) if granule and cuts else _WHOLE
            parts = {name: _cut(at, done, count, units) for name, at in own.items()}
            window.append(_Part(parameter, run, parts))
            done, bytes_left = done + count, bytes_left - count * unit_bytes
    yield window


def _cut(place: _Place, first: int, count: int, units: int) -> _Place:
    """Of the `units` equal parts of a place, `count` from the `first` on."""
    size = (place.stop - place.start) // units
    return _Place(place.array, place.start + first * size, place.start + (first + count) * size)


def _extents(window: list[_Part]) -> _Extents:
    """The run of each array that a window covers."""
    extents: _Extents = {}
    for array, start, stop in (place for part in window for place in part.places.values()):
        extents[array] = range(extents[array].start if array in extents else start, stop)
    return extents


def _buffers(windows: list[list[_Part]], **options: Any) -> _Buffers:
    """With room for any one of those windows."""
    longest: Counter[_Array] = Counter()
    for window in windows:
        longest |= Counter({key: len(run) for key, run in _extents(window).items()})
    return {key: torch.empty(size, dtype=key[1], **options) for key, size in longest.items()}


@contextmanager
def _copied(
    host: _Buffers, device: _Buffers, extents: _Extents, stream: torch.cuda.Stream | None
) -> Iterator[None]:
    """To the device and back, on a stream that runs beside the other half's copies and update."""

    def copy(target: _Buffers, source: _Buffers) -> None:
        with torch.cuda.stream(stream) if stream else nullcontext():
            for key, run in extents.items() if target is not source else ():
                target[key][: len(run)].copy_(source[key][: len(run)], non_blocking=True)

    copy(device, host)
    if stream:
        torch.cuda.current_stream().wait_stream(stream)
    yield
    if stream:
        stream.wait_stream(torch.cuda.current_stream())
    copy(host, device)


def _span(part: _Part, loaded: _Buffers, extents: _Extents) -> Span:
    state = {
        name: loaded[array].narrow(0, start - extents[array].start, stop - start)
        for name, (array, start, stop) in part.places.items()
    }
    return Span(part.parameter, part.elements, state)
