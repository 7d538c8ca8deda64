"""Dynamic sampling, on scripted rewards."""

import pytest

from grpo_frontier.records import RunFolder
from grpo_frontier.spec import TaskSpec
from grpo_frontier.spec.main_reward import main_reward
from grpo_frontier.worker.evaluation.scores import evaluate
from grpo_frontier.worker.measure.step_metrics import reward_metrics
from grpo_frontier.worker.runtime.run_logger import RunLogger
from grpo_frontier.worker.types import Rollouts, Scores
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


def _collector(groups, rewards, **changes):
    task = TaskSpec(rewards=rewards)
    changes |= {"task.name": "arithmetic", "task.tools": [], "task.rewards": rewards}
    changes |= {"train.prompts": 1, "task.main_reward": main_reward(task)}
    return scripted_collector([[[text] for text in group] for group in groups], changes)


def test_a_group_that_only_the_length_penalty_tells_apart_is_flat(collector_of):
    changes = {"algo.dynamic_sampling": True, "algo.max_sampling_rounds": 3}
    collector = _collector([["no", "no idea"]] * 3, ["number", "length_penalty"], **changes)
    batch, metrics = collector.next_batch(1)
    assert batch.rewards[0, 0] > batch.rewards[0, 1]
    assert (metrics["dynamic_sampling/rounds"], metrics["dynamic_sampling/flat_share"]) == (3, 1)


def test_the_main_reward_and_not_a_format_listed_first_decides_what_passes(collector_of, tmp_path):
    (tmp_path / "my.py").write_text(f"{REWARD}\ndef tidy_format(completions): return [1, 1]")
    changes = {"eval.samples": 2, "task.eval_size": 1}
    collector = _collector(["01"], ["my.py:tidy_format", "my.py:written"], **changes)
    metrics = evaluate(collector, RunLogger(RunFolder(tmp_path), writes=False), 0, 0)
    assert (metrics["eval/pass_at/1"], metrics["eval/reward"]) == (0.5, 1.5)


def test_a_group_that_the_main_reward_skips_goes_to_the_next_judge():
    parts = {"sums": [1, None, None, None], "code": [0, 1, 0, 1]}
    rollouts = Rollouts([], [], Scores([1, 1, 0, 1], parts, judges=("sums", "code")), 2)
    assert rollouts.main_rewards.nan_to_num(-1).tolist() == [[1, -1], [0, 1]]


@pytest.mark.parametrize(
    ("task", "main"),
    [
        ({"rewards": ["number"]}, None),
        ({"rewards": ["r1_format", "math"], "reward_weights": [5, 1]}, "math"),
        ({"rewards": ["r1_format", "m:f", "length_penalty"]}, "m:f"),
        ({"rewards": ["m:tags", "m:information"], "reward_weights": [1, 2]}, "m:information"),
        ({"rewards": ["m:xml_count", "m:correct_format", "m:is_correct"]}, "m:is_correct"),
        ({"rewards": ["length_penalty"], "environment": "m:Game"}, "m:Game"),
    ],
)
def test_the_main_reward_is_the_one_for_correctness_or_the_heaviest(task, main):
    assert main_reward(TaskSpec(**task)) == main
