from dataclasses import replace

import pytest
import torch
from transformers.models.qwen2 import modeling_qwen2

from grpo_frontier.ops import matmul
from grpo_frontier.records import RunFolder
from grpo_frontier.worker.evaluation.scores import evaluate
from grpo_frontier.worker.model import capabilities
from grpo_frontier.worker.model.fused_layers import norms
from grpo_frontier.worker.rollout.samplers.native.step import Step
from grpo_frontier.worker.runtime.run_logger import RunLogger
from tests.models import make_trainer, plain_logps, plain_model, save_tiny
from tests.operators import Operators
from tests.tensors import tensor_peak
from tests.worker.model.checks import train_once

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
        ("qwen2", "rms_norm rotary copies"),  # biases on some of the joined layers
        ("gemma3_text", "rms_norm rotary copies"),  # norms that add one to their weight
        ("olmo2", "rms_norm rotary copies"),  # norms over all heads
        ("phi", "rotary copies"),  # layer norms, part of a head rotated, and parallel blocks
        ("cohere", "copies"),  # its norm subtracts the mean, and it rotates neighbours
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
    assert capabilities.find_fused_layers(trainer.policy, True).names == ["rotary", "copies"]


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
    assert not any("forward" in vars(module) for module in model.modules())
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


def test_a_decode_step_at_the_depth_of_qwen3_takes_at_most_800_operators(tmp_path, monkeypatch):
    name = save_tiny(tmp_path / "model", "qwen3", num_hidden_layers=28, initializer_range=0.02)
    trainer = make_trainer(tmp_path, LONG | {"model.name": name, "model.dtype": "bfloat16"})
    monkeypatch.setattr(
        "grpo_frontier.worker.rollout.samplers.native.layout.needs_widening", lambda _: False
    )
    trainer.collector.sampler._stopping.is_finished = lambda ids, _: len(ids) == 3
    run_exact, counts = Step.run_exact, []

    def counted(*arguments):
        with Operators() as operators:
            run_exact(*arguments)
        counts.append(operators.counts)

    monkeypatch.setattr(Step, "run_exact", counted)
    for module in trainer.policy.modules():  # as on a GPU, whatever this CPU can multiply
        if isinstance(module, torch.nn.Linear):
            module.__class__ = torch.nn.Linear
    trainer.policy.fused_layers = capabilities.find_fused_layers(trainer.policy, True)
    trainer.collector.sampler._copy_budget = 2**30
    sampled(trainer)
    assert 28 * 20 < counts[-1].total() <= 800, counts[-1]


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
