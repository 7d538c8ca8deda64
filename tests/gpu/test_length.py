"""Long completions: the kernels that a GPU takes for chunks, and graphs over a cache that moves."""

import pytest
import torch

from tests.gpu.host import ON_DEVICE, needs_bfloat16
from tests.models import END, accumulate, make_trainer, save_tiny
from tests.tensors import relative
from tests.worker.update.test_split import WINDOWED, random_rollouts

GRAPHS = {"cuda_graph.name": "linear"}


@pytest.mark.rehearsed
@pytest.mark.parametrize(
    ("dtype", "within"), [("float32", 1e-4), pytest.param("bfloat16", 0.05, marks=needs_bfloat16)]
)
def test_a_split_update_has_the_whole_ones_gradient(dtype, within, tmp_path):
    name = save_tiny(tmp_path / "model", "qwen3", head_dim=64, initializer_range=0.05, **WINDOWED)
    changes = {"model.name": name, "model.dtype": dtype, "model.master_weights": False}
    changes |= ON_DEVICE | {"rollout.max_new_tokens": 200}
    split = {"train.micro_batch_tokens": 48, "offload.activations": True}
    rollouts = random_rollouts([70, 2], [1, 3, 150], masked=True)
    trainers = [
        make_trainer(tmp_path, changes | x) for x in (split, {"train.micro_batch_tokens": 999})
    ]
    assert trainers[0].policy.can_split
    assert relative(*(accumulate(trainer, rollouts)[1] for trainer in trainers)) < within


@pytest.mark.rehearsed
@pytest.mark.parametrize("window", [0, 100])
def test_graphs_over_a_small_cache_sample_as_eager_steps_over_a_whole_one(window, tmp_path):
    name = save_tiny(tmp_path / "model", "qwen3", head_dim=64, eos_token_id=END)
    changes = ON_DEVICE | {
        "model.name": name,
        "rollout.max_new_tokens": 200,
        "rollout.window": window,
    }
    whole, _ = make_trainer(tmp_path, changes).collector.next_batch(1)
    small = make_trainer(tmp_path, changes | GRAPHS | {"rollout.cache_tokens": 400})
    rollouts, metrics = small.collector.next_batch(1)
    assert metrics["rollout/recomputed_tokens"] > 0
    assert small.policy.device.type == "cpu" or metrics["cuda_graph/replays"] > 100
    # Another kernel's rounding can draw a neighbouring token, and the rest then differs.
    same = [a.ids == b.ids for a, b in zip(rollouts.completions, whole.completions, strict=True)]
    assert torch.tensor(same).float().mean() >= 0.75


@needs_bfloat16
def test_the_updates_peak_grows_by_a_few_hidden_states_a_token(tmp_path):
    sizes = {"hidden_size": 512, "num_hidden_layers": 24, "max_position_embeddings": 4200}
    name = save_tiny(tmp_path / "model", head_dim=64, initializer_range=0.02, **sizes)
    changes = {"model.name": name, "model.dtype": "bfloat16", "rollout.max_new_tokens": 4096}
    changes |= {"train.micro_batch_tokens": 512, "offload.activations": True, "lora.rank": 4}
    trainer, peaks = make_trainer(tmp_path, ON_DEVICE | changes), []
    for tokens in (1024, 1024, 4096):  # the first makes the gradients
        torch.cuda.reset_peak_memory_stats()
        accumulate(trainer, random_rollouts([4], [tokens, 1]))
        peaks.append(torch.cuda.max_memory_allocated())
    assert (
        peaks[2] - peaks[1]
    ) / 3072 < 8 * 512 * 4  # the 24 layers' inputs alone would be 12 more
