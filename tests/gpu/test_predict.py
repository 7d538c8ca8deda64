"""Predictions for this GPU against the peaks and the times of real runs."""

import pytest

from grpo_frontier.lab.predict.client import Predictor
from grpo_frontier.spec.prediction import PEAK
from tests.gpu.host import GPU, MINIMAL, ON_DEVICE, REHEARSING, needs, needs_gib, run
from tests.models import quick_spec, save_tiny

ALLOCATED = "memory/allocated_peak_mib"
SIZES = {"task.max_prompt_tokens": 256, "rollout.max_new_tokens": 8 if REHEARSING else 128}
FIXED = {"train.micro_batch_tokens": 1024}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    shape = {"hidden_size": 1024, "intermediate_size": 3072, "head_dim": 128, "vocab_size": 50_304}
    depth = 2 if REHEARSING else 8
    folder = tmp_path_factory.mktemp("model")
    return save_tiny(folder, "qwen3", num_hidden_layers=depth, initializer_range=0.02, **shape)


@needs_gib(7)
@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({}, marks=pytest.mark.rehearsed, id="default"),
        pytest.param(GPU | FIXED, id="gpu"),
        pytest.param(GPU | MINIMAL, id="minimal"),
        pytest.param(GPU | FIXED | {"lora.rank": 16}, marks=needs("peft"), id="lora"),
        pytest.param({"offload.moments_to_host": True, "head.name": "full"}, id="host"),
        pytest.param(
            {"offload.zero_stage": 2, "offload.optimizer_to_cpu": True},
            marks=needs("deepspeed"),
            id="optimizer",
        ),
    ],
)
def test_a_run_peaks_where_it_is_predicted_to(model, changes, tmp_path, capsys):
    changes = ON_DEVICE | SIZES | {"model.name": model} | changes
    with Predictor() as predict:
        predicted = (prediction := predict(quick_spec(changes))).summary
    folder = run(tmp_path, changes)
    measured = [*folder.curves().values()][-1] | folder.result().summary
    ratios = {
        name: predicted[name] / measured[name] for name in (PEAK, ALLOCATED) if name in measured
    }
    with capsys.disabled():  # for the report, whether or not it passes
        for name in ratios:
            print(f"\n{name}: predicted {predicted[name]:.0f}, measured {measured[name]:.0f}")
        for name in (name for name in predicted if name.startswith("time/")):
            ends = " to ".join(
                f"{x:.3f}" for x in prediction.time_ranges.get(name, [predicted[name]])
            )
            print(f"{name}: predicted {ends}, measured {measured[name]:.3f}")
    assert all(0.97 < ratio < 1.08 for ratio in ratios.values()), ratios
