"""Random weights that are drawn one at a time, against those of a model that is built whole."""

from functools import partial

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from grpo_frontier.worker.model.lazy_weights import load_lazily, random_weights
from tests.models import SMALL
from tests.tensors import tensor_peak

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def maker(family, dtype=torch.float32, **shape):
    config = AutoConfig.for_model(family, **SMALL | shape)
    return partial(AutoModelForCausalLM.from_config, config, dtype=dtype)


@pytest.mark.parametrize(
    ("family", "dtype", "shape"),
    [
        ("qwen3_moe", torch.bfloat16, EXPERTS | {"tie_word_embeddings": True, "pad_token_id": 3}),
        ("gpt2", torch.float16, {"hidden_size": 36, "vocab_size": 301}),  # no multiple of 16
        ("rwkv", torch.float32, {}),  # torch's orthogonal_ skips a tensor without memory
    ],
)
def test_they_are_the_same_bit_for_bit_and_leave_the_same_stream(family, dtype, shape):
    make = maker(family, dtype, **shape)
    torch.manual_seed(0)
    expected, stream = make().state_dict(), torch.get_rng_state()
    torch.manual_seed(0)
    model, report = load_lazily(make, random_weights(make))
    assert torch.get_rng_state().equal(stream)
    assert not report["missing_keys"]
    torch.testing.assert_close(model.state_dict(), expected, atol=0, rtol=0)


def test_no_large_tensor_is_kept_and_a_tied_one_is_drawn_once():
    shape = EXPERTS | {"vocab_size": 4096, "moe_intermediate_size": 512, "num_hidden_layers": 4}
    make = maker("qwen3_moe", tie_word_embeddings=True, **shape)
    assert "lm_head.weight" not in random_weights(make)

    def read_each():
        for weight in random_weights(make).values():
            weight.read()

    assert tensor_peak(read_each) < 1.5 * max(weight.nbytes for weight in make().parameters())
