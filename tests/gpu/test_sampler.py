"""The routes that a GPU alone takes through sampling and the update."""

import warnings

import pytest
import torch

from grpo_frontier.records import RunFolder
from grpo_frontier.worker.model import tree_layout
from grpo_frontier.worker.rollout.samplers.native import kernels
from tests.attention import assert_kernel_is_exact, needs_grouped_varlen
from tests.gpu.host import GPU, ON_DEVICE, needs_bfloat16, run
from tests.models import (
    accumulate,
    batch_of,
    fixed_rollouts,
    gradient_of,
    make_trainer,
    plain_logps,
    plain_model,
    save_tiny,
)
from tests.tensors import relative

CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize("window", [None, 9])
@pytest.mark.parametrize(("dtype", "within"), [(torch.float32, 1e-4), (torch.float16, 5e-3)])
def test_the_masked_kernel_is_exact(dtype, within, window):
    assert_kernel_is_exact(kernels.memory_efficient, dtype, CUDA, within, window)


@needs_bfloat16
@needs_grouped_varlen
def test_flash_attention_is_exact_and_is_chosen():
    assert_kernel_is_exact(kernels.flash, torch.bfloat16, CUDA, 3e-2)
    assert kernels.kernel_for(CUDA, torch.bfloat16, (8, 2, 128), 128, False) is kernels.flash
    assert tree_layout.varlen_works(CUDA, torch.bfloat16, (16, 8, 128, 128))


@needs_bfloat16
@pytest.mark.rehearsed
def test_a_bfloat16_update_is_near_the_models_own(tmp_path):
    name = save_tiny(tmp_path / "model", head_dim=64, initializer_range=0.05)
    changes = {"model.name": name, "model.dtype": "bfloat16", "model.master_weights": False}
    rollouts, model = fixed_rollouts(), plain_model(name)
    outcome, gradient = accumulate(make_trainer(tmp_path, ON_DEVICE | changes), rollouts)
    logp = torch.cat([logp for logp, _ in plain_logps(model, rollouts)])
    (-outcome.objective.advantage * logp).sum().backward()
    assert relative(gradient.cpu(), gradient_of(model)) < 0.05


@pytest.mark.rehearsed
@pytest.mark.parametrize("lora", [0, 4])
@pytest.mark.parametrize(("cache", "within"), [("same", 0.05), ("bfloat16", 0.05), ("float8", 0.3)])
def test_long_completions_under_graphs_get_the_trainers_log_probs(cache, within, lora, tmp_path):
    name = save_tiny(tmp_path / "model", "qwen3", head_dim=64, initializer_range=0.05)
    changes = {"model.name": name, "rollout.cache_dtype": cache, "rollout.max_new_tokens": 140}
    trainer = make_trainer(tmp_path, ON_DEVICE | GPU | changes | {"lora.rank": lora})
    accumulate(trainer, fixed_rollouts())
    trainer.engine.step(1e-3)
    rollouts, metrics = trainer.collector.next_batch(1)
    scored = trainer.updater.reference_logp(trainer.policy, rollouts)
    torch.testing.assert_close(rollouts.sampler_logp, scored, atol=within, rtol=0)
    assert "rms_norm rotary" in trainer.collector.sampler.effective["rollout.shortcuts"]
    assert trainer.policy.device.type == "cpu" or metrics["cuda_graph/captured"] >= 3


@needs_bfloat16
def test_an_update_waits_for_the_gpu_once(tmp_path):
    name = save_tiny(tmp_path / "model", head_dim=64, tie_word_embeddings=True, pad_token_id=6)
    changes = {"model.name": name, "model.dtype": "bfloat16", "train.micro_batch_tokens": 16}
    trainer = make_trainer(tmp_path, ON_DEVICE | changes)
    batch = accumulate(trainer, fixed_rollouts())[0].batch  # kernels are compiled and checked here
    objective = trainer.updater.build_objective(batch_of(trainer, batch.rollouts))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            trainer.updater.backward(batch, objective, 0.0)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [
        f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)
    ]
    assert len(waits) == 1, waits


def test_automatic_micro_batches_follow_the_budget_and_fit_it(tmp_path):
    wide = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 12, "head_dim": 64}
    name, chosen = save_tiny(tmp_path / "model", initializer_range=0.02, **wide), []
    work = {"task.max_prompt_tokens": 256, "rollout.max_new_tokens": 128, "train.prompts": 16}
    for gib in (1.5, 3):
        changes = GPU | work | {"model.name": name, "budget.device_gib": gib, "train.steps": 1}
        run(tmp_path / str(gib), changes)
        chosen.append(RunFolder(tmp_path / str(gib)).result().effective["train.micro_batch_tokens"])
    assert 384 < chosen[0] < chosen[1]
