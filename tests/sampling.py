"""A model and prompts whose completions end at different times, for sampler tests on any device."""

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from grpo_frontier.worker.types import Prompt
from tests.models import END, save_tiny
from tests.operators import NoHostSync

ENDS = [*range(100, 125), END]
UNEVEN = {"task.name": "arithmetic", "train.prompts": 7, "rollout.max_new_tokens": 14}
PROMPTS = [
    Prompt(ids, "", {"answer": "0"})
    for ids in (
        [1, 2, 3],
        [1, 2, 4, 5, 6],
        [7],
        [8, 9, END, 10],
        [1, 2, 3],
        [*range(11, 23)],
        [30, 31],
    )
]

_CAPPED = {"rollout.max_sequences": 10, "cuda_graph.max_tokens": 24}
GRAPHS = {
    "none": {"rollout.max_sequences": 10},
    "linear": _CAPPED | {"cuda_graph.name": "linear", "cuda_graph.mixed_prefill_count": 3},
    "exponential": _CAPPED | {"cuda_graph.name": "exponential"},
    "low ceiling": _CAPPED
    | {"cuda_graph.name": "exponential", "cuda_graph.max_requests": 4, "cuda_graph.max_tokens": 8},
    "explicit": {
        "cuda_graph.name": "linear",
        "cuda_graph.sizes": [5, 28],
        "cuda_graph.mixed_prefill_count": 0,
    },
}


class Tracer:
    """Freezes a step as CUDA would: the operations, on the tensors that they had then."""

    def __init__(self):
        self.graphs = []

    def __call__(self, run):
        run()
        with NoHostSync():
            run()
        self.graphs.append(make_fx(run)())
        return self.graphs[-1]

    def addresses(self):
        tensors = (t for graph in self.graphs for t in (*graph.buffers(), *graph.parameters()))
        return [tensor.data_ptr() for tensor in tensors]


def save_uneven(folder):
    return save_tiny(folder, eos_token_id=ENDS)


def sample(trainer, group_size=3):
    return trainer.collector.collect(PROMPTS, group_size, "test")


def ids_of(trainer):
    return [completion.ids for completion in sample(trainer)[0].completions]


def assert_greedy_equals_generate(trainer, model):
    expected = []
    for prompt in PROMPTS:
        ids = torch.tensor([prompt.ids], device=model.device)
        output = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=14, do_sample=False
        )
        expected += [output[0, len(prompt.ids) :].tolist()] * 3
    assert len({len(ids) for ids in expected}) > 2
    assert ids_of(trainer) == expected
