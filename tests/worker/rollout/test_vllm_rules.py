"""What sampler=vllm decides without an engine. `make test-vllm` tests the rest."""

import re
import sys
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model

from grpo_frontier.errors import BadInput
from grpo_frontier.worker.rollout.samplers import Request
from grpo_frontier.worker.rollout.samplers.sampling import choose
from grpo_frontier.worker.rollout.samplers.vllm import arguments, engine, truncation, weights
from tests.models import make_trainer, plain_model, quick_spec, save_tiny
from tests.operators import NoHostSync

CONFIG = SimpleNamespace(
    num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2, head_dim=32
)
TOKEN_BYTES = 2 * 2 * 2 * 32 * 4  # K and V, layers, heads, width, float32


def given(changes=None, on_cuda=True):
    spec = quick_spec({"sampler.name": "vllm"} | (changes or {}))
    return arguments.engine_arguments(spec, arguments.Sizes(CONFIG, 2**28, 24, on_cuda, 2**34))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {"max_num_seqs": 12, "max_model_len": 32, "enforce_eager": True}),
        ({}, {"enable_sleep_mode": True, "kv_cache_dtype": "auto", "generation_config": "vllm"}),
        ({"rollout.keep_cache": True}, {"enable_sleep_mode": False}),
        ({"rollout.max_sequences": 5}, {"max_num_seqs": 5}),
        ({"rollout.cache_dtype": "float8"}, {"kv_cache_dtype": "fp8"}),
        ({"train.share_prefixes": False}, {"enable_prefix_caching": False}),
        ({"model.dtype": "bfloat16", "rollout.cache_dtype": "bfloat16"}, {"dtype": "bfloat16"}),
    ],
)
def test_keys_carry_over(changes, expected):
    assert expected.items() <= given(changes).items()


def test_graph_sizes_become_capture_sizes_on_a_gpu_alone():
    graphs = {"cuda_graph.name": "linear", "cuda_graph.sizes": [4, 12]}
    assert not given(graphs)["enforce_eager"]
    assert given(graphs)["compilation_config"] == {
        "decode_cudagraph_capture_request_sizes": [4, 12],
        "prefill_cudagraph_capture_token_sizes": [128, 256, 384, 512],
        "cudagraph_mode": "FULL_AND_PIECEWISE",
    }
    on_cpu = given(graphs, on_cuda=False)
    assert (on_cpu["enforce_eager"], on_cpu["enable_sleep_mode"]) == (True, False)


def test_the_cache_holds_the_batch_or_what_the_share_leaves_of_the_budget():
    needed = (3 * 24 + 12 * 7) * TOKEN_BYTES
    assert 0 < given()["kv_cache_memory_bytes"] - needed <= 13 * 64 * TOKEN_BYTES
    half = {"sampler.memory_share": 0.5}
    assert given(half)["kv_cache_memory_bytes"] == 2**33 - 2**28
    assert given(half | {"budget.device_gib": 2})["kv_cache_memory_bytes"] == 2**30 - 2**28


def test_a_request_has_its_own_seed_and_the_runs_truncation():
    rollout = quick_spec({"rollout.top_p": 0.9, "rollout.top_k": 7}).rollout
    one, again, other, greedy = (
        arguments.sampling_arguments(Request([1], seed, 5, 0, temperature), rollout, {9})
        for seed, temperature in (("a", None), ("a", 0.5), ("b", None), ("a", 0.0))
    )
    assert one["seed"] == again["seed"] != other["seed"]
    assert (one["top_p"], one["top_k"], one["max_tokens"]) == (0.9, 7, 5)
    assert (one["stop_token_ids"], one["detokenize"], greedy["temperature"]) == ([9], False, 0)


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 0.9), (1, 1), (50, 1), (50, 0.8), (9999, 0.5)])
def test_the_kept_mass_is_the_native_samplers_and_costs_no_setting_of_vllms(top_k, top_p):
    changes = {"rollout.top_k": top_k, "rollout.top_p": top_p}
    rollout, spreads = quick_spec(changes).rollout, torch.tensor([[0.1], [1], [3], [10]])
    logits = spreads * torch.randn(4, 5000, generator=torch.Generator().manual_seed(0))
    with NoHostSync():
        got = truncation.kept_mass(logits, rollout)
    expected = choose(logits, torch.zeros(4, 1), rollout.top_k, rollout.top_p)[:, 0, 2].float()
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-5 if top_k else 1 / 1024)
    assert given(changes) == given()


def test_only_the_assertion_about_the_cards_free_memory_is_ignored_in_sleep():
    def sleep(level):
        raise AssertionError("Memory usage increased after sleeping." if level == 2 else "another")

    worker = SimpleNamespace(sleep=sleep)
    engine.allow_sleep_on_a_shared_gpu(worker)
    worker.sleep(level=2)
    with pytest.raises(AssertionError, match="another"):
        worker.sleep(level=1)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model.quantize": "nf4", "lora.rank": 4}, "model.quantize=nf4"),
        ({"deterministic": True}, "deterministic=true"),
        ({"rollout.cache_dtype": "bfloat16"}, "rollout.cache_dtype=bfloat16"),
        ({"cuda_graph.name": "linear", "cuda_graph.mixed_prefill_count": 3}, "prefill_count=3"),
        ({"rollout.keep_cache": False}, "rollout.keep_cache=false"),
        ({"sampler.memory_share": 0.01}, "sampler.memory_share=0.01"),
    ],
)
def test_what_it_cannot_honour_is_refused_by_name(changes, named):
    with pytest.raises(BadInput, match=re.escape(named)):
        given(changes, on_cuda=False)


def test_without_vllm_the_error_gives_the_install_command_before_a_model_is_read(
    tmp_path, monkeypatch
):
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(BadInput, match=re.escape("pip install '.[vllm]'")):
        make_trainer(tmp_path, {"sampler.name": "vllm", "model.name": str(tmp_path / "none")})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_checksum_sees_one_bit_and_not_the_layout(dtype):
    first, second = torch.randn(2, 8, 4, generator=torch.Generator().manual_seed(0)).to(dtype)
    sent = [weights.checksum(weight) for weight in (first, second, first)]  # a tied head is twice
    joined = torch.cat([first, second, torch.zeros(3, 4, dtype=dtype)]).T.contiguous()
    assert weights.agree(sent, [weights.checksum(joined)], sent[0])
    assert weights.agree(sent, [weights.checksum(joined), sent[0]], sent[0])
    bits = joined.view(torch.int32 if dtype == torch.float32 else torch.int16)
    for place, step in ((0, 1), (1, -1)):  # one step up, and then one down beside it
        bits[0, place] += step
        assert not weights.agree(sent, [weights.checksum(joined)], sent[0])


def test_two_weights_whose_checksums_happen_to_be_equal_both_count():
    query, head = torch.arange(6.0), torch.ones(2)
    sent = [weights.checksum(weight) for weight in (query, query.flip(0), head)]
    held = [weights.checksum(weight) for weight in (torch.cat([query, query.flip(0)]), head)]
    assert weights.agree(sent, held, sent[2])


def test_it_is_sent_the_weights_that_peft_would_merge(tmp_path):
    config = LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    adapted = get_peft_model(plain_model(save_tiny(tmp_path)), config)
    sent = {name: w.clone() for name, w in weights.plain_weights(adapted.base_model.model)}
    torch.testing.assert_close(sent, dict(adapted.merge_and_unload().state_dict()))
