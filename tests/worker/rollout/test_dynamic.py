"""Dynamic sampling, on scripted rewards."""

import pytest

from grpo_frontier.worker.measure.step_metrics import reward_metrics
from tests.tools import scripted_collector

REWARD = """
def written(completions, **kwargs):
    return [None if (text := c[0]["content"]) == "-" else float(text) for c in completions]
"""


@pytest.fixture
def collector_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my.py").write_text(REWARD)

    def make(groups, **algo):
        changes = {"task.name": "arithmetic", "task.tools": [], "task.rewards": ["my.py:written"]}
        changes |= {"train.prompts": 2, "algo.dynamic_sampling": True}
        changes |= {f"algo.{key}": value for key, value in algo.items()}
        return scripted_collector([[[reward] for reward in group] for group in groups], changes)

    return make


def test_flat_groups_are_replaced_and_the_metrics_describe_all_that_was_sampled(collector_of):
    collector = collector_of(["00", "01", "11", "1-", "23", "45", "67", "89"])
    batch, metrics = collector.next_batch(1)
    prompts = collector.task.prompts(0, 6)
    assert batch.rewards.tolist() == [[0, 1], [2, 3]]
    assert batch.prompts == [prompts[1]] * 2 + [prompts[4]] * 2
    assert collector.cursor == 6
    assert {k.partition("/")[2]: v for k, v in metrics.items() if k.startswith("dynamic")} == {
        "rounds": 3,
        "extra_groups": 4,
        "extra_tokens": 16,
        "flat_share": 0,
    }
    rewards = reward_metrics(batch)
    assert rewards["reward/mean"] == pytest.approx(18 / 11)
    assert rewards["reward/flat_group_share"] == 0.5
    seeds = [request.seed for requests in collector.sampler.requests for request in requests]
    assert len(set(seeds)) == 12


def test_when_the_rounds_run_out_flat_groups_fill_the_batch(collector_of):
    collector = collector_of(["55", "11", "22", "01", "01"], max_sampling_rounds=2)
    batch, metrics = collector.next_batch(1)
    assert batch.rewards.tolist() == [[5, 5], [0, 1]]
    assert (metrics["dynamic_sampling/flat_share"], collector.cursor) == (0.5, 4)


def test_a_batch_without_a_flat_group_is_the_one_that_a_plain_run_takes(collector_of):
    dynamic, plain = (collector_of(["01", "21"], dynamic_sampling=on) for on in (True, False))
    batch, same = dynamic.next_batch(1)[0], plain.next_batch(1)[0]
    assert (batch.prompts, batch.completions) == (same.prompts, same.completions)
    assert (dynamic.sampler.requests, dynamic.cursor) == (plain.sampler.requests, plain.cursor)
