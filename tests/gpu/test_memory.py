"""What each lever frees on a GPU, and what a budget holds a run to."""

import numpy as np
import pytest
import torch

from grpo_frontier.worker.runtime.torch_settings import pin_exact_sizes
from tests.gpu.host import needs, run
from tests.models import plain_model, save_tiny
from tests.runs import curve, stored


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
    settings = {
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
        pytest.param(_ZERO | {"offload.zero_stage": 2}, 1.5, marks=needs("deepspeed")),
        pytest.param(
            _ZERO
            | {"offload.zero_stage": 3, "offload.params_to_cpu": True, "cuda_graph.name": "linear"},
            1.5,
            marks=needs("deepspeed"),
        ),
    ],
    ids=["disk", "host", "reference", "activations", "checkpointing", "optimizer", "params"],
)
def test_each_lever_frees_gpu_memory_and_keeps_the_update(lever, models_saved, baseline, tmp_path):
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


def test_a_step_that_keeps_the_cache_has_no_reserved_peak_and_leaves_the_runs(baseline, tmp_path):
    settings, expected, _ = baseline
    got = run(tmp_path, settings | {"train.steps": 6, "probe.every": 0})
    assert 2 <= sum("memory/update_peak_mib" in step for step in got.curves().values()) < 6
    assert len(curve(got, "memory/allocated_peak_mib")) == 6
    peaks = [folder.result().summary["memory/peak_mib"] for folder in (got, expected)]
    assert peaks[0] == pytest.approx(peaks[1], rel=0.05)


def test_automatic_micro_batches_keep_within_a_budget_that_the_fixed_ones_met(baseline, tmp_path):
    settings, expected, _ = baseline
    mib = 1.1 * expected.result().summary["memory/peak_mib"]
    got = run(tmp_path, settings | {"budget.device_gib": mib / 1024, "train.micro_batch_tokens": 0})
    assert got.result().summary["memory/peak_mib"] <= mib


def test_a_budget_above_the_card_and_cpu_sized_settings_are_each_named_once(tmp_path):
    notices = " ".join(run(tmp_path, {"budget.device_gib": 10_000}).result().notices)
    assert (notices.count("stands for this card"), notices.count("add preset=gpu")) == (1, 1)


@pytest.mark.skipif(torch.__version__ < (2, 13), reason="needs torch 2.13")
def test_a_large_pinned_block_is_not_rounded_up_and_is_released():
    def pinned():
        return torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)

    torch.cuda.init()
    pin_exact_sizes()
    before, block = pinned(), torch.empty(300 * 2**20, dtype=torch.uint8, pin_memory=True)
    assert pinned() - before == block.nbytes
    del block
    assert pinned() == before
