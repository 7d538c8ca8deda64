"""Allocated peaks that Liger-Kernel published for plain torch on an A100, and the same work traced.

They are in its `benchmark/data/all_benchmark_data.csv`. Each is of a forward and a backward pass in
bfloat16, repeated so that the gradients already exist.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP

from grpo_frontier.spec.cards import find_card
from grpo_frontier.worker.predict.cuda_allocator import CudaAllocator
from grpo_frontier.worker.predict.fake_tensors import GPU, FakeTensors
from grpo_frontier.worker.predict.gpu_kernels import workspace_bytes
from grpo_frontier.worker.predict.replay import replay
from grpo_frontier.worker.predict.trace import Trace

_ON_GPU = {"device": GPU, "dtype": torch.bfloat16}


def cross_entropy(tokens: int) -> Callable[[], None]:
    """The version of its script that made these figures built both heads that it compares."""
    heads = [torch.nn.Linear(4096, 128_256, bias=False, **_ON_GPU) for _ in range(2)]
    states = torch.empty(tokens, 4096, **_ON_GPU, requires_grad=True)
    targets = torch.zeros(tokens, dtype=torch.long, device=GPU)
    return lambda: F.cross_entropy(heads[0](states), targets).backward()


def llama_mlp(length: int) -> Callable[[], None]:
    states = torch.empty(4, length, 4096, **_ON_GPU, requires_grad=True)
    mlp = LlamaMLP(LlamaConfig(hidden_size=4096, intermediate_size=11_008)).to(**_ON_GPU)

    def both_passes() -> None:
        output = mlp(states)
        output.backward(torch.empty_like(output), retain_graph=True)

    return both_passes


MEASURED = [
    (cross_entropy, 4096, 6092.28),
    (cross_entropy, 8192, 9162.31),
    (cross_entropy, 16_384, 15302.38),
    (cross_entropy, 32_768, 27582.5),
    (llama_mlp, 1024, 1294.25),
    (llama_mlp, 2048, 1992.25),
    (llama_mlp, 4096, 3452.25),
    (llama_mlp, 8192, 6372.25),
]


def allocated_peak_mib(case: Callable[[int], Callable[[], None]], size: int) -> float:
    trace = Trace()
    with FakeTensors(trace, workspace=workspace_bytes(find_card("A100-80GB"))):
        both_passes = case(size)
        both_passes()
        trace.enter("again")
        both_passes()
    return replay(trace, CudaAllocator())["again"].used / 2**20
