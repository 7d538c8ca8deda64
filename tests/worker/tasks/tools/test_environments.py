"""Environments as TRL takes them."""

import re
from pathlib import Path

import pytest

from grpo_frontier.errors import BadInput
from grpo_frontier.worker.measure.step_metrics import reward_metrics
from grpo_frontier.worker.preview import preview
from tests.tools import call, chat_tokenizer, outputs, scripted_collector

ENVIRONMENTS = """
import asyncio, random, sqlite3, threading
import numpy

class Counter:
    made = 0

    def __init__(self):
        self.database = sqlite3.connect(":memory:")  # it works only in this thread
        Counter.made += 1

    @property
    def untouchable(self):
        raise AssertionError

    def reset(self, **row):
        self.count, self.row = 0, row
        return f" Count to {row['target']}."

    def add(self, step: int) -> int:
        '''Adds.

        Args:
            step: How much.
        '''
        (self.count,) = self.database.execute("select ? + ?", (self.count, step)).fetchone()
        return self.count

    def get_reward(self):
        self.database.execute("select 1")
        return float(self.count == self.row["target"])

    def _private(self):
        pass

class Guess:
    async def reset(self):
        self.secret = f"{random.random()} {numpy.random.rand()}"
        await asyncio.sleep(0)
        return self.secret

    async def peek(self) -> str:
        "Tells."
        return self.secret

    async def get_reward(self):
        return 0.5

class Stuck(Guess):
    def hang(self) -> str:
        "Never returns."
        self.is_busy = True
        threading.Event().wait()

    def get_reward(self):
        assert not hasattr(self, "is_busy")
        return 1

class Wordy:
    def reset(self, **row):
        return "abc" * 1000

    def get_reward(self):
        return 1

class Silent(Wordy):
    def reset(self, **row):
        pass

class Failing(Wordy):
    def reset(self, **row):
        raise KeyError("level")

class Vague(Wordy):
    def get_reward(self):
        return "good"

class Unrewarded:
    def reset(self):
        return "Go."

class NoReset:
    pass

both, number = {"count": Counter, "guess": lambda: Guess()}, 3

def counted(environments, log_extra, **kwargs):
    log_extra("row", [e.row for e in environments])
    log_extra("made", [Counter.made] * len(environments))
    return [e.count for e in environments]

def identity(environments, **kwargs):
    return [vars(e).setdefault("number", random.SystemRandom().random()) for e in environments]
"""
ALONE = {"task.name": "environment", "task.tools": [], "task.rewards": []}


@pytest.fixture
def collector(write):
    write(ENVIRONMENTS, "my.py")

    def make(name, scripts, rows=None, changes=None):
        source = {"task.name": "file", "task.path": write(rows)} if rows else {}
        chosen = {"task.environment": f"my.py:{name}"}
        return scripted_collector(scripts, ALONE | source | chosen | (changes or {}))

    return make


def test_each_rollout_has_an_object_of_its_own_that_is_reset_with_its_row(collector):
    row = {"prompt": [{"role": "user", "content": "Play."}], "target": 3}
    scripts = [[[call("add", step=1) + call("add", step=2), "ok"], [call("add", step=1), "ok"]]]
    rewards = {"task.rewards": ["my.py:counted"], "task.reward_weights": [0.1]}
    counting = collector("Counter", scripts, [row], rewards)
    assert counting.task.facts["task.tool_names"] == "add"
    for step in (1, 2):
        rollouts, _ = counting.next_batch(step)
        assert [outputs(c) for c in rollouts.completions] == [["1", "3"], ["1"]]
        assert rollouts.scores.parts == {"counted": [3, 1], "Counter": [1, 0]}
        assert rollouts.scores.total == pytest.approx([1.3, 0.1])
        assert rollouts.scores.extra == {"row": [row, row], "made": [2, 2]}
        assert rollouts.prompts[0].content == [{"role": "user", "content": "Play. Count to 3."}]
        assert counting.sampler.requests[-2][0].prompt == rollouts.prompts[0].ids
    assert "Play. Count to 3.<|im_end|>" in chat_tokenizer().decode(rollouts.prompts[0].ids)


def test_a_reset_that_draws_gives_a_group_one_problem_and_a_new_process_the_same(collector):
    scripts = [[[call("peek"), "ok"]] * 2] * 2

    def secrets(step):
        rollouts, _ = collector("Guess", scripts).next_batch(step)
        asked = [prompt.content[0]["content"] for prompt in rollouts.prompts]
        assert [outputs(c) for c in rollouts.completions] == [[text] for text in asked]
        assert rollouts.scores.total == [0.5] * 4
        return asked

    first = secrets(1)
    assert first[0] == first[1] != first[2] == first[3]
    assert secrets(1) == first != secrets(2)


def test_rows_choose_among_several_environments_and_see_only_their_tools(collector):
    rows = [{"environment": "count", "target": 0}, {"environment": "guess", "target": None}]
    rollouts, _ = collector("both", [[[call("peek"), "ok"]] * 2] * 2, rows).next_batch(1)
    for row, prompt in enumerate(rollouts.prompts):
        counts, text = prompt.columns["environment"] == "count", chat_tokenizer().decode(prompt.ids)
        assert ('"add"' in text, '"peek"' in text) == (counts, not counts)
        assert ("There is no tool peek" in outputs(rollouts.completions[row])[0]) == counts
        earned = [rollouts.scores.parts[name][row] for name in ("Counter", "Guess")]
        assert earned == ([1, None] if counts else [None, 0.5])
    with pytest.raises(BadInput, match="line 1: the column environment must be one of count, g"):
        collector("both", [[[], []]], [{"environment": "chess"}])


def test_rows_with_one_prompt_are_different_problems_and_can_be_held_out(collector):
    rows = [{"prompt": "Play.", "target": n} for n in range(10)]
    task = collector("Counter", [[[], []]], rows, {"task.eval_size": 4}).task
    targets = [p.columns["target"] for p in (*task.held_out, *task.prompts(0, 6))]
    assert sorted(targets) == list(range(10))


def test_an_object_whose_call_timed_out_is_not_used_again(collector):
    changes = {"rollout.tool_timeout": 0.2, "task.rewards": ["my.py:identity"]}
    stuck = collector("Stuck", [[[call("hang"), "ok"], ["ok"]]], changes=changes)
    parts = stuck.next_batch(1)[0].scores.parts
    before = parts["identity"]
    assert parts["Stuck"] == [None, 1]
    stuck.sampler.scripts = [[["ok"], ["ok"]]]
    after = stuck.next_batch(2)[0].scores.parts["identity"]
    assert set(before) & set(after) == {before[1]}


def test_what_reset_returns_is_cut_to_the_longest_prompt_and_counted(collector):
    wordy = collector("Wordy", [[["ok"]] * 2], changes={"task.max_prompt_tokens": 100})
    rollouts, _ = wordy.next_batch(1)
    assert len(rollouts.prompts[0].ids) == wordy.task.longest_prompt == 100
    assert re.fullmatch(r"[abc]+ \[cut\]", rollouts.prompts[0].content[0]["content"])
    assert reward_metrics(rollouts)["tools/cut_prompts"] == 2


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("Failing", r"The reset of .*Failing raised KeyError: 'level' \(my.py, line \d+\)"),
        ("Silent", "returned no text, and there is no other prompt"),
        ("Vague", "Vague.get_reward returned 'good'"),
        ("Unrewarded", "Nothing gives a reward"),
        ("NoReset", "has no method reset"),
        ("number", "of type int. Name a class"),
        ("Countr", "task.environment names my.py:Countr.*Did you mean Counter"),
    ],
)
def test_an_environment_that_cannot_work_stops_the_run_with_the_cause(collector, name, cause):
    with pytest.raises(BadInput, match=cause):
        collector(name, [[["ok"]] * 2]).next_batch(1)


def test_preview_shows_the_tools_and_the_prompt_after_reset(collector):
    spec = collector("Counter", [[[], []]], [{"prompt": "Play.", "target": 0}]).spec
    text = "\n".join(preview(spec, chat_tokenizer()))
    assert "Tools: add (call format: hermes)" in text
    assert "Play. Count to 0.<|im_end|>" in text
    assert "an empty completion earns: Counter 1" in text


def test_the_manuals_examples_run(write):
    page = (Path(__file__).parents[4] / "docs/tools.md").read_text()
    write("\n".join(re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)), "manual.py")
    every_guess = "".join(call("guess", number=number) for number in range(1, 9))
    changes = {"task.environment": "manual.py:Guess", "task.tools": ["manual.py:search"]}
    scripts = [[[every_guess, "ok"], [call("search", query="it"), "ok"]]]
    changes = ALONE | changes | {"rollout.max_new_tokens": 2000}
    rollouts, _ = scripted_collector(scripts, changes).next_batch(1)
    assert rollouts.scores.total == [1, 0]
    assert outputs(rollouts.completions[1]) == ["Nothing was found for it."]


def test_an_environment_that_needs_the_main_thread_is_told_how_to_get_it(write):
    code = """
import signal

class Timed:
    def reset(self):
        signal.signal(signal.SIGWINCH, signal.SIG_DFL)

    def get_reward(self):
        self.reset()
        return 1
"""
    write(code, "timed.py")
    changes = {"task.environment": "timed.py:Timed", "task.tools": [], "task.rewards": []}
    with pytest.raises(BadInput, match=r"rollout\.tool_concurrency=0"):
        scripted_collector([[["a"], ["b"]]], changes).next_batch(1)
    collector = scripted_collector([[["a"], ["b"]]], changes | {"rollout.tool_concurrency": 0})
    assert collector.next_batch(1)[0].scores.total == [1, 1]
