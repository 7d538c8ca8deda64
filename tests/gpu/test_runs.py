"""Whole runs under deterministic=true: resuming, and evaluating what was saved."""

import pytest

from tests.gpu.host import CHECKSUMS, GPU, MINIMAL, REHEARSING, needs, run
from tests.runs import curve

pytestmark = pytest.mark.rehearsed

REPEATABLE = CHECKSUMS | {"deterministic": True, "train.micro_batch_tokens": 64}
KINDS = {
    "adamw": {"algo.beta": 0.1, "offload.reference": True, "algo.ratio": "sequence"},
    "minimal": GPU | MINIMAL | {"train.lr": 0.03},
    "8-bit-on-the-host": {
        "optimizer.name": "adamw_8bit",
        "offload.moments_to_host": True,
        "model.dtype": "float16",
    },
    "adafactor-on-disk": {
        "optimizer.name": "adafactor",
        "offload.moments_to_disk": True,
        "head.name": "sparse",
        "rollout.top_p": 0.9,
    },
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(kind, tmp_path):
    changes = REPEATABLE | KINDS[kind] | {"train.checkpoint_every": 1, "train.steps": 3}
    whole = run(tmp_path / "whole", changes)
    resumed = run(tmp_path / "resumed", changes | {"train.steps": 1})
    run(resumed.path, changes | {"resume": str(resumed.path)})
    sums = [(f.checkpoints_dir / "step-3/SHA256SUMS").read_text() for f in (resumed, whole)]
    assert min(curve(whole, "grad_norm")) > 0
    assert curve(resumed, "reward/mean") == curve(whole, "reward/mean")
    assert sums[0] == sums[1]


@pytest.mark.parametrize(
    "changes",
    [
        GPU | {"rollout.max_new_tokens": 32},  # from this length its weights are joined
        pytest.param({"lora.rank": 2, "algo.beta": 0.1}, marks=needs("peft")),
    ],
    ids=["gpu", "lora"],
)
def test_a_saved_model_repeats_the_score_that_its_run_recorded(changes, tmp_path):
    changes = changes | REPEATABLE | {"task.eval_size": 6, "train.lr": 1e-2}
    kept = {"eval.every": 1, "eval.keep_best": True, "train.save_model": True}
    trained = run(tmp_path / "trained", changes | kept)
    summary = trained.result().summary
    assert summary["reward/eval_before"] != summary["reward/eval_after"]
    assert trained.best_model_dir.is_dir()
    saved = {"model.name": str(trained.model_dir), "eval.only": True}
    again = run(tmp_path / "again", changes | saved).result().summary
    assert again["eval/reward"] == summary["reward/eval_after"]


def test_a_time_budget_stops_a_run_that_holds_the_device(tmp_path):
    minutes = 0.1 if REHEARSING else 1
    stopped = run(tmp_path, {"train.steps": 10**6, "budget.minutes": minutes}, status="timeout")
    assert stopped.result().steps > 0
