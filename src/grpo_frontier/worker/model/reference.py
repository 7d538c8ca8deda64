"""The policy as it was at the start, for the KL term."""

import copy
import mmap
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from grpo_frontier.spec import RunSpec
from grpo_frontier.worker.model.lora import adapter_off
from grpo_frontier.worker.model.policy import Policy
from grpo_frontier.worker.runtime.scratch import scratch_file, write_tensor

# `with reference() as policy:` makes it ready to run.
Reference = Callable[[], AbstractContextManager[Policy]]


def make_reference(
    policy: Policy,
    spec: RunSpec,
    scratch: Path,
    whole_weights: Callable[[], AbstractContextManager[object]],
) -> tuple[Reference | None, str]:
    """The reference and where it lives. Call it before an engine takes the weights over."""
    if not spec.algo.beta:
        return None, "absent"
    if spec.lora.rank:
        return partial(_adapter_off, policy, whole_weights), "adapter off"
    weights = [weight.detach() for weight in policy.parameters()]
    if not spec.offload.reference:
        resident = _copy_with(policy, [weight.clone() for weight in weights])
        return lambda: nullcontext(resident), "resident"
    if policy.on_cuda:
        host = [w.cpu().pin_memory() if spec.offload.pin_memory else w.cpu() for w in weights]
        return partial(_from_host, _copy_with(policy, host), host), "host"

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
    return partial(_from_disk, _copy_with(policy, views), mapped), "disk"


def _copy_with(policy: Policy, weights: list[Tensor]) -> Policy:
    pairs = zip(policy.parameters(), weights, strict=True)
    replaced: dict[int, Any] = {id(old): nn.Parameter(new, False) for old, new in pairs}
    return copy.deepcopy(policy, replaced | {id(policy.origin): None})


@contextmanager
def _adapter_off(
    policy: Policy, whole_weights: Callable[[], AbstractContextManager[object]]
) -> Iterator[Policy]:
    with whole_weights(), adapter_off(policy):
        yield policy


@contextmanager
def _from_host(reference: Policy, host: list[Tensor]) -> Iterator[Policy]:
    for weight, stored in zip(reference.parameters(), host, strict=True):
        weight.data = stored.to(reference.device, non_blocking=True)
    try:
        yield reference
    finally:
        for weight, stored in zip(reference.parameters(), host, strict=True):
            weight.data = stored


@contextmanager
def _from_disk(reference: Policy, mapped: mmap.mmap) -> Iterator[Policy]:
    try:
        yield reference
    finally:
        mapped.madvise(mmap.MADV_DONTNEED)  # the pages are read back when next touched
