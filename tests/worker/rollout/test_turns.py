"""Multi-turn rollouts from the real samplers, against transformers' own forward pass."""

import pytest
import torch

from grpo_frontier.spec import RolloutSpec, TrainSpec, sizing
from tests.models import accumulate, make_trainer, plain_logps, plain_model, save_tiny
from tests.tools import save_caller

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    return save_caller(tmp_path_factory.mktemp("caller")) | {"train.prompts": 2}


@pytest.fixture(scope="module")
def usual(caller, tmp_path_factory):
    trainer = make_trainer(tmp_path_factory.mktemp("run"), caller)
    return trainer, trainer.collector.next_batch(1)[0]


def test_every_turn_is_sampled_from_the_model_given_all_that_came_before(caller, usual):
    trainer, rollouts = usual
    assert len({len(c.conversation.turns) for c in rollouts.completions}) > 2
    assert max(len(c.ids) for c in rollouts.completions) <= 90
    with torch.no_grad():
        plain = plain_logps(plain_model(caller["model.name"]), rollouts)
    logp, entropy = (
        torch.cat([x[c.loss_mask] for x, c in zip(each, rollouts.completions, strict=True)]).float()
        for each in zip(*plain, strict=True)
    )
    old = accumulate(trainer, rollouts)[0].batch.old
    torch.testing.assert_close(rollouts.sampler_logp, logp, atol=1e-5, rtol=0)
    torch.testing.assert_close((old.logp, old.entropy), (logp, entropy), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "changes",
    [
        {"train.share_prefixes": False},
        {"rollout.max_sequences": 4, "cuda_graph.name": "exponential"},
        {"rollout.cache_tokens": 1000},
        pytest.param({"cuda_graph.name": "linear", "cuda_graph.max_tokens": 2048}, marks=slow),
        pytest.param({"rollout.max_sequences": 5, "rollout.keep_cache": True}, marks=slow),
    ],
    ids=["fallback", "few-slots", "small-cache", "padded-prefill", "kept-cache"],
)
def test_the_sampler_and_its_sizes_change_no_turn(caller, usual, changes, tmp_path):
    rollouts, _ = make_trainer(tmp_path, caller | changes).collector.next_batch(1)
    assert [c.ids for c in rollouts.completions] == [c.ids for c in usual[1].completions]
    torch.testing.assert_close(rollouts.sampler_logp, usual[1].sampler_logp, atol=1e-5, rtol=0)


@pytest.mark.parametrize("distinct", [False, True])
def test_the_worst_case_takes_its_turns_at_full_length(distinct, tmp_path):
    changes = {"rollout.max_turns": 3, "task.distinct_prompts": distinct}
    changes["model.name"] = save_tiny(tmp_path / "model")
    trainer = make_trainer(tmp_path, changes | {"train.prompts": 1, "train.group_size": 2})
    sampler, contexts = trainer.collector.sampler, []
    generate = sampler.generate
    sampler.generate = lambda asked: contexts.append(len(asked[0].prompt)) or generate(asked)
    rollouts, _ = trainer.collector.next_batch(1)
    assert (contexts, rollouts.lengths.tolist()) == ([24, 27, 30], [8, 8])
    assert (rollouts.prompts[0].ids != rollouts.prompts[1].ids) == distinct
    assert sampler.effective["rollout.cache_tokens"] == 2 * (24 + 8)
    with torch.no_grad():
        plain = torch.cat(
            [logp for logp, _ in plain_logps(plain_model(changes["model.name"]), rollouts)]
        )
    torch.testing.assert_close(rollouts.sampler_logp, plain.float(), atol=1e-4, rtol=0)


def test_a_later_turn_always_fits_its_slots_and_the_smallest_cache():
    for limit in (1, 2, 3, 7, 64):
        rollout = RolloutSpec(max_new_tokens=limit)
        cache = sizing.cache_tokens(TrainSpec(prompts=1, group_size=2), rollout, 5, multi_turn=True)
        for used in range(limit):
            for left in range(1, limit + 1):
                row, prompt = sizing.slot_lengths(rollout, 5, 5 + used, left)
                assert (row >= max(1, left - 1), prompt >= 5 + used) == (True, True)
                assert row + prompt <= cache
        for turns in (1, 2, 5, 100):
            lengths = sizing.synthetic_turns(RolloutSpec(max_new_tokens=limit, max_turns=turns))
            assert (sum(lengths), len(lengths)) == (limit, min(turns, limit))
            assert min(lengths) > 0
