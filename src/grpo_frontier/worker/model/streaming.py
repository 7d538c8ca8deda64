"""Running a model whose weights wait in a store, with two of its layers on the device at a time.

On a CPU a layer is paged in and out. On a GPU it is copied into one of two slots. Either way the
next one is fetched in the background, in a forward pass and in a backward pass alike.
"""

import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from grpo_frontier.worker.model import quantized
from grpo_frontier.worker.model.slots import Slots
from grpo_frontier.worker.model.split import layers_of
from grpo_frontier.worker.model.weight_store import WeightStore

_ROWS_AT_ONCE = 16  # of an embedding; touching one can page in 2 MiB


class StreamedModel:
    """Make it while the weights have their shapes. Adapters and vectors are never streamed."""

    def __init__(
        self, model: Any, store: WeightStore, device: torch.device, pin_memory: bool
    ) -> None:
        self._model, self._store, self._device, self._pins = model, store, device, pin_memory
        matrices = {layer: _matrices(layer) for layer in layers_of(model)}
        owners = Counter(tensor for tensors in matrices.values() for tensor in tensors)
        own = ((layer, [t for t in each if owners[t] == 1]) for layer, each in matrices.items())
        self.layers = {layer: tensors for layer, tensors in own if tensors}
        self.sizes = {x: sum(t.nbytes for t in tensors) for x, tensors in self.layers.items()}

        embeddings = model.get_input_embeddings()
        embeddings = getattr(embeddings, "base_layer", embeddings)
        uses = sum(
            w is embeddings.weight for _, w in model.named_parameters(remove_duplicate=False)
        )
        self._looked_up = [embeddings] if isinstance(embeddings, nn.Embedding) and uses == 1 else []
        absent = self.absent(0)
        rest = sum(t.nbytes for t in quantized.held_tensors(model) if t not in absent)
        self._largest = max(self.sizes.values(), default=1)
        self.least = rest + 2 * self._largest  # on the device, with no layer resident

    def layers_in(self, spare: int) -> int:
        """How many layers can be resident in so many bytes beyond the `least`."""
        count = max(0, spare) // self._largest
        return len(self.sizes) if count + 2 >= len(self.sizes) else count

    def streamed(self, resident: int) -> list[nn.Module]:
        """Spread evenly, so that fetching also overlaps with the resident layers' work."""
        total, count = len(self.layers), max(0, len(self.layers) - resident)
        return [
            x for i, x in enumerate(self.layers) if (i + 1) * count // total > i * count // total
        ]

    def absent(self, resident: int) -> set[Tensor]:
        """The weights that have no lasting place on the device."""
        streamed = (tensor for layer in self.streamed(resident) for tensor in self.layers[layer])
        return {*streamed, *(embeddings.weight for embeddings in self._looked_up)}

    @contextmanager
    def running(self, resident: int) -> Iterator[None]:
        """The weights must be in the store or on the host, where they are again afterwards."""
        layers, absent = self.streamed(resident), self.absent(resident)
        staying = [t for t in quantized.held_tensors(self._model) if t not in absent]
        with ExitStack() as undo:
            undo.callback(self._store.page_out)

            def point(tensor: Tensor, data: Tensor) -> None:
                undo.callback(setattr, tensor, "data", tensor.data)
                tensor.data = data

            stored, slots = [[t.data for t in self.layers[layer]] for layer in layers], None
            if is_apart(self._device):
                for tensor in (tensor for tensor in staying if not tensor.is_cuda):
                    point(tensor, tensor.data.to(self._device))
                    self._store.page_out()
                for buffer in self._model.buffers():
                    buffer.data = buffer.to(self._device)
                slots = Slots(stored, self._device, self._pins)
                for layer, views in zip(layers, slots.views, strict=True):
                    for tensor, view in zip(self.layers[layer], views, strict=True):
                        point(tensor, view)
            self._store.page_in(staying)
            for embeddings in self._looked_up:
                table = embeddings.weight.data
                point(embeddings.weight, table.new_zeros((), device=self._device).expand_as(table))
                undo.enter_context(_looking_up(embeddings, table, self._store))
            fetcher = _Fetcher(self._store, stored, slots)
            undo.callback(fetcher.keep_only)
            for number, layer in enumerate(layers):
                before, after = (partial(hook, number) for hook in (fetcher.before, fetcher.after))
                undo.enter_context(layer.register_forward_pre_hook(before, prepend=True))
                undo.enter_context(layer.register_forward_hook(after))
            yield


def is_apart(device: torch.device) -> bool:
    """Whether it has a memory of its own, to which weights must be copied."""
    return torch.empty(0, device=device).is_cuda


def _matrices(layer: nn.Module) -> list[Tensor]:
    small = {w for name, w in layer.named_parameters() if w.ndim < 2 or "lora_" in name}
    return [tensor for tensor in quantized.held_tensors(layer) if tensor not in small]


@dataclass
class _Fetcher:
    store: WeightStore
    layers: list[list[Tensor]]  # as they lie in the store
    slots: Slots | None
    _fetches: dict[int, Future[None]] = field(default_factory=dict)

    def before(self, number: int, *_: Any) -> None:
        """After the last layer comes its own backward pass, or else the first layer again."""
        turns_back = torch.is_grad_enabled() and number + 1 == len(self.layers)
        self._need(number, number - 1 if turns_back else number + 1)

    def after(self, number: int, _: nn.Module, inputs: Any, output: Any) -> None:
        for tensor in output if isinstance(output, tuple | list) else [output]:
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                tensor.register_hook(lambda _: self._need(number, abs(number - 1)))

    def keep_only(self, *wanted: int) -> None:
        if self.slots:
            self.slots.wait_until_unused()
        for number in self._fetches.keys() - wanted:
            self._fetches.pop(number).result()
            self.store.page_out(self.layers[number])

    def _need(self, number: int, upcoming: int) -> None:
        """The host waits for the device at each layer, which keeps the order of copies plain.

        That takes microseconds, and a copy takes milliseconds.
        """
        upcoming %= len(self.layers)
        wanted = [number] if upcoming % 2 == number % 2 else [number, upcoming]  # by their slots
        self.keep_only(*wanted)
        start = time.perf_counter()
        for each in (each for each in wanted if each not in self._fetches):
            self._fetches[each] = self.store.in_background(partial(self._fetch, each))
            self.store.streamed_bytes += sum(tensor.nbytes for tensor in self.layers[each])
        self._fetches[number].result()
        self.store.wait_s += time.perf_counter() - start

    def _fetch(self, number: int) -> None:
        self.store.page_in(self.layers[number])
        if self.slots:
            self.slots.fill(number)
            self.store.page_out(self.layers[number])


@contextmanager
def _looking_up(embeddings: Any, table: Tensor, store: WeightStore) -> Iterator[None]:
    """For each call, the module gets a table of only the rows that it is asked for."""
    weight, placeholder, padding = embeddings.weight, embeddings.weight.data, embeddings.padding_idx

    @torch.inference_mode(False)
    def before(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        ids, rows = inputs[0], []
        for some in ids.flatten().cpu().split(_ROWS_AT_ONCE):
            rows.append(table.index_select(0, some))
            store.page_out([table])
        # `padding_idx` is a row of the whole table. An adapter reads it too, but after this call.
        weight.data, embeddings.padding_idx = torch.cat(rows).to(ids.device), None
        return torch.arange(ids.numel(), device=ids.device).view(ids.shape), *inputs[1:]

    def after(*_: Any) -> None:
        weight.data, embeddings.padding_idx = placeholder, padding

    with (
        embeddings.register_forward_pre_hook(before),
        embeddings.register_forward_hook(after, always_call=True),
    ):
        yield
