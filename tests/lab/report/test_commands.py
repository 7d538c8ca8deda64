"""The commands that a report offers."""

import shlex
from dataclasses import replace

import pytest

from grpo_frontier.lab.config.composer import Composer, plain_data
from grpo_frontier.lab.report import answer, commands, table
from grpo_frontier.lab.results.labels import RunLabel
from grpo_frontier.lab.results.sweep import SweepRecord
from grpo_frontier.lab.sweep.planning import make_plan
from grpo_frontier.lab.sweep.settings import SweepSettings
from grpo_frontier.spec import RunSpec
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
def test_without_reward_the_cost_is_not_measured_and_a_command_measures_it(tmp_path, typed):
    composer = Composer.open()
    spec = composer.spec(typed.split())
    folder = record(tmp_path, summary={REWARD: 0.3} if spec.task.eval_size else {})
    folder.write_spec(spec)
    RunLabel("", typed.split()).write(folder)
    folder.conclude()
    analysis = analyse(tmp_path)
    assert said(analysis).endswith("was not measured.")
    assert table.columns(analysis)["reward against the baseline"][0].lines == ["not measured"]

    exact, lossy = measuring_specs(analysis)
    assert (exact.lossy(), lossy.lossy()) == ({}, spec.lossy())
    assert all(
        s.train.lr and s.task.eval_size and s.task.name == "arithmetic" for s in (exact, lossy)
    )


def measuring_specs(analysis):
    """The settings of the one sweep that the page offers, read as the command line reads it."""
    (command,) = commands.measuring_reward(answer.unmeasured(analysis))
    composer, words = Composer.open(), shlex.split(command)[3:]
    sweeper = SweepSettings.from_dict(plain_data(composer.config(words).hydra.sweeper))
    plan = make_plan(composer, sweeper, [word for word in words if "hydra." not in word])
    return [plan.spec(point) for point in plan.grid.values()]


def test_one_command_measures_every_lossy_setting_from_its_own_rate_and_for_long_enough(tmp_path):
    brief = {"train.steps": 5, "task.eval_size": 0, "train.prompts": 4}
    lossy = [LORA | {"train.lr": 2e-4, "lora.targets": ["q_proj", "v_proj"]}]
    lossy += [{"head.name": "sparse", "head.k": k} for k in (16, 64)]
    made = [setting(brief | changes, 1000 + 100 * n) for n, changes in enumerate([*lossy, {}])]
    assert [spec.hash() for spec in measuring_specs(analyse(sweep(tmp_path, made)))] == [
        RunSpec().with_values({"train.prompts": 4, "train.save_model": False} | changes).hash()
        for changes in ({}, *lossy)
    ]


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
    assert {(s.task.name, s.train.steps) for s in measuring_specs(analysis)} == {("digits", 500)}
