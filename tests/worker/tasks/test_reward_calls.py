"""Reward code as people write it for TRL and verl."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from grpo_frontier.errors import BadInput
from grpo_frontier.records.metrics import describe
from grpo_frontier.worker.tasks.user_rewards import import_function
from grpo_frontier.worker.types import Completion
from tests import runs

VERL_ROW = {
    "data_source": "sums",
    "prompt": [{"role": "user", "content": "2+2?"}],
    "reward_model": {"style": "rule", "ground_truth": 4},
    "extra_info": {"index": 7},
}


def scores(task, *texts):
    prompts = [next(task.rows())[0]] * len(texts)
    return task.score(prompts, [Completion([], [], text, False) for text in texts])


@pytest.mark.parametrize(
    "source",
    [
        "def f(data_source, solution_str, ground_truth, extra_info=None):\n"
        "    assert (data_source, ground_truth, extra_info) == ('sums', 4, {'index': 7})\n"
        "    return float(solution_str == '4')",
        "def f(solution_str, ground_truth, method='strict', score=1.0):\n"
        "    return score if int(solution_str) == ground_truth else 0",
        "async def f(data_source, solution_str, **kwargs):\n"
        "    return {'score': int(solution_str) == kwargs['ground_truth']}",
        "def f(data_sources, solution_strs, ground_truths, extra_infos):\n"
        "    return [int(s) == g for s, g in zip(solution_strs, ground_truths)]",
    ],
)
def test_verls_functions_run_on_verls_parquet(load, write, source):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([VERL_ROW]), "train.parquet")
    task = load(path="train.parquet", rewards=["number", write(source, "my.py") + ":f"])
    assert scores(task, "4", "5").parts["f"] == [1, 0]


def test_what_verl_returns_beside_the_score_is_logged(load, write):
    source = (
        "def f(solution_str, ground_truth, extra_info):\n"
        "    right = solution_str == ground_truth\n"
        "    return {'score': 2 * right - 1, 'acc': right, 'pred': solution_str}"
    )
    task = load([{"question": "q", "answer": "4"}], rewards=[write(source, "my.py") + ":f"])
    found = scores(task, "4", "5")
    assert (found.total, found.logged) == ([1, -1], {"acc": [1, 0]})
    assert found.extra == {"acc": [True, False], "pred": ["4", "5"]}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(solution_str): return {'acc': 1}", "a mapping with one under `score`"),
        ("def f(log_extra):\n    log_extra('x', [1])\n    return [0, 0]", "1 values of 'x' for 2"),
        ("def f(log_metric): log_metric('x', 'high')", r"ValueError.*\(my.py, line 1\)"),
        ("async def f(**_):\n    raise SystemExit(1)", r"SystemExit: 1 \(my.py, line 2\)"),
    ],
)
def test_a_wrong_result_or_log_is_named(load, write, source, message):
    with pytest.raises(BadInput, match=f"my.py:f .*{message}"):
        scores(load([VERL_ROW], rewards=[write(source, "my.py") + ":f"]), "4", "5")


def test_async_rewards_run_side_by_side(load, write):
    source = (
        "import asyncio\n"
        "everyone = asyncio.Barrier(3)\n"
        "async def trl(completions):\n"
        "    await asyncio.wait_for(everyone.wait(), 30)\n"
        "    return [1, 2]\n"
        "async def verl(solution_str):\n"
        "    await asyncio.wait_for(everyone.wait(), 30)\n"
        "    return int(solution_str)"
    )
    write(source, "my.py")
    task = load([VERL_ROW], rewards=["my.py:trl", "my.py:verl"])
    assert scores(task, "4", "5").total == [5, 7]


POOLED = """
import multiprocessing
from beside_the_pool import ONE

def grade(text):
    return len(text) * ONE

def f(method):
    with multiprocessing.get_context(method).Pool(1) as pool:
        return pool.map(grade, ["a", "bb"])
"""


@pytest.mark.parametrize("source", ["lib/random.py", "my rewards.v2.py", "pooled_reward"])
def test_a_rewards_functions_reach_a_pool_under_any_start_method(write, source):
    file = Path(write(POOLED, source if source.endswith(".py") else f"{source}.py"))
    write("ONE = 1", str(file.with_name("beside_the_pool.py")))
    function = import_function("reward", f"{source}:f", {})
    # A fresh interpreter, as a spawned one is, and one that leaves pytest's forkserver alone.
    program = (
        "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
        "f = pickle.load(sys.stdin.buffer); print([f(m) for m in ('fork', 'spawn', 'forkserver')])"
    )
    sent = pickle.dumps(sys.path) + pickle.dumps(function)
    done = subprocess.run([sys.executable, "-c", program], input=sent, capture_output=True)
    assert done.stdout.strip() == b"[[1, 2], [1, 2], [1, 2]]", done.stderr.decode()


LOGGING = """
import numpy

def f(completions, n, trainer_state, **kwargs):
    for value in n:
        kwargs["log_metric"]("n", numpy.float32(value))
    kwargs["log_metric"]("progress", trainer_state.global_step / trainer_state.max_steps)
    kwargs["log_metric"]("epoch", trainer_state.epoch)
    kwargs["log_metric"]("nothing", float("nan"))
    if not trainer_state.is_world_process_zero:
        kwargs["log_metric"]("second", 5)
    kwargs["log_extra"]("n", numpy.array(n))
    kwargs["log_extra"]("reward", completions)
    return [len(c) for c in completions]
"""


def test_what_two_processes_log_reaches_the_metrics_and_the_samples(write, tmp_path):
    pytest.importorskip("deepspeed")
    rows = write([{"prompt": f"row {n}", "n": n} for n in (1, 2, 9)])
    changes = {
        "task.name": "file",
        "task.path": str(tmp_path / rows),
        "task.rewards": [f"{tmp_path / write(LOGGING, 'my.py')}:f"],
        "probe.every": 0,
    }
    folder = runs.run_two_ranks(tmp_path / "run", changes)
    logged = {
        name: runs.curve(folder, f"reward/logged/{name}")
        for name in ("n", "progress", "epoch", "second")
    }
    assert logged == {"n": [4, 4], "progress": [0, 0.5], "epoch": [0, 1], "second": [5, 5]}
    assert "reward/logged/nothing" not in folder.curves()[1]
    assert describe("reward/logged/n").name
    samples = [json.loads(line) for line in folder.samples_file.read_text().splitlines()]
    assert {row["n"] for row in samples} == {1, 2, 9}
    for row in samples:
        assert (row["prompt"], row["extra/reward"]) == (f"row {row['n']}", row["completion"])
        assert row["reward"] == len(row["completion"])
