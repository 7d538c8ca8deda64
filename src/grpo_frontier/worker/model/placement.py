"""Where a policy's weights are kept between uses."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from torch import Tensor

from grpo_frontier.errors import BadInput
from grpo_frontier.worker.model.streaming import StreamedModel
from grpo_frontier.worker.runtime.machine import MIB


class Placement:
    """All weights stay on the device.

    An update gets its weights from the engine. Everything else that runs or saves a policy asks
    the policy's placement first, and need not know where the weights come from.
    """

    streams = False  # some layers are fetched as they are needed, so no graph can be captured

    def model(self) -> AbstractContextManager[object]:
        """Inside, the policy can be run without gradient.

        Every process must enter together. Once inside, each may run as many passes as it likes.
        """
        return self.weights()

    def weights(self) -> AbstractContextManager[object]:
        """Inside, every weight can be read for saving, though it may not be on the device."""
        return nullcontext()

    def keep_layers(self, free: int, wanted: int | None) -> dict[str, Any]:
        """Keep so many on the device, or else all that `free` bytes hold. Says what took effect."""
        return {}

    def held(self, tensors: list[Tensor]) -> list[Tensor]:
        """Those of the model's tensors that take the device's memory."""
        return tensors


class OnDemand(Placement):
    """The weights are off the device, except while the model runs."""

    def __init__(self, streamed: StreamedModel) -> None:
        self._streamed, self._resident = streamed, 0

    @contextmanager
    def model(self) -> Iterator[None]:
        with self.weights(), self._streamed.running(self._resident):
            yield

    def keep_layers(self, free: int, wanted: int | None) -> dict[str, Any]:
        streamed = self._streamed
        fitting = streamed.layers_in(free - streamed.least)
        self._resident = min(len(streamed.sizes), fitting if wanted is None else wanted)
        self.streams = self._resident < len(streamed.sizes)
        fetched = sum(streamed.sizes[layer] for layer in streamed.streamed(self._resident))
        return {
            "offload.resident_layers": self._resident,
            "offload.pass_mib": round(fetched / MIB, 1),
        }


class Streamed(OnDemand):
    """Frozen weights that are streamed for the whole run, and so for the update too."""

    def __init__(self, streamed: StreamedModel, files: Sequence[str]) -> None:
        """`files` are those that the weights were read from."""
        super().__init__(streamed)
        self._stamps, self._running = {Path(f): _stamp(Path(f)) for f in files}, ExitStack()
        self._start()

    @contextmanager
    def model(self) -> Iterator[None]:
        self._check_files()
        yield

    @contextmanager
    def weights(self) -> Iterator[None]:
        self._check_files()
        self._running.close()
        try:
            yield
        finally:
            self._start()

    def keep_layers(self, free: int, wanted: int | None) -> dict[str, Any]:
        with self.weights():
            return super().keep_layers(free + self._streamed.least, wanted)

    def held(self, tensors: list[Tensor]) -> list[Tensor]:
        absent = self._streamed.absent(self._resident)
        return [tensor for tensor in tensors if tensor not in absent]

    def _check_files(self) -> None:
        """The run has its own copy, but its adapter is good only for the files as they were."""
        for file, stamp in self._stamps.items():
            if _stamp(file) != stamp:
                raise BadInput(
                    f"{file} has changed or vanished since the run read its weights from it. "
                    "Put it back as it was before you resume, since the adapter needs that base."
                )

    def _start(self) -> None:
        self._running.enter_context(self._streamed.running(self._resident))


def _stamp(file: Path) -> tuple[int, int] | None:
    return (file.stat().st_size, file.stat().st_mtime_ns) if file.exists() else None
