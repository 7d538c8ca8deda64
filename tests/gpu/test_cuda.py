"""What only a GPU can show. These need only the worker's dependencies, and no network."""

import numpy as np
import pytest
import torch

from grpo_frontier.ops import head_loss, quantiles
from grpo_frontier.ops.head import backend
from tests.models import (
    accumulate,
    fixed_rollouts,
    make_trainer,
    plain_model,
    save_tiny,
    weights_of,
)
from tests.runs import curve, run, stored
from tests.sampling import (
    GRAPHS,
    UNEVEN,
    assert_greedy_equals_generate,
    ids_of,
    sample,
    save_uneven,
)
from tests.tensors import head_inputs, relative

CUDA = {"device": "cuda"}
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_kernel_passes_its_own_check_and_matches_float64(dtype):
    from tests import kernel_checks

    kernel_checks.check_self_test("cuda", dtype)
    kernel_checks.check_against_float64("cuda", dtype)
    kernel_checks.check_impossible_tokens_and_nan("cuda")


@pytest.mark.parametrize("head", ["fused", "sparse"])
@pytest.mark.parametrize("entropy", ["exact", "topk", "topk_tail"])
def test_heads_give_the_cpus_gradient(head, entropy):
    def gradients(device):
        *leaves, targets = head_inputs(vocab=9001, device=device)
        options = {"head": head, "entropy": entropy, "bias": leaves[2], "chunk_tokens": 7}
        loss, _ = head_loss(
            *leaves[:2], targets, lambda p, h, rows: (p + h) * (rows % 3), **options
        )
        return [gradient.cpu() for gradient in torch.autograd.grad(loss, leaves)]

    assert max(map(relative, gradients("cuda"), gradients("cpu"))) < 1e-4
    assert backend.passes_for(torch.ones(1, device="cuda")) is not backend.rows


def test_quantiles_equal_numpys_beyond_torchs_limit():
    values = torch.randn(2**25, device="cuda")
    expected = np.quantile(values[values > -1].double().cpu().numpy(), [0, 0.3, 0.5, 1])
    assert (
        quantiles(values, [0, 0.3, 0.5, 1], values > -1).tolist() == expected.astype("f4").tolist()
    )


def first_moments(trainer):
    """After one update, a multiple of the gradient that the engine summed in float32."""
    accumulate(trainer, fixed_rollouts())
    trainer.engine.step(lr=0.0)
    moments = (trainer.engine.get_state(p, "exp_avg") for p in trainer.engine.layout)
    return torch.cat([moment.flatten().cpu() for moment in moments])


@pytest.mark.parametrize(("dtype", "rounding"), [("float32", 1e-4), ("bfloat16", 0.1)])
def test_the_packed_update_equals_the_cpus(dtype, rounding, tmp_path, monkeypatch):
    monkeypatch.setattr("grpo_frontier.worker.model.attention._BLOCK_TOKENS", 7)
    model = {"model.name": save_tiny(tmp_path / "model"), "model.dtype": dtype}
    cuda = make_trainer(tmp_path, CUDA | model | {"offload.activations": True})
    assert cuda.policy.packed
    got, expected = (first_moments(trainer) for trainer in (cuda, make_trainer(tmp_path, model)))
    assert relative(got, expected) < rounding


def weights_change(trainer, lr):
    before = weights_of(trainer)
    for rewards in (range(12), [1, 0, 0] * 4):
        accumulate(trainer, fixed_rollouts(rewards), lr=lr)
        trainer.engine.step(lr)
    return (weights_of(trainer) - before).cpu()


@pytest.mark.parametrize("rule", ["adamw", "adamw_8bit", "adafactor", "sgd"])
@pytest.mark.parametrize(
    ("changes", "rounding"),
    [
        ({}, 0.02),
        ({"offload.moments_to_host": True, "optimizer.in_backward": True}, 0.02),
        ({"model.dtype": "float16"}, 0.2),
        ({"model.dtype": "float16", "model.master_weights": False}, 0.3),
    ],
    ids=["float32", "host-in-backward", "float16", "float16-no-masters"],
)
def test_each_rule_makes_the_cpus_update(rule, changes, rounding, tmp_path):
    changes = changes | {"model.name": save_tiny(tmp_path / "model"), "optimizer.name": rule}
    lr = 0.3 if rule == "sgd" else 1e-3
    got, expected = (weights_change(make_trainer(tmp_path, changes | on), lr) for on in (CUDA, {}))
    assert relative(got, expected) < rounding


@pytest.mark.parametrize("setting", GRAPHS)
def test_real_graphs_give_generates_greedy_output(setting, tmp_path):
    name = save_uneven(tmp_path / "model")
    changes = CUDA | UNEVEN | GRAPHS[setting] | {"model.name": name, "rollout.top_k": 1}
    trainer = make_trainer(tmp_path, changes)
    assert_greedy_equals_generate(trainer, plain_model(name).cuda())
    metrics = sample(trainer)[1]
    assert metrics["cuda_graph/captured"] == metrics["cuda_graph/planned"]
    assert (
        setting == "none" or min(metrics["cuda_graph/replays"], metrics["cuda_graph/pool_mib"]) > 0
    )


@pytest.mark.parametrize("keep", [True, False])
def test_real_graphs_sample_from_the_updated_weights(keep, tmp_path):
    changes = CUDA | UNEVEN | {"model.name": save_uneven(tmp_path / "model")}
    eager = make_trainer(tmp_path, changes)
    graphed = make_trainer(tmp_path, changes | GRAPHS["exponential"] | {"rollout.keep_cache": keep})
    before = ids_of(graphed)
    assert before == ids_of(eager)
    accumulate(graphed, fixed_rollouts())
    graphed.engine.step(0.05)
    eager.policy.load_state_dict(graphed.policy.state_dict())
    after, metrics = sample(graphed)
    assert [completion.ids for completion in after.completions] == ids_of(eager) != before
    assert metrics["cuda_graph/replays"] > 0
    assert ("cuda_graph/capture_s" in metrics) != keep


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    root = tmp_path_factory.mktemp("baseline")
    name = save_tiny(
        root / "model",
        hidden_size=512,
        intermediate_size=4096,
        num_hidden_layers=8,
        initializer_range=0.02,
    )
    settings = CUDA | {
        "model.name": name,
        "algo.beta": 0.1,
        "train.lr": 1e-5,
        "train.checkpoint_every": 2,
    }
    settings |= {"task.max_prompt_tokens": 256, "train.micro_batch_tokens": 1024}
    mib = sum(p.nbytes for p in plain_model(name).parameters()) / 2**20
    return settings, run(root / "run", settings), mib


_SMALL_BUCKETS = {"offload.reduce_bucket_mib": 8, "offload.gather_bucket_mib": 8}
_ZERO = _SMALL_BUCKETS | {"offload.optimizer_to_cpu": True}


@pytest.mark.parametrize(
    ("lever", "models_saved"),
    [
        ({"offload.moments_to_disk": True}, 1.5),
        ({"offload.moments_to_host": True}, 1.5),
        ({"offload.reference": True}, 0.8),
        ({"offload.activations": True}, 0.3),
        ({"train.activation_checkpointing": True}, 0.3),
        (_ZERO | {"offload.zero_stage": 2}, 1.5),
        (
            _ZERO
            | {"offload.zero_stage": 3, "offload.params_to_cpu": True, "cuda_graph.name": "linear"},
            1.5,
        ),
    ],
    ids=["disk", "host", "reference", "activations", "checkpointing", "optimizer", "params"],
)
def test_each_lever_frees_gpu_memory_and_keeps_the_update(lever, models_saved, baseline, tmp_path):
    if "offload.zero_stage" in lever:
        pytest.importorskip("deepspeed")
    settings, expected, model_mib = baseline
    got = run(tmp_path, settings | lever)
    peaks = [folder.result().summary["memory/allocated_peak_mib"] for folder in (expected, got)]
    assert peaks[0] - peaks[1] > models_saved * model_mib
    assert curve(got, "grad_norm") == pytest.approx(curve(expected, "grad_norm"), rel=1e-3)
    weights = [stored(folder, "weight") for folder in (got, expected)]
    assert np.linalg.norm(weights[0] - weights[1]) < 1e-5 * np.linalg.norm(weights[1])


def test_a_device_budget_makes_a_large_card_a_small_one(baseline, tmp_path):
    settings, expected, _ = baseline
    summary = expected.result().summary
    assert summary["memory/peak_mib"] >= summary["memory/allocated_peak_mib"]
    budget = {"budget.device_gib": 0.9 * summary["memory/allocated_peak_mib"] / 1024}
    assert run(tmp_path, settings | budget, status="oom").result().phase == "update"
