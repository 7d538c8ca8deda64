"""Models with recurrent layers, beside transformers' own pass over one sequence at a time."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from grpo_frontier.errors import BadInput
from grpo_frontier.worker.model import mixers, shapes
from grpo_frontier.worker.model.prefix_tree import PrefixTree
from grpo_frontier.worker.types import Prompt
from tests.models import (
    accumulate,
    fixed_rollouts,
    make_trainer,
    plain_logps,
    plain_model,
    save_tiny,
)
from tests.sampling import ENDS, PROMPTS, UNEVEN, Tracer
from tests.tensors import tensor_peak
from tests.worker.model.checks import assert_same_as_plain, assert_scores, notices_of, scores

HYBRIDS = {
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
}


def long_memory(model):
    """At their initial values, most heads forget their state within a token or two."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.fill_(-3.0)


@pytest.fixture(scope="module", params=HYBRIDS)
def hybrid(request, tmp_path_factory):
    folder, family = tmp_path_factory.mktemp("model"), request.param
    return save_tiny(folder, family, long_memory, eos_token_id=ENDS, **HYBRIDS[family])


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_hybrid_shares_its_prompts_and_keeps_its_gradient(hybrid, checkpointing, tmp_path):
    changes = {"model.name": hybrid, "train.activation_checkpointing": checkpointing}
    trainer = make_trainer(tmp_path, changes)
    assert trainer.collector.sampler.effective["rollout.sampler"] == "static"
    assert_same_as_plain(trainer, plain_model(hybrid))


@pytest.mark.parametrize(
    "changes",
    [
        {"rollout.max_sequences": 10},
        {"rollout.max_sequences": 2},
        {"rollout.max_sequences": 10, "cuda_graph.name": "linear", "cuda_graph.count": 2},
    ],
)
def test_rows_keep_their_states_as_they_split_move_pause_and_replay(hybrid, changes, tmp_path):
    trainer = make_trainer(tmp_path, UNEVEN | changes | {"model.name": hybrid})
    sampler = trainer.collector.sampler
    sampler.new_capture, sampler._chunk_tokens, sampler.steps_ahead = Tracer, 600, 3
    long = Prompt([n % 90 for n in range(605)], "", {"answer": "0"})  # it takes two chunks
    sampler._longest_prompt, sampler._cache_tokens = len(long.ids), 4000
    rollouts, _ = trainer.collector.collect([*PROMPTS[:3], long, *PROMPTS[3:5]], 3, "test")
    with torch.no_grad():
        exact = torch.cat([logp for logp, _ in plain_logps(plain_model(hybrid), rollouts)])
    torch.testing.assert_close(rollouts.sampler_logp, exact.float(), atol=1e-4, rtol=0)
    assert len(set(rollouts.lengths.tolist())) > 2
    assert bool(sampler.effective["cuda_graph.captured"]) == ("cuda_graph.name" in changes)


def test_any_tree_gives_each_sequences_own_output_and_a_prompt_is_computed_once(hybrid):
    (mixer,), stream = mixers.find(plain_model(hybrid)), random.Random(0)
    table, seen = torch.randn(9, 32), []
    mixer.out_proj.register_forward_hook(lambda _, given, out: seen.append(tuple(out.shape[:2])))

    def mixed(sequences):
        tree = PrefixTree.of(sequences)
        output = mixers.TreeMixing(tree, torch.device("cpu"))(mixer, table[tree.tokens])
        return [output[path] for path in tree.paths]

    for _ in range(10):
        lengths = [stream.choice([1, 2, 3, 5, 40]) for _ in range(6)]
        sequences = [stream.choices(range(2), k=length) for length in lengths]
        own = [mixer(table[sequence][None])[0] for sequence in sequences]
        torch.testing.assert_close(mixed(sequences), own, atol=1e-5, rtol=1e-4)
    seen.clear()
    mixed([[prompt] * 20 + [n] * 5 for prompt in (7, 8) for n in range(4)])
    assert seen == [(1, 20), (4, 5)] * 2


def test_a_layer_that_loses_its_state_between_tokens_falls_back(hybrid, tmp_path, monkeypatch):
    monkeypatch.setattr(
        mixers.State, "increase_count", lambda state, *_: state.tensors["conv", 0].zero_()
    )
    assert not make_trainer(tmp_path, {"model.name": hybrid}).policy.packed
    assert "other results token by token" in notices_of(tmp_path)


def test_a_convolution_is_no_target_for_lora(hybrid, tmp_path):
    target = "conv.conv" if plain_model(hybrid).config.model_type == "lfm2" else "conv1d"
    changes = {"model.name": hybrid, "lora.rank": 64, "lora.targets": [target]}
    with pytest.raises(BadInput, match=f"names {target}; this model has .*out_proj"):
        make_trainer(tmp_path, changes)


@pytest.mark.parametrize(
    ("family", "config", "packed"),
    [
        ("bamba", {"mamba_n_heads": 8, "mamba_d_state": 8, "attn_layer_indices": [1]}, True),
        ("jamba", {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 4}, False),
    ],
)
def test_another_family_shares_its_prompts_or_falls_back(family, config, packed, tmp_path):
    name = save_tiny(tmp_path / "model", family, long_memory, mamba_chunk_size=8, **config)
    trainer = make_trainer(tmp_path, {"model.name": name})
    assert trainer.policy.packed == packed
    assert_same_as_plain(trainer, plain_model(name))


def test_a_backbone_with_float32_residuals_takes_the_fused_head_in_16_bits(tmp_path):
    name = save_tiny(tmp_path / "model", "mamba", state_size=4)
    trainer = make_trainer(tmp_path, {"model.name": name, "model.dtype": "bfloat16"})
    assert_scores(plain_model(name, dtype=torch.bfloat16), scores(trainer), within=1e-2)
    assert accumulate(trainer, fixed_rollouts())[0].loss != 0


def test_an_automatic_micro_batch_allows_for_the_padding_of_short_completions(hybrid, tmp_path):
    room, short = (
        12 * 2**20,
        {"train.prompts": 4, "train.group_size": 32, "task.max_prompt_tokens": 4},
    )
    changes = short | {"model.name": hybrid, "train.micro_batch_tokens": 0}
    trainer = make_trainer(tmp_path, changes, free_bytes=lambda *_: room)
    rollouts, _ = trainer.collector.next_batch(1)
    assert tensor_peak(lambda: accumulate(trainer, rollouts)) < room


def test_the_built_in_shape_has_the_published_count_of_parameters():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(shapes.built_in_config("Qwen/Qwen3.5-0.8B"))
    assert model.num_parameters() == 752_393_024
