"""Real CUDA graphs against eager sampling."""

import pytest
import torch

from grpo_frontier.records import RunFolder
from tests.models import accumulate, fixed_rollouts, make_trainer, plain_model, save_tiny
from tests.sampling import (
    GRAPHS,
    UNEVEN,
    assert_greedy_equals_generate,
    ids_of,
    sample,
    save_uneven,
)
from tests.worker.model.checks import train_once
from tests.worker.model.test_hybrids import HYBRIDS, long_memory

CUDA = {"device": "cuda"}


@pytest.mark.parametrize("setting", GRAPHS)
def test_real_graphs_give_generates_greedy_output(setting, tmp_path):
    name = save_uneven(tmp_path / "model")
    changes = CUDA | UNEVEN | GRAPHS[setting] | {"model.name": name, "rollout.top_k": 1}
    trainer = make_trainer(tmp_path, changes)
    assert_greedy_equals_generate(trainer, plain_model(name).cuda())
    metrics = sample(trainer)[1]
    used = [name for name, steps in metrics.items() if "/steps/" in name and steps]
    assert metrics["cuda_graph/captured"] == len(used)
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
    assert ("cuda_graph/capture_s" in sample(graphed)[1]) != keep


@pytest.mark.parametrize("family", ["qwen3", *HYBRIDS])
def test_joined_weights_and_recurrent_states_under_real_graphs(family, tmp_path):
    name = save_tiny(tmp_path / "model", family, long_memory, **HYBRIDS.get(family, {}))
    changes = {"model.name": name, "rollout.max_new_tokens": 32, "lora.rank": 4}
    trainer = make_trainer(tmp_path, CUDA | GRAPHS["linear"] | changes)
    for step in (1, 2):
        train_once(trainer)
        rollouts, metrics = trainer.collector.next_batch(step)
        scored = trainer.updater.reference_logp(trainer.policy, rollouts)
        torch.testing.assert_close(rollouts.sampler_logp, scored, atol=0.02, rtol=0)
        assert metrics["cuda_graph/replays"] > 0


def test_a_sync_that_only_the_capture_notices_falls_back_to_eager_steps(tmp_path):
    changes = CUDA | UNEVEN | {"model.name": save_uneven(tmp_path / "model")}
    expected = ids_of(make_trainer(tmp_path, changes))
    trainer = make_trainer(tmp_path, changes | GRAPHS["linear"])

    def sync_in_a_capture(*_):
        if torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream().synchronize()

    trainer.policy.model.get_input_embeddings().register_forward_hook(sync_in_a_capture)
    assert ids_of(trainer) == expected
    assert "cannot be captured" in RunFolder(tmp_path).result().notices[-1]
    torch.cuda.empty_cache()
    assert accumulate(trainer, fixed_rollouts())[1].isfinite().all()
