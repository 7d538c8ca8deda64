"""The least time that a step's matrix products could take on this CPU, phase by phase.

It is their FLOPs at the best rate that any of torch's kernels reaches for their shapes. Every
prompt counts once, attention is left out, and so are LoRA's thin products.
"""

import time
from collections import Counter
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from grpo_frontier.ops import matmul
from grpo_frontier.spec import RunSpec
from grpo_frontier.worker.model.source import open_source
from grpo_frontier.worker.tasks import load_task

_MANY_ROWS = 768


def floors(spec: RunSpec, mean_length: float) -> dict[str, float]:
    """Seconds for the rollout and for the update, if completions have that length."""
    source, train = open_source(spec.model), spec.train
    prompts = load_task(spec, source.tokenizer).prompts(0, train.steps * train.prompts)
    prompt_tokens = sum(len(prompt.ids) for prompt in prompts) / train.steps
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(source.config)
    shapes = Counter(m.weight.shape for m in model.modules() if isinstance(m, nn.Linear))
    head, rows = model.get_output_embeddings().weight.shape, train.prompts * train.group_size
    rollout = update = 0.0
    for shape, count in shapes.items():
        weight = torch.randn(shape).to(getattr(torch, spec.model.dtype))
        few, many = (count * _seconds_a_row(weight, n) for n in (rows, _MANY_ROWS))
        prefill = 0 if shape == head else prompt_tokens * many
        rollout += prefill + rows * mean_length * few
        update += (2 if spec.lora.rank else 3) * (prefill + rows * mean_length * many)
    return {"rollout": rollout, "update": update}


def _seconds_a_row(weight: Tensor, rows: int) -> float:
    """With the weight in the CPU's cache if it fits there, which in a step it seldom is."""
    states = torch.randn(rows, weight.shape[1]).to(weight.dtype)
    kernels = [partial(torch.mm, states, weight.T), partial(torch.mm, weight, states.T)]
    if matmul.can_pack(weight):
        kernels.append(partial(matmul.times_transposed, states, matmul.packed(weight, rows)))
    repeats = max(3, 2**32 // (rows * weight.numel()))
    return min(_timed(kernel) for kernel in kernels for _ in range(repeats)) / rows


def _timed(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start
