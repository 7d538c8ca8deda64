"""Whole runs with tools, dynamic sampling and mini-batches, each in a process of its own."""

import os
import signal

import numpy as np
import pytest

from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.lab.predict.client import Predictor
from grpo_frontier.lab.results.samples import read_samples
from grpo_frontier.lab.runs.show_samples import Choice, show_samples
from grpo_frontier.lab.sweep.fit.plan import longest_prompt, worst_case
from grpo_frontier.records.metrics import describe
from grpo_frontier.spec import flatten
from tests import runs
from tests.models import quick_spec
from tests.tools import save_caller

pytestmark = pytest.mark.slow

CODE = """
import pathlib, random, threading

class Game:
    "Its prompt is drawn. Its reward is rare, so that many groups are flat."

    def reset(self, **row):
        self.seen = []
        return f" Level {random.randrange(1000)}."

    def calculator(self, expression: str) -> int:
        '''Counts.

        Args:
            expression: Any.
        '''
        self.seen.append(expression)
        return len(self.seen)

    def get_reward(self):
        return float(self.seen[:1] == ["7*6"])

def calculator(expression: str) -> str:
    '''Hangs after the first step.

    Args:
        expression: Any.
    '''
    here = pathlib.Path(__file__).parent
    if '"kind": "step"' in (here / "run/events.jsonl").read_text():
        (here / "called").touch()
        threading.Event().wait()
"""


@pytest.fixture
def game(tmp_path):
    (tmp_path / "my.py").write_text(CODE)
    return save_caller(tmp_path / "model") | {
        "task.tools": [],
        "task.rewards": [],
        "task.environment": f"{tmp_path / 'my.py'}:Game",
        "task.max_prompt_tokens": 500,
        "task.eval_size": 3,
        "algo.dynamic_sampling": True,
        "algo.beta": 0.05,
        "train.mini_batches": 4,
        "train.group_size": 2,
        "train.checkpoint_every": 1,
        "train.steps": 4,
    }


def steady(folder):
    return {
        (step, name): value
        for step, metrics in folder.curves().items()
        for name, value in metrics.items()
        if name.startswith(("reward/", "completion/", "dynamic_sampling/", "tools/"))
        and name != "tools/wait_s"
    }


def test_a_run_resumes_exactly_with_one_process_or_two(game, tmp_path):
    wholes = []
    for name, run in (("one", runs.run), ("two", runs.run_two_ranks)):
        whole = run(tmp_path / name / "whole", game)
        broken = run(tmp_path / name / "broken", game | {"train.steps": 2})
        (broken.path / ".store").unlink(missing_ok=True)
        run(broken.path, game | {"resume": str(broken.path)})
        assert np.array_equal(runs.stored(broken, "weight"), runs.stored(whole, "weight"))
        assert steady(broken) == steady(whole)
        assert max(runs.curve(whole, "dynamic_sampling/rounds")[:2]) > 1
        assert min(runs.curve(whole, "grad_norm")) > 0
        wholes.append(whole)
    one, two = wholes
    assert steady(two) == steady(one)
    assert runs.curve(two, "loss") == pytest.approx(runs.curve(one, "loss"), abs=1e-4)
    assert [name for name in one.curves()[1] if not describe(name).name] == []
    assert one.result().summary["tools/calls"] == sum(runs.curve(one, "tools/calls")) > 0


def test_samples_shows_the_turns(game, tmp_path, capsys):
    folder = runs.run(tmp_path / "run", game | {"train.steps": 1})
    assert not any(sample.extra for sample in read_samples(folder))
    show_samples(folder.path, Choice("train", [1], 0, "", failed=False, full=True))
    shown = capsys.readouterr().out
    assert "\ntool calculator: 1" in shown
    assert "\nassistant: " in shown
    assert " Level " in shown


def test_a_sigterm_during_a_call_that_hangs_saves_the_step_before(game, tmp_path):
    hanging = {"task.environment": None, "task.tools": [f"{tmp_path / 'my.py'}:calculator"]}
    hanging |= {"task.rewards": ["number"], "rollout.tool_timeout": 10_000}
    hanging |= {"train.checkpoint_every": 0}
    folder, process = runs.start(tmp_path / "run", game | hanging)
    try:
        runs.wait_for((tmp_path / "called").exists)
    finally:
        os.kill(process.pid, signal.SIGTERM)
    runs.finish(process, 120)
    assert (folder.result().status, folder.last_checkpoint()) == ("interrupted", 1)


def test_fit_tries_the_cache_and_the_turns_of_the_real_run(tmp_path):
    caller = save_caller(tmp_path / "model")
    given = [f"model.name={caller['model.name']}", "task=calculator", "rollout.max_turns=3"]
    given += ["train.steps=1", "task.eval_size=0", "train.save_model=false", "device=cpu"]
    spec = Composer.open().spec(given)
    longest = longest_prompt(spec)
    trial = Composer.open().spec([*given, *worst_case(spec, longest, 0)])
    assert (trial.task.name, trial.rollout.max_turns) == ("synthetic", 3)
    assert longest > longest_prompt(spec.with_values({"task.tools": []})) + 200
    real, tried = (
        runs.run(tmp_path / name, flatten(one.to_dict()) | {"train.steps": 1}).result()
        for name, one in (("real", spec), ("trial", trial))
    )
    key = "rollout.cache_tokens"
    assert real.effective[key] == tried.effective[key] == 32 * (longest + 80)
    key = "update/largest_micro_batch"
    assert real.summary[key] <= tried.summary[key]


def test_predict_counts_the_turns_cache_and_takes_mini_batches_and_dynamic_sampling(tmp_path):
    sizes = {"train.prompts": 8, "train.group_size": 8, "train.micro_batch_tokens": 2**20}
    spec = quick_spec(save_caller(tmp_path / "model") | sizes)
    in_parts = spec.with_values({"train.mini_batches": 8, "algo.dynamic_sampling": True})
    with Predictor() as predict:
        whole, parts = predict(spec), predict(in_parts)
    longest = whole.effective["task.longest_prompt"]
    assert longest > 300  # a question alone has under 100 bytes
    cached = 2 * 2 * 2 * 8 * 4  # layers, keys and values, heads, their width, and float32's bytes
    mib = 64 * (longest + 90) * cached / 2**20
    assert whole.parts_by_phase["rollout"]["KV cache"] == pytest.approx(mib, rel=0.02)
    key = "update/largest_micro_batch"
    assert (whole.summary[key], parts.summary[key]) == (8 * (longest + 8 * 89), longest + 8 * 89)
