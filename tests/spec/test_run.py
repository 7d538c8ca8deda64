import math
import re

import pytest

from grpo_frontier.errors import BadInput
from grpo_frontier.spec import RunSpec


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"train.stepz": 2}, "Did you mean steps?"),
        ({"train.steps": 0}, "train.steps=0 must be at least 1"),
        ({"train.steps": True}, "a whole number"),
        ({"train.lr": math.nan}, "train.lr=nan must be a number"),
        ({"train.group_size": 1}, "at least 2"),
        ({"entropy.k": -1}, "entropy.k=-1"),
        ({"rollout.stop": "x"}, "must be a list"),
        ({"report_to": ["wand"]}, "Did you mean wandb?"),
        ({"head.name": "fuse"}, "Did you mean fused?"),
        ({"entropy.name": "none", "algo.entropy_coef": 0.1}, "need an entropy"),
        ({"offload.zero_stage": 2, "offload.params_to_cpu": True}, "ignores it at stage 2"),
        ({"offload.optimizer_to_cpu": True}, "ignores it at stage 0"),
        ({"offload.cpu_adam": True}, "needs offload.optimizer_to_cpu"),
        ({"offload.force_ds_cpu_optimizer": True}, "needs offload.cpu_adam"),
        ({"offload.moments_to_disk": True, "offload.zero_stage": 1}, "zero_stage=0"),
        ({"offload.moments_to_disk": True, "train.processes": 2}, "runs in one process"),
    ],
)
def test_a_spec_that_cannot_work_is_refused_with_its_cause(changes, named):
    with pytest.raises(BadInput, match=re.escape(named)):
        RunSpec().with_values(changes)


@pytest.mark.parametrize(
    ("changes", "same"),
    [
        ({"entropy.k": 7}, True),
        ({"entropy.name": "topk", "entropy.k": 0}, True),
        ({"head.k": 7, "cuda_graph.count": 2, "lora.alpha": 1, "offload.reference": True}, True),
        ({"output_dir": "elsewhere", "offload.pin_memory": False}, True),
        ({"report_to": ["tensorboard", "wandb"]}, True),
        ({"entropy.name": "topk"}, False),
        ({"head.chunk_tokens": 7}, False),
        ({"seed": 1}, False),
    ],
)
def test_a_runs_identity_leaves_out_paths_and_inert_keys(changes, same):
    assert (RunSpec().with_values(changes).hash() == RunSpec().hash()) is same
