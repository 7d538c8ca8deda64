import json
from pathlib import Path

import pytest

from grpo_frontier.errors import BadInput
from grpo_frontier.worker.types import Completion

ROW = {"question": "2+2?", "answer": 4, "Skill Level": "easy"}
COMPLETIONS = [Completion([1, 2], [0, 0], "4", False), Completion([3] * 16, [0] * 16, "5", True)]


@pytest.fixture
def score(load, write):
    def score(source, rewards=("my.py:f",), row=ROW, **keys):
        write(source, "my.py")
        task = load([row], rewards=list(rewards), **keys)
        return task.score(task.prompts(0, 2), COMPLETIONS)

    return score


def test_rewards_are_kept_apart_and_summed_by_weight_without_the_missing(score):
    scores = score(
        "def f(**_): return [None, 3]",
        ["number", "my.py:f", "length_penalty"],
        reward_weights=[2, 0.5, 1],
        free_tokens=8,
    )
    assert scores.parts == {"number": [1, 0], "f": [None, 3], "length_penalty": [0, -1]}
    assert scores.total == [2, 0.5]


def test_none_and_nan_are_no_reward_rather_than_zero(score):
    assert score("def f(**_): return [None, float('nan')]").total == [None, None]


@pytest.mark.parametrize("is_chat", [True, False])
def test_a_function_gets_trls_keywords(score, is_chat):
    prompt = [{"role": "user", "content": "q"}] if is_chat else "q"
    score(
        "import json, pathlib\n"
        "def f(trainer_state, log_metric, log_extra, **given):\n"
        "    pathlib.Path('given.json').write_text(json.dumps(given))\n"
        "    return [0, 0]",
        ["number", "my.py:f"],
        {"prompt": prompt, "ground_truth": 4, "extra": {"id": 7}},
    )
    assert json.loads(Path("given.json").read_text()) == {
        "prompts": [prompt] * 2,
        "completions": [[{"role": "assistant", "content": t}] if is_chat else t for t in "45"],
        "completion_ids": [[1, 2], [3] * 16],
        "ground_truth": [4, 4],
        "answer": [4, 4],
        "extra": [{"id": 7}] * 2,
    }


@pytest.mark.parametrize(
    "source",
    [
        "def f(skill_level): return [skill_level[0] == 'easy', False]",
        "async def f(completions, **_): return [1, 0]",
        "import numpy\ndef f(**_): return numpy.array([1, 0], dtype='float32')",
        "import torch\ndef f(**_): return [torch.tensor(1.0), torch.tensor(0)]",
        "import functools\nf = functools.partial(lambda top, **_: (top, 0), top=1)",
        "def f(log_metric, **_):\n    log_metric('x', 1)\n    return [1, 0]",
        "from __future__ import annotations\nimport dataclasses\n"
        "@dataclasses.dataclass\nclass F:\n    top: int\n"
        "    def __call__(self, **_): return [self.top, 0]\nf = F(1)",
    ],
)
def test_the_usual_ways_to_write_a_function_work(score, source):
    assert score(source).total == [1, 0]


def test_trls_own_reward_runs_unchanged(load):
    task = load([ROW], rewards=["trl.rewards:think_format_reward"])
    said = [Completion([], [], text, False) for text in ("<think>a</think>4", "4")]
    assert task.score(task.prompts(0, 2), said).parts == {"think_format_reward": [1, 0]}


def test_modules_beside_the_file_or_in_the_working_folder_are_found(score, write):
    write("TOP = 5", "lib/sibling_of_reward.py")
    write("from sibling_of_reward import TOP\ndef number(**_): return [TOP, 0]", "lib/r.py")
    write("def number(**_): return [6, 0]", "reward_in_cwd.py")
    parts = score("", ["number", "lib/r.py:number", "reward_in_cwd:number"]).parts
    assert parts == {"number": [1, 0], "number_2": [5, 0], "number_3": [6, 0]}


def test_a_function_that_edits_its_arguments_harms_nothing(score):
    source = (
        "def f(prompts, completion_ids):\n"
        "    prompts[0].clear(); completion_ids[0].clear()\n"
        "    return [0, 0]\n"
        "def g(prompts, completion_ids): return [len(prompts[0]), len(completion_ids[0])]"
    )
    assert score(source, ["my.py:f", "my.py:g"]).parts["g"] == [1, 2]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(**_):\n    return 1 / 0", r"raised ZeroDivisionError: .*\(my.py, line 2\)"),
        ("import json\ndef f(**_): json.loads('')", r"raised JSONDecodeError.*\(my.py, line 2\)"),
        ("def f(**_): raise SystemExit(0)", "raised SystemExit"),
        ("def f(**_): return [1]", "returned 1 values for 2 completions"),
        ("def f(**_): return 1.0", "returned 1.0, of type float"),
        ("def f(**_): pass", "returned None"),
        ("def f(**_): return [1, '0']", "of type str, for completion 2"),
        ("def f(**_): return [[1], [0]]", "of type list, for completion 1"),
        ("def f(**_): return [1, float('inf')]", "returned inf"),
    ],
)
def test_a_function_that_misbehaves_is_named(score, source, message):
    with pytest.raises(BadInput, match=f"my.py:f .*{message}"):
        score(source)


@pytest.mark.parametrize(
    ("source", "entry", "message"),
    [
        ("def f(solution, **_): ...", "my.py:f", "needs the argument solution.*'Skill Level'"),
        ("def reward(**_): ...", "my.py:rewrd", "Did you mean reward"),
        ("f = 3", "my.py:f", "not a function"),
        ("\ndef f(:", "my.py:f", "SyntaxError.*line 2"),
        ("import not_installed", "my.py:f", r"not_installed.*\(my.py, line 1\)"),
        ("", "other.py:f", "other.py does not exist"),
        ("", "no_such_module:f", "No module named"),
    ],
)
def test_a_function_that_cannot_work_is_refused_when_the_task_loads(
    load, write, source, entry, message
):
    write(source, "my.py")
    with pytest.raises(BadInput, match=f"{entry}.*{message}"):
        load([ROW], rewards=[entry])
