from dataclasses import replace

import pytest
import torch
from transformers.models.qwen2 import modeling_qwen2

from grpo_frontier.ops import matmul
from grpo_frontier.records import RunFolder
from grpo_frontier.worker.evaluation.scores import evaluate
from grpo_frontier.worker.model import capabilities, short_attention
from grpo_frontier.worker.model.fused_layers import gated, norms, projections
from grpo_frontier.worker.rollout.samplers.native.step import Step
from grpo_frontier.worker.runtime.run_logger import RunLogger
from tests.models import make_trainer, plain_logps, plain_model, save_tiny
from tests.operators import Operators
from tests.sampling import Tracer
from tests.tensors import relative, tensor_peak
from tests.worker.model.checks import assert_scores, save, scores, train_once

PROJECTIONS = "worker.model.fused_layers.projections"
LONG = {"rollout.max_new_tokens": 32, "train.prompts": 1}


def uneven_norms(model):
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.add_(torch.randn_like(weight), alpha=0.3 if "norm" in name else 0.1)


def sampled(trainer):
    return trainer.collector.next_batch(1)[0]


def assert_sampler_agrees_with_trainer(trainer, within=1e-4):
    rollouts = sampled(trainer)
    scored = trainer.updater.reference_logp(trainer.policy, rollouts)
    torch.testing.assert_close(rollouts.sampler_logp, scored, atol=within, rtol=0)


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("qwen2", "rms_norm rotary copies swiglu"),  # biases on some of the joined layers
        ("gemma3_text", "rms_norm rotary copies"),  # norms that add one to their weight
        ("olmo2", "rms_norm rotary copies swiglu"),  # norms over all heads
        ("phi", "rotary copies"),  # layer norms, part of a head rotated, and parallel blocks
        ("cohere", "copies swiglu"),  # its norm subtracts the mean, and it rotates neighbours
        ("gpt2", "copies"),
    ],
)
def test_a_family_takes_the_fused_layers_that_it_allows(family, expected, tmp_path):
    name = save_tiny(tmp_path / "model", family, edit=uneven_norms)
    trainer = make_trainer(tmp_path, LONG | {"model.name": name})
    trainer.collector.sampler._copy_budget = 2**30
    rollouts, effective = sampled(trainer), trainer.collector.sampler.effective
    assert effective["rollout.shortcuts"] == expected
    with torch.no_grad():
        exact = torch.cat([logp for logp, _ in plain_logps(plain_model(name), rollouts)])
    torch.testing.assert_close(rollouts.sampler_logp, exact.float(), atol=1e-4, rtol=0)


def test_a_fused_layer_that_changes_the_models_answers_is_dropped_alone(tmp_path, monkeypatch):
    trainer = make_trainer(tmp_path, LONG | {"model.name": save_tiny(tmp_path / "model")})
    find = norms.find
    monkeypatch.setattr(
        norms, "find", lambda model: {k: replace(v, eps=0.1) for k, v in find(model).items()}
    )
    found = capabilities.find_fused_layers(trainer.policy, True)
    assert found.names == ["rotary", "copies", "swiglu"]


@pytest.mark.parametrize("copy_budget", [0, 2**30])
def test_sampling_follows_an_adapter_and_leaves_the_model_as_it_was(copy_budget, tmp_path):
    name = save_tiny(tmp_path / "model", "qwen2", edit=uneven_norms)
    changes = {
        "model.name": name,
        "lora.rank": 4,
        "lora.targets": ["q_proj", "down_proj", "lm_head"],
    }
    trainer = make_trainer(tmp_path, LONG | changes | {"rollout.keep_cache": True})
    sampler, model, rotary = (
        trainer.collector.sampler,
        trainer.policy.model,
        modeling_qwen2.apply_rotary_pos_emb,
    )
    sampler._copy_budget = copy_budget
    forwards = [vars(module).get("forward") for module in model.modules()]
    assert not any(w.any() for key, w in model.named_parameters() if "lora_B" in key)
    for _ in range(2):
        train_once(trainer)
        before = {key: weight.clone() for key, weight in model.state_dict().items()}
        assert_sampler_agrees_with_trainer(trainer)
        torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert len(trainer.policy.fused_layers.lora) == 5
    assert ("copies" in sampler.effective["rollout.shortcuts"]) == bool(copy_budget)
    joined = [len(group) for group in trainer.policy.fused_layers.copies]
    assert joined == [3, 1, 2, 1] * 2 + [1]
    assert bool(sampler._copied) == bool(copy_budget)
    assert [vars(module).get("forward") for module in model.modules()] == forwards
    assert modeling_qwen2.apply_rotary_pos_emb is rotary


@pytest.mark.parametrize("lean", [False, True])
def test_packed_weights_follow_updates_and_stay_within_what_an_update_holds(lean, tmp_path):
    wide = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 4}
    name = save_tiny(tmp_path / "model", initializer_range=0.02, **wide)
    changes = {"optimizer.in_backward": lean, "train.activation_checkpointing": lean}
    trainer = make_trainer(tmp_path, LONG | changes | {"model.name": name})
    sampler, weight = trainer.collector.sampler, trainer.policy.model.lm_head.weight
    sampled(trainer)
    update = tensor_peak(lambda: train_once(trainer))
    assert_sampler_agrees_with_trainer(trainer)
    linear = sum(w.nbytes for w in trainer.policy.parameters() if w.ndim == 2) - weight.nbytes
    assert sampler._copied < update
    assert sampler._copied < 0.2 * linear if lean else sampler._copied > 0.5 * linear
    assert (sampler._copied == linear) == (matmul.can_pack(weight) and not lean)


@pytest.mark.parametrize("changes", [{"cuda_graph.name": "linear"}, {"rollout.max_new_tokens": 31}])
def test_nothing_is_copied_under_kept_graphs_or_for_short_completions(changes, tmp_path):
    assert make_trainer(tmp_path, LONG | changes).collector.sampler._copy_budget == 0


@pytest.mark.parametrize(
    ("family", "rank", "kernels"), [("llama", 0, 24), ("qwen3", 0, 26), ("qwen3", 4, 37)]
)
def test_the_kernels_of_a_layer_in_a_decode_step_as_a_gpu_would_run_it(
    family, rank, kernels, tmp_path, monkeypatch
):
    for module in ("ops.widening", "worker.rollout.samplers.native.layout", PROJECTIONS):
        monkeypatch.setattr(f"grpo_frontier.{module}.needs_widening", lambda _: False)
    run_exact, counts = Step.run_exact, {}

    def counted(*arguments):
        with Operators() as operators:
            run_exact(*arguments)
        counts[layers] = operators.counts

    monkeypatch.setattr(Step, "run_exact", counted)
    for layers in (1, 2):
        name = save_tiny(tmp_path / str(layers), family, num_hidden_layers=layers)
        changes = {"model.name": name, "model.dtype": "bfloat16", "lora.rank": rank}
        trainer = as_on_a_gpu(make_trainer(tmp_path, LONG | changes))
        trainer.collector.sampler._stopping.is_finished = lambda ids, _: len(ids) == 3
        sampled(trainer)
    assert (counts[2] - counts[1]).total() == kernels, counts[2] - counts[1]


def as_on_a_gpu(trainer):
    projections.join_in_place(trainer.policy.model, trainer.policy.fused_layers.copies, list)
    trainer.collector.sampler._copy_budget = 0
    return trainer


@pytest.mark.parametrize("lora", [{}, {"lora.rank": 4, "lora.targets": ["q_proj", "v_proj"]}])
def test_weights_joined_in_place_train_save_and_keep_their_graphs(lora, tmp_path):
    name = save_tiny(tmp_path / "model", "qwen2", edit=uneven_norms)
    changes = {"model.name": name, "cuda_graph.name": "linear", "cuda_graph.count": 1}
    trainer = as_on_a_gpu(make_trainer(tmp_path, LONG | lora | changes))
    sampler, attention = trainer.collector.sampler, trainer.policy.model.model.layers[0].self_attn
    sampler.new_capture, graphs = Tracer, []
    for _ in range(2):
        train_once(trainer)
        assert_sampler_agrees_with_trainer(trainer)
        graphs.append(sampler._graphs)
    assert graphs[0] is graphs[1] is not None
    assert any(owner is attention.k_proj for owner, *_ in sampler._prepared.replacements)
    save(trainer, tmp_path / "saved")
    assert_scores(plain_model(tmp_path / "saved"), scores(trainer))


def test_an_evaluation_is_the_same_to_the_bit_whatever_room_training_has(tmp_path):
    name = save_tiny(tmp_path / "model")
    changes = {"model.name": name, "lora.rank": 4, "task.eval_size": 2, "rollout.keep_cache": True}
    trainer, seen = make_trainer(tmp_path, LONG | changes), []
    train_once(trainer)
    sampler = trainer.collector.sampler
    generate = sampler.generate
    sampler.generate = lambda requests: seen.append(generate(requests)) or seen[-1]
    for sampler._copy_budget in (0, 2**30):
        evaluate(trainer.collector, RunLogger(RunFolder(tmp_path), writes=True), 1, 1)
        sampled(trainer)
    assert seen[0] == seen[2]
    assert seen[1] != seen[3]


@pytest.mark.parametrize("lora", [0, 4])
def test_an_mlp_keeps_two_of_its_wide_activations_for_the_gradient(lora, tmp_path):
    name, wide = save_tiny(tmp_path / "model"), set()
    model = make_trainer(tmp_path, {"model.name": name, "lora.rank": lora}).policy.model

    def keep(tensor):
        wide.update([tensor.data_ptr()] if tensor.numel() == 5 * 48 else [])
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        output = model.model.layers[0].mlp(torch.randn(1, 5, 32, requires_grad=True))
    assert (len(wide), output.requires_grad) == (2, True)


def test_a_block_that_differs_only_at_large_values_is_no_swiglu(tmp_path):
    block = plain_model(save_tiny(tmp_path / "model")).model.layers[0].mlp
    assert gated.find(block) == {"": gated.SwiGlu("gate_proj", "up_proj", "down_proj")}
    block.act_fn = torch.nn.Sequential(torch.nn.SiLU(), torch.nn.Hardtanh(-100, 100))
    assert gated.find(block) == {}


@pytest.mark.parametrize("keys", [7, 19])
def test_attention_by_plain_products_is_as_close_to_float64_as_torchs_kernel(keys):
    torch.manual_seed(0)
    given = [3 * torch.randn(1, *size, 64).bfloat16() for size in ((6, 7), (2, keys), (2, keys))]
    mask = None if keys == 7 else torch.full((7, keys), -torch.inf).triu(keys - 6)

    def by_torch(query, key, value, mask, scale):
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=True
        )

    def results(attend, dtype):
        leaves = [x.to(dtype, copy=True).requires_grad_() for x in given]
        output = attend(*leaves, mask if mask is None else mask.to(dtype), 0.1)
        return output, *torch.autograd.grad(output, leaves, given[0].to(dtype))

    ours, torchs = (results(x, torch.bfloat16) for x in (short_attention.attend, by_torch))
    for got, other, exact in zip(ours, torchs, results(by_torch, torch.float64), strict=True):
        assert relative(got, exact) < 2 * relative(other, exact)


@pytest.mark.parametrize("copy_budget", [0, 2**30])
def test_sampling_in_16_bits_follows_an_adapter(copy_budget, tmp_path):
    name = save_tiny(tmp_path / "model", "qwen2", edit=uneven_norms, initializer_range=0.05)
    changes = {"model.name": name, "lora.rank": 4, "model.dtype": "bfloat16"}
    trainer = make_trainer(tmp_path, LONG | changes | {"algo.beta": 0.1})
    trainer.collector.sampler._copy_budget = copy_budget
    train_once(trainer)
    rollouts = sampled(trainer)
    with_it, without = (
        (trainer.updater.reference_logp(policy, rollouts) - rollouts.sampler_logp).abs().mean()
        for policy in (trainer.policy, trainer.reference)
    )
    assert with_it < 0.1 * without
