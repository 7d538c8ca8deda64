"""The commands that a report offers."""

import shlex
from dataclasses import replace

import pytest

from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.lab.report import commands, table
from grpo_frontier.lab.results.labels import RunLabel
from grpo_frontier.lab.results.sweep import SweepRecord
from tests.lab.report.studies import LORA, REWARD, TOPK, setting, sweep
from tests.lab.report.test_answer import analyse, said
from tests.lab.report.test_folders import record


def test_a_run_that_could_not_learn_gets_a_command_that_can(tmp_path):
    record(tmp_path, TOPK | {"train.lr": 0.0, "train.steps": 3, "probe.every": 1})
    record(tmp_path, {"train.steps": 3})
    offered = [commands.training(setting) for setting in analyse(tmp_path).section.settings]
    assert offered == ["grpo-frontier run entropy.name=topk", "grpo-frontier run train.steps=3"]


def test_the_command_that_trains_starts_from_the_real_weights(tmp_path):
    record(tmp_path, {"model.init": "random", "task.name": "synthetic", "head.name": "full"})
    (setting,) = analyse(tmp_path).section.settings
    assert "model.init=random" in commands.again(setting)
    assert commands.training(setting) == "grpo-frontier run head.name=full"


@pytest.mark.parametrize(
    "typed",
    [
        "lora=r16 task.eval_size=0",
        "head=sparse head.k=64 train.lr=0 train.steps=3 seed=4",
        "preset=minimal task=synthetic",
        "optimizer=sgd model.dtype=bfloat16 task.eval_size=0",
        "entropy=topk algo.entropy_coef=0.01 task.eval_size=0",
    ],
)
def test_without_reward_the_cost_is_not_measured(tmp_path, typed):
    composer = Composer.open()
    spec = composer.spec(typed.split())
    folder = record(tmp_path, summary={REWARD: 0.3} if spec.task.eval_size else {})
    folder.write_spec(spec)
    RunLabel("", typed.split()).write(folder)
    folder.conclude()
    analysis = analyse(tmp_path)
    assert "was not measured. -cn accuracy shows how" in said(analysis)
    assert table.columns(analysis)["reward against the baseline"][0].lines == ["not measured"]


def test_the_commands_of_a_fit_keep_the_users_task_though_its_trials_ran_another(tmp_path):
    asked = ["task=digits", "task.eval_size=100", "train.steps=500", "lora=r16"]
    _, runs = setting(LORA | {"task.name": "synthetic", "train.steps": 3}, 1400)
    sweep(tmp_path, [({"overrides": asked}, runs)])
    replace(SweepRecord.read(tmp_path), sampler="fit").write(tmp_path)
    analysis = analyse(tmp_path)
    (only,) = analysis.section.settings
    assert [shlex.split(way(only))[2:] for way in (commands.training, commands.again)] == [
        asked
    ] * 2
