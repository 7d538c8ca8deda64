"""The policy as it was at the start, for the KL term."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn

from grpo_frontier.spec import RunSpec
from grpo_frontier.worker.model.lora import adapter_off
from grpo_frontier.worker.model.placement import OnDemand, Placement
from grpo_frontier.worker.model.policy import Policy
from grpo_frontier.worker.model.streaming import StreamedModel


def make_reference(policy: Policy, spec: RunSpec) -> tuple[Policy | None, str]:
    """The reference and where it lives. Call it before an engine takes the weights over."""
    if not spec.algo.beta:
        return None, "absent"
    if spec.lora.rank:
        reference = copy.copy(policy)
        reference.placement = _AdapterOff(policy)
        return reference, "adapter off"
    store, is_offloaded = policy.origin.store, spec.offload.reference
    replaced: dict[int, Any] = {id(policy.origin): None, id(policy.placement): Placement()}
    for weight in policy.parameters():
        data = store.copy_of(weight) if is_offloaded else weight.data.to(policy.device, copy=True)
        replaced[id(weight)] = nn.Parameter(data, requires_grad=False)
    reference = copy.deepcopy(policy, replaced)
    if not is_offloaded:
        return reference, "resident"
    streamed = StreamedModel(reference.model, store, policy.device, spec.offload.pin_memory)
    reference.placement = OnDemand(streamed)
    return reference, "disk" if store.file_bytes else "host"


@dataclass
class _AdapterOff(Placement):
    policy: Policy

    @contextmanager
    def model(self) -> Iterator[None]:
        with self.policy.placement.model(), adapter_off(self.policy):
            yield
