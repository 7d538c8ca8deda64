"""The processes of a data-parallel run, and the one collective that the trainer needs."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from grpo_frontier.errors import BadInput
from grpo_frontier.spec import RunSpec, sizing
from grpo_frontier.spec.cards import Card
from grpo_frontier.worker.runtime import torch_settings
from grpo_frontier.worker.runtime.interrupter import Interrupter, Stopped
from grpo_frontier.worker.runtime.ranks import STORE_VARIABLE

T = TypeVar("T")

# How long a process waits for the others, whose rewards or save may be slow. A process that has
# died is noticed without it, and budget.minutes ends a run that is stuck.
PATIENCE = timedelta(hours=6)


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    objects: dist.ProcessGroup | None = None  # over gloo: NCCL would copy them through the GPU
    interrupter: Interrupter = field(default_factory=Interrupter)

    @property
    def card(self) -> Card | None:
        if self.device.type != "cuda":
            return None
        gpu = torch.cuda.get_device_properties(self.device)
        return Card(gpu.total_memory / 2**30, (gpu.major, gpu.minor), gpu.name)

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This process's part, which may be empty. The parts join up again in rank order."""
        return items[
            len(items) * self.rank // self.size : len(items) * (self.rank + 1) // self.size
        ]

    def gather(self, items: Sequence[T]) -> list[T]:
        """Every process's items, in rank order, for every process.

        Raises `Stopped` if another process has announced a stop instead.
        """
        if self.size == 1:
            return list(items)
        with self.interrupter.held_off():
            parts = self._exchange(list(items))
            if any(part is None for part in parts):
                self.interrupter.all_know = True
                raise Stopped
        return [item for part in parts for item in part]

    def announce_stop(self) -> None:
        """In place of the `gather` that the other processes come to next."""
        self.interrupter.is_allowed = False
        if self.size > 1 and not self.interrupter.all_know:
            self._exchange(None)

    def _exchange(self, part: list[Any] | None) -> list[Any]:
        parts: list[Any] = [None] * self.size
        dist.all_gather_object(parts, part, self.objects)
        return parts


def join_world(spec: RunSpec, interrupter: Interrupter | None = None) -> World:
    """Take this process's device, and meet the others if the run needs a process group."""
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    device = _choose_device(spec, int(os.environ.get("LOCAL_RANK", 0)))
    if spec.deterministic:
        torch_settings.use_deterministic_kernels()
    objects = None
    if sizing.zero_stage(spec.offload, spec.train):
        options: dict[str, Any] = {"rank": rank, "world_size": size, "timeout": PATIENCE}
        if size == 1 or STORE_VARIABLE in os.environ:
            # On one machine nothing needs to listen beyond loopback, as a TCP store would.
            loopback = "lo" if sys.platform == "linux" else "lo0"
            os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = loopback
            path = os.environ.get(STORE_VARIABLE)
            options["store"] = dist.FileStore(path, size) if path else dist.HashStore()
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", **options)
        if size > 1:
            objects = dist.new_group(backend="gloo", timeout=PATIENCE)
    return World(device, rank, size, objects, interrupter or Interrupter())


def _choose_device(spec: RunSpec, local_rank: int) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if spec.device == "cpu" or (spec.device == "auto" and not gpus):
        return torch.device("cpu")
    if not gpus:
        raise BadInput(
            "device=cuda, but torch finds no GPU here. Use device=cpu or device=auto, or see what "
            "a GPU would hold with `grpo-frontier predict --gpu NAME`."
        )
    if local_rank >= gpus:
        raise BadInput(f"Each process needs a GPU, and there are {gpus}. Lower train.processes.")
    torch.cuda.set_device(local_rank)
    if spec.budget.device_gib:
        torch_settings.cap_allocator(local_rank, spec.budget.device_gib)
    torch_settings.pin_exact_sizes()
    return torch.device("cuda", local_rank)
