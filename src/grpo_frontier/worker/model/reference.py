"""The policy as it was at the start, for the KL term."""

import copy
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from grpo_frontier.spec import RunSpec
from grpo_frontier.worker.model.lora import adapter_off
from grpo_frontier.worker.model.placement import Placement
from grpo_frontier.worker.model.policy import Policy
from grpo_frontier.worker.runtime.scratch import scratch_file, write_tensor


def make_reference(policy: Policy, spec: RunSpec, scratch: Path) -> tuple[Policy | None, str]:
    """The reference and where it lives. Call it before an engine takes the weights over."""
    if not spec.algo.beta:
        return None, "absent"
    if spec.lora.rank:
        reference = copy.copy(policy)
        reference.placement = _AdapterOff(policy)
        return reference, "adapter off"
    weights = [weight.detach() for weight in policy.parameters()]
    if not spec.offload.reference:
        return _copy_with(policy, [weight.clone() for weight in weights]), "resident"
    if policy.on_cuda:
        host = [w.cpu().pin_memory() if spec.offload.pin_memory else w.cpu() for w in weights]
        reference = _copy_with(policy, host)
        reference.placement = _OnHost(list(reference.parameters()), host, policy.device)
        return reference, "host"

    sizes = [-(-w.nbytes // 64) * 64 for w in weights]  # each starts on a cache line
    offsets = [sum(sizes[:i]) for i in range(len(sizes))]
    with scratch_file(scratch, sum(sizes)) as file:
        for weight, offset in zip(weights, offsets, strict=True):
            write_tensor(file, weight, offset)
        mapped = mmap.mmap(file.fileno(), 0)
    views = [
        torch.frombuffer(mapped, dtype=w.dtype, count=w.numel(), offset=offset).view(w.shape)
        for w, offset in zip(weights, offsets, strict=True)
    ]
    reference = _copy_with(policy, views)
    reference.placement = _OnDisk(mapped)
    return reference, "disk"


def _copy_with(policy: Policy, weights: list[Tensor]) -> Policy:
    pairs = zip(policy.parameters(), weights, strict=True)
    replaced: dict[int, Any] = {id(old): nn.Parameter(new, False) for old, new in pairs}
    return copy.deepcopy(policy, replaced | {id(policy.origin): None})


@dataclass
class _AdapterOff(Placement):
    policy: Policy

    @contextmanager
    def model(self) -> Iterator[None]:
        with self.policy.placement.model(), adapter_off(self.policy):
            yield


@dataclass
class _OnHost(Placement):
    parameters: list[nn.Parameter]
    on_host: list[Tensor]
    device: torch.device

    @contextmanager
    def model(self) -> Iterator[None]:
        for parameter, stored in zip(self.parameters, self.on_host, strict=True):
            parameter.data = stored.to(self.device, non_blocking=True)
        try:
            yield
        finally:
            for parameter, stored in zip(self.parameters, self.on_host, strict=True):
                parameter.data = stored


@dataclass
class _OnDisk(Placement):
    mapped: mmap.mmap

    @contextmanager
    def model(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.mapped.madvise(mmap.MADV_DONTNEED)  # the pages are read back when next touched
