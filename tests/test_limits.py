"""The manual gives the limits that hold, and going past one costs neither time nor memory."""

import re
import subprocess
import sys

import pytest

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.sweep.settings import SweepSettings
from grpo_frontier.rewards import cells, equivalence, magnitudes, numerals
from grpo_frontier.spec import RunSpec, limits
from grpo_frontier.worker.tasks.data.readers import json_rows, record
from tests.lab.harness import ROOT

STATED = {
    what.replace("`", ""): int(limit.replace(",", ""))
    for what, limit in re.findall(
        r"^\| (.*?) \| ([\d,]+) \|", (ROOT / "docs/configuration.md").read_text(), re.M
    )
}


def test_the_table_has_each_limit_of_the_code():
    named = {
        "Completions in a step": limits.COMPLETIONS,
        "Environments in a process": limits.ENVIRONMENTS,
        "Held-out prompts": limits.HELD_OUT_PROMPTS,
        "Completions in an evaluation": limits.HELD_OUT_COMPLETIONS,
        "Tokens in a synthetic prompt": limits.SYNTHETIC_PROMPT,
        "Tokens in all synthetic prompts": limits.SYNTHETIC_TOKENS,
        "Any other whole number": limits.WHOLE_NUMBER,
        "Combinations in a grid": limits.GRID,
        "Seeds of each setting": limits.SEEDS,
        "Steps of each split in MLflow's tables of samples": limits.TABLE_STEPS,
        "Rows of each split in those tables": limits.TABLE_ROWS,
        "Characters of a prompt or a completion in them": limits.TABLE_TEXT_CELL,
        "Columns from log_extra in them": limits.TABLE_EXTRA_COLUMNS,
        "Characters in a cell of such a column": limits.TABLE_EXTRA_CELL,
        "Characters in a row of data": record.MAX_ROW_CHARACTERS,
        "Values in a row of data": record.MAX_ROW_VALUES,
        "Characters in a JSON file that is one object": json_rows.MAX_DOCUMENT_CHARACTERS,
        "Values in a JSON file that is one object": json_rows.MAX_DOCUMENT_VALUES,
        "Characters in a prompt": record.MAX_PROMPT_CHARACTERS,
        "Levels of nesting in a row of data": record.MAX_DEPTH,
    }
    in_a_cell = {"Values and marks in a cell in Python's notation": cells._MOST_TOKENS}
    in_an_answer = {
        "Characters in an answer's number": numerals._MOST_DIGITS,
        "Exponent of ten in an answer's number": numerals._LARGEST_EXPONENT,
        "Characters in an expression for math": equivalence._LONGEST,
        "Levels of brackets in an expression for math": equivalence._DEEPEST,
        "Digits in an expression's value for math": magnitudes._MOST_DIGITS,
        "Seconds of processor time for one comparison by math": equivalence._SECONDS,
    }
    assert limits.BY_KEY | named | in_a_cell | in_an_answer == STATED
    names = vars(limits) | vars(record) | vars(json_rows)
    in_code = [value for name, value in names.items() if name[0].isupper()]
    assert sorted(value for value in in_code if type(value) is int) == sorted(named.values())


@pytest.mark.parametrize("key", limits.BY_KEY)
def test_a_key_may_reach_its_stated_limit_and_not_pass_it(key):
    def give(value):
        if key.startswith("hydra.sweeper."):
            return SweepSettings.from_dict({key.rpartition(".")[2]: value})
        return RunSpec().with_values({key: value})

    give(STATED[key])
    with pytest.raises(BadInput, match=f"{key} is .*, and the limit is {STATED[key]:,}"):
        give(STATED[key] + 1)


def test_the_largest_published_batches_are_within_the_limits():
    sizes = {"train.prompts": 8192, "train.group_size": 64, "rollout.max_new_tokens": 131_072}
    assert RunSpec().with_values(sizes | {"task.max_prompt_tokens": 10**9}).train.prompts == 8192


def test_a_run_may_ask_for_more_steps_or_trials_than_it_has_time_for():
    assert RunSpec().with_values({"train.steps": 10**9, "budget.minutes": 60}).train.steps == 10**9
    assert SweepSettings.from_dict({"n_trials": 10**9}).n_trials == 10**9


AIM = "hydra.sweeper.minimize=[time/step_s]"
TOO_LARGE = [
    "train.prompts=1000000000",
    "train.group_size=1000000000",
    "train.prompts=60000 train.group_size=10000",
    "task.name=synthetic task.max_prompt_tokens=1000000000",
    "task.name=synthetic task.eval_size=1000000000",
    "task.name=synthetic task.eval_size=10000 eval.samples=10000",
    "head.chunk_tokens=100000000000000000000",
    "-m seed=range(0,1000000000)",
    "-m seed=range(0,1000000000) hydra/sweeper=basic",
    f"-m seed=range(0,1000000000) {AIM}",
    f"-m seed=interval(0,1e9) {AIM}",
    "-m seed=range(0,100000000000000000000)",
    "-m train.lr=range(0,1,1e-12)",
    f"-m train.prompts=range(1,1000000000) {AIM} hydra.sweeper.sampler=tpe",
    "-m train.prompts=4,1000000000",
]
UNDER_A_CAP = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
from grpo_frontier.cli import main
from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.lab.sweep.planning import make_plan
from grpo_frontier.lab.sweep.settings import SweepSettings
print(*(main(["run", *words.split()]) for words in sys.argv[1:]))
vast = make_plan(Composer.open(), SweepSettings(sampler="random"), ["seed=range(0,4000000000)"])
print(next(vast.all_points()))
"""


def test_what_is_too_large_is_refused_under_a_cap_of_2_gib(tmp_path):
    command = [sys.executable, "-c", UNDER_A_CAP, *TOO_LARGE]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert done.stdout.splitlines() == [" ".join("2" * len(TOO_LARGE)), "{'seed': 0}"], done.stderr
    assert ["the limit is" in line for line in done.stderr.splitlines()] == [True] * len(TOO_LARGE)
    assert list(tmp_path.iterdir()) == []
