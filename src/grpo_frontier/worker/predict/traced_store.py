"""A weight store that writes nothing. What it pages in and out goes into the trace."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor

from grpo_frontier.spec.prediction import WEIGHTS
from grpo_frontier.worker.model.weight_store import SHARD_BYTES, WeightStore
from grpo_frontier.worker.predict.fake_tensors import FakeTensors
from grpo_frontier.worker.predict.trace import Block
from grpo_frontier.worker.predict.work import FILE, Operation


class TracedStore(WeightStore):
    def __init__(self, fakes: FakeTensors, host_bytes: int) -> None:
        super().__init__(Path(), host_bytes)
        self._fakes, self._trace = fakes, fakes.trace
        self._sizes: dict[int, int] = {}  # this and the next are by a tensor's address
        self._pages: dict[int, Block] = {}

    def is_in_file(self, tensor: Tensor) -> bool:
        return tensor.data_ptr() in self._sizes

    def write(self, tensor: Tensor) -> Tensor:
        tensor.cpu()
        mapped = self._fakes.without_memory(tensor)
        self._sizes[mapped.data_ptr()] = mapped.nbytes
        return mapped

    def page_in(self, tensors: Iterable[Tensor]) -> None:
        for address in (tensor.data_ptr() for tensor in tensors if self.is_in_file(tensor)):
            if address not in self._pages:
                self._pages[address] = self._trace.allocate(self._sizes[address], False, WEIGHTS)
                self._trace.work.add(Operation(FILE, sizes=(self._sizes[address],)))

    def page_out(self, tensors: Iterable[Tensor] | None = None) -> None:
        for address in [*self._pages] if tensors is None else map(Tensor.data_ptr, tensors):
            if address in self._pages:
                self._trace.free(self._pages.pop(address))

    @contextmanager
    def paged_out(self) -> Iterator[None]:
        """As when a whole model is saved, which holds the most."""
        self.page_out()
        shard = max(min(SHARD_BYTES, self.file_bytes), *self._sizes.values(), 0)
        pages = self._trace.allocate(shard, False, WEIGHTS)
        yield
        self._trace.free(pages)

    def in_background(self, job: Callable[[], None]) -> Future[None]:
        """A thread would escape the trace."""
        job()
        done: Future[None] = Future()
        done.set_result(None)
        return done
