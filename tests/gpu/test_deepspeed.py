"""ZeRO on a GPU makes the plain engine's update, in one process and in two."""

import functools
import shutil

import numpy as np
import pytest

from tests.gpu.host import CHECKSUMS, needs, needs_bfloat16, needs_two_gpus, run
from tests.models import save_tiny
from tests.runs import curve, stored

pytestmark = [pytest.mark.rehearsed, needs("deepspeed")]
needs_a_compiler = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")

# One step, so that every engine samples from the same weights. In so many micro-batches, sums kept
# in bfloat16 would be off by about 1e-2.
ONE_STEP = CHECKSUMS | {
    "deterministic": True,
    "head.name": "full",
    "rollout.top_k": 2,
    "train.steps": 1,
    "train.checkpoint_every": 1,
    "train.micro_batch_tokens": 9,
    "train.max_grad_norm": 0.3,
}
OPTIMIZER = {"offload.zero_stage": 2, "offload.optimizer_to_cpu": True}
CPU_ADAM = {"offload.cpu_adam": True, "offload.force_ds_cpu_optimizer": True}
PARAMS = OPTIMIZER | {"offload.zero_stage": 3, "offload.params_to_cpu": True}
TWO = {"train.processes": 2}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """The settings of a run in some dtype, and that run under the plain engine."""
    root = tmp_path_factory.mktemp("plain")
    # Wide enough that ZeRO-3 really empties the embeddings: it leaves small weights whole.
    name = save_tiny(root / "model", vocab_size=4000)

    @functools.cache
    def in_dtype(dtype):
        settings = ONE_STEP | {"model.name": name, "model.dtype": dtype}
        return settings, run(root / dtype, settings)

    return in_dtype


def case(name, dtype, changes, *marks):
    marks = (*marks, needs_bfloat16) if dtype == "bfloat16" else marks
    return pytest.param(dtype, changes, marks=marks, id=f"{name}-{dtype}")


@pytest.mark.parametrize(
    ("dtype", "changes"),
    [
        case("stage-1", "bfloat16", {"offload.zero_stage": 1}),
        case("stage-2", "bfloat16", {"offload.zero_stage": 2, "budget.device_gib": 3}),
        case("optimizer_torch", "float32", OPTIMIZER),
        case("params_torch", "bfloat16", PARAMS),
        case("two-ranks", "float32", TWO, needs_two_gpus),
        case("two-ranks-params_torch", "float32", TWO | PARAMS, needs_two_gpus),
        case("optimizer", "float32", OPTIMIZER | CPU_ADAM, needs_a_compiler),
        case("optimizer", "bfloat16", OPTIMIZER | CPU_ADAM, needs_a_compiler),
        case("params", "bfloat16", PARAMS | CPU_ADAM, needs_a_compiler),
    ],
)
def test_zero_gives_the_plain_gradient_and_weights(dtype, changes, plain, tmp_path):
    settings, expected = plain(dtype)
    got = run(tmp_path, settings | changes)
    optimizer = "DeepSpeedCPUAdam" if "offload.cpu_adam" in changes else "AdamW"
    assert got.result().effective["optimizer"] == optimizer
    assert curve(got, "grad_norm") == pytest.approx(curve(expected, "grad_norm"), rel=1e-3)
    for name in ("exp_avg", "weight"):
        a, b = stored(got, name), stored(expected, name)
        assert np.linalg.norm(a - b) <= 1e-3 * np.linalg.norm(b), name


@needs_bfloat16
@pytest.mark.parametrize(
    "changes", [OPTIMIZER, pytest.param(TWO, marks=needs_two_gpus)], ids=["offload", "two-ranks"]
)
def test_zero_resumes_in_bfloat16_and_keeps_making_adamws_update(changes, plain, tmp_path):
    settings = plain("bfloat16")[0] | changes | {"cuda_graph.name": "linear", "task.eval_size": 3}
    run(tmp_path, settings)
    more = {"train.steps": 3, "train.save_model": True, "resume": str(tmp_path)}
    resumed = run(tmp_path, settings | more)
    assert (resumed.result().steps, resumed.model_dir.is_dir()) == (3, True)
    assert resumed.result().summary["update/error"] < 0.02
