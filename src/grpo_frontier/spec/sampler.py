"""The choice of sampler, and what vLLM cannot honour of a run's other settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from grpo_frontier.errors import BadInput
from grpo_frontier.spec.fields import setting
from grpo_frontier.spec.groups import CudaGraphSpec, Group, Inert


@dataclass(frozen=True)
class SamplerSpec(Group):
    name: str = setting("native", choices=("native", "vllm"))
    memory_share: float | None = setting(None, above=0, below=1)

    def inert(self) -> Inert:
        return {} if self.name == "vllm" else {"memory_share": "without sampler=vllm"}

    def check_beside(self, others: Mapping[str, Any]) -> None:
        """`others` are a run's dotted keys."""
        if self.name != "vllm":
            return
        prefills = others["cuda_graph.mixed_prefill_count"]
        reasons = {
            "model.quantize": others["model.quantize"] != "none"
            and "would hold the whole model again, unquantised",
            "deterministic": others["deterministic"]
            and "has kernels of its own, which torch's deterministic mode does not reach",
            "offload.stream_layers": others["offload.stream_layers"]
            and "holds the whole model on the device",
            "offload.resident_layers": others["offload.resident_layers"] is not None
            and "holds the whole model on the device",
            "rollout.window": others["rollout.window"]
            and "keeps every token of a sequence in its cache",
            "rollout.cache_tokens": others["rollout.cache_tokens"]
            and self.memory_share is not None
            and "sizes its cache by sampler.memory_share where that is given",
            "rollout.cache_dtype": others["rollout.cache_dtype"] == "bfloat16"
            and others["model.dtype"] not in ("bfloat16", "auto")
            and "caches in the model's own type or in float8",
            "cuda_graph.mixed_prefill_count": others["cuda_graph.name"] == "linear"
            and prefills not in (0, CudaGraphSpec.mixed_prefill_count)
            and "sizes a graph by its tokens alone, so this key can only turn them off, with 0",
        }
        for key, reason in reasons.items():
            if reason:
                raise cannot_honour(f"{key}={others[key]}".lower(), reason)


def cannot_honour(chosen: str, reason: str) -> BadInput:
    return BadInput(
        f"{chosen} does not work with sampler=vllm, since vLLM {reason}. "
        "Change that, or use sampler=native."
    )
