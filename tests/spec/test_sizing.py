import itertools
from types import SimpleNamespace

import pytest
import torch

from grpo_frontier.ops.head.backend import chunk_tokens_for, logit_bytes, passes_for
from grpo_frontier.ops.head.chunk import Recipe
from grpo_frontier.spec import HeadSpec, RunSpec, sizing
from grpo_frontier.worker.types import Completion, Prompt, Rollouts, Scores
from grpo_frontier.worker.update.batching import micro_batches


@pytest.mark.parametrize(
    ("changes", "slots"),
    [
        ({}, 32),
        ({"rollout.max_sequences": 10}, 10),
        ({"rollout.max_sequences": 99}, 32),
        ({"train.prompts": 5, "train.processes": 2}, 24),
    ],
)
def test_slots_hold_the_largest_share_of_a_batch_unless_capped(changes, slots):
    spec = RunSpec().with_values(changes)
    assert sizing.slots(spec.train, spec.rollout) == slots


class Weight(SimpleNamespace):
    """What the rule reads of a tensor, since a CPU build of torch cannot make one on CUDA."""

    def __len__(self):
        return self.vocab

    def element_size(self):
        return self.dtype.itemsize


def test_a_run_and_ops_choose_the_same_chunk():
    vocabs, dtypes = (512, 49_152, 151_936, 262_144, 10**7), (torch.bfloat16, torch.float32)
    for vocab, dtype, cuda in itertools.product(vocabs, dtypes, (False, True)):
        expected = chunk_tokens_for(Weight(vocab=vocab, dtype=dtype, is_cuda=cuda))
        assert sizing.chunk_tokens(HeadSpec(), vocab, dtype.itemsize, cuda) == expected
    assert sizing.chunk_tokens(HeadSpec(), 151_936, 4, on_cuda=False) == 304  # 176 MiB of logits
    assert sizing.chunk_tokens(HeadSpec(chunk_tokens=7), 151_936, 4, on_cuda=False) == 7


def test_a_chunk_without_triton_is_sized_by_its_float32_buffer():
    weight = torch.zeros(8, 4, dtype=torch.bfloat16)  # on a CPU, so it takes torch's passes
    buffer = Recipe(None, None, 2, passes=passes_for(weight)).buffer(weight, 2)
    sizes = [
        logit_bytes(weight, head, passes_for(weight)) for head in ("fused", "sparse", "chunked")
    ]
    assert (sizes, buffer.itemsize) == ([4, 4, 2], 4)
    on_cuda = Weight(vocab=151_936, dtype=torch.bfloat16, is_cuda=True)
    assert (chunk_tokens_for(on_cuda, 2), chunk_tokens_for(on_cuda, 4)) == (1024, 512)


@pytest.mark.parametrize(
    ("changes", "stage"),
    [({}, 0), ({"train.processes": 2}, 2), ({"train.processes": 2, "offload.zero_stage": 1}, 1)],
)
def test_bucket_sizes_name_a_run_exactly_when_deepspeed_reads_them(changes, stage):
    spec = RunSpec().with_values(changes)
    assert sizing.zero_stage(spec.offload, spec.train) == stage
    for key in ("offload.reduce_bucket_mib", "offload.gather_bucket_mib"):
        assert (spec.with_values({key: 16}).hash() != spec.hash()) == (stage > 0)


@pytest.mark.parametrize("tokens", [1, 40, 64, 130, 10**6])
@pytest.mark.parametrize("packed", [True, False])
def test_worst_micro_batches_are_those_that_the_update_makes(tokens, packed):
    spec = RunSpec().with_values({"train.prompts": 3, "train.share_prefixes": packed})
    prompts = [Prompt([n // 8] * 11, "") for n in range(24)]
    completions = [Completion([n] * 16, [0.0] * 16, "", True) for n in range(24)]
    rollouts = Rollouts(prompts, completions, Scores([0.0] * 24, {}), 8)
    made = [x.size for x in micro_batches(spec, rollouts, range(24), tokens, packed, False)]
    assert sizing.worst_micro_batches(spec.train, spec.rollout, 11, tokens) == made
