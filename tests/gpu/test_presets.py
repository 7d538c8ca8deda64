"""Whole runs as a GPU user starts them, at Qwen3-0.6B's shape with random weights."""

import pytest
import torch

from tests.gpu.host import GPU, HAS_BFLOAT16, MINIMAL, REHEARSING, needs_gib, run
from tests.runs import curve

SHAPE = {
    "model.name": "Qwen/Qwen3-0.6B",
    "model.init": "random",
    "task.max_prompt_tokens": 128,
    "rollout.max_new_tokens": 32,
}


@pytest.mark.rehearsed
@pytest.mark.parametrize(
    "preset",
    [
        pytest.param(GPU | {"train.lr": 1e-5}, marks=needs_gib(14)),
        GPU | MINIMAL | {"train.lr": 0.01},
    ],
    ids=["gpu", "gpu,minimal"],
)
def test_a_preset_trains_with_the_kernel_and_graphs_and_samples_what_it_scores(preset, tmp_path):
    folder = run(tmp_path, preset | ({} if REHEARSING else SHAPE))
    result = folder.result()
    print(*result.notices, sep="\n")
    assert min(curve(folder, "grad_norm")) > 0
    assert result.summary["gradient/error"] < 0.1
    assert max(curve(folder, "rollout_is/max")) < 1.5
    assert result.effective["train.share_prefixes"]
    if not REHEARSING:
        assert result.effective["model.dtype"] in ("bfloat16", "float16")
        assert result.effective["head.kernel"] == "triton"
        if HAS_BFLOAT16 and torch.__version__ >= (2, 13):
            assert result.effective["rollout.attention"] == "flash"
            assert "flash" in result.effective["update.attention"]
        assert result.summary["cuda_graph/captured"] > 0
        assert not any("a CPU's defaults" in notice for notice in result.notices)
