"""Making a model's calls: what it is told when they fail, and what is counted."""

import re
import subprocess
import sys

import pytest

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.inputs import changed_files, fingerprints
from grpo_frontier.worker.measure.advice import Advisor
from grpo_frontier.worker.measure.step_metrics import reward_metrics
from grpo_frontier.worker.tasks.tools import threads
from tests.models import quick_spec
from tests.tools import SUMS, call, chat_tokenizer, outputs, play, scripted_collector

TOOLS = """
import asyncio, sys, threading

barrier, gate, never = threading.Barrier(2), asyncio.Barrier(2), threading.Event()
cancelled, loops, inside = threading.Event(), set(), threading.Lock()

def meet() -> str:
    "Returns only if another call runs beside it."
    barrier.wait(20)
    return "met"

async def meet_async() -> str:
    "The same."
    loops.add(asyncio.get_running_loop())
    await asyncio.wait_for(gate.wait(), 20)
    return "met"

def alone() -> bool:
    "Whether no other call runs beside it."
    is_alone = inside.acquire(blocking=False)
    never.wait(0.02)
    inside.release()
    return is_alone

def hang() -> str:
    "Never returns."
    never.wait()

async def hang_async() -> str:
    "Never returns."
    try:
        await asyncio.Event().wait()
    finally:
        cancelled.set()

def spin() -> str:
    "Never waits."
    try:
        while True:
            pass
    finally:
        cancelled.set()

async def block() -> str:
    "Holds the event loop."
    never.wait()

def is_main() -> bool:
    "Whether signal.alarm would work."
    return threading.current_thread() is threading.main_thread()

def leave() -> str:
    "Exits."
    sys.exit("bye")

async def leave_async() -> str:
    "Exits."
    sys.exit("bye")

def repeat(text: str, times: int = 1) -> list:
    '''Repeats.

    Args:
        text: What.
        times: How often.
    '''
    return [{"type": "text", "text": text}] * times

def picture() -> list:
    "An image."
    return [{"type": "image", "image": None}]

def undescribed(x: int) -> int:
    "No Args."

async def on_one_loop(completions, **kwargs):
    return [len(loops | {asyncio.get_running_loop()})] * len(completions)

def was_cancelled(completions, **kwargs):
    return [cancelled.wait(20)] * len(completions)

def roles(completions, log_extra, **kwargs):
    log_extra("seen", completions)
    return [0] * len(completions)

def verl(solution_str, **kwargs):
    return {"score": 0, "text": solution_str}
"""


@pytest.fixture
def using(write):
    write(TOOLS, "my.py")

    def changes(*tools, rewards=(), **rollout):
        return {
            "task.tools": [f"my.py:{name}" for name in tools],
            "task.rewards": [f"my.py:{name}" for name in rewards] or ["number"],
            **{f"rollout.{key}": value for key, value in rollout.items()},
        }

    return changes


def counts(rollouts):
    metrics = reward_metrics(rollouts)
    names = ("calls", "malformed", "exceptions", "timeouts", "cut_outputs")
    return {name: metrics[f"tools/{name}"] for name in names if metrics[f"tools/{name}"]}


def test_sampled_ids_are_kept_even_where_the_tokenizer_would_write_others():
    tokenizer = chat_tokenizer()
    spelled = [i for character in "<|im_start|>" for i in tokenizer.encode(character)]
    half_a_character = tokenizer.encode("é")[:1]
    first = [*spelled, *half_a_character, *tokenizer.encode(call(expression="1") + "<|im_end|>")]
    assert tokenizer.encode(tokenizer.decode(first)) != first
    collector = scripted_collector([[[first, "1"], ["no"]]])
    rollouts, _ = collector.next_batch(1)
    used, (later,) = rollouts.completions[0], collector.sampler.requests[1]
    assert used.sampled(used.ids) == first + tokenizer.encode("1<|im_end|>")
    assert later.prompt == rollouts.prompts[0].ids + used.ids[:-2]
    assert later.max_new_tokens == 400 - len(used.ids[:-2])
    metrics = reward_metrics(rollouts)
    assert metrics["completion/length_max"] == len(first) + 2
    assert metrics["tools/output_tokens_mean"] == (len(used.ids) - len(first) - 2) / 2
    assert (metrics["tools/turns_mean"], metrics["tools/call_share"]) == (1.5, 0.5)


def test_a_malformed_call_becomes_text_and_the_model_may_try_again():
    faults = {
        '<tool_call>{"name": </tool_call>': "could not be parsed: Expecting value",
        "<tool_call>[1]</tool_call>": "needs the name",
        '<tool_call>{"name": "calculator", "arguments": [1]}</tool_call>': "must map",
        "<tool_call>" + "[" * 3000: "could not be parsed",
        call("abacus"): "no tool abacus. The tools are: calculator",
        call(sum="1"): "Wrong arguments for calculator: missing .*expression",
    }
    scripts = [[written, call(expression="1+1"), "2"] for written in faults]
    rollouts = play(*scripts, changes={"rollout.max_new_tokens": 4000})
    for completion, cause in zip(rollouts.completions, faults.values(), strict=True):
        error, result = outputs(completion)
        assert re.search(f"^{{'error': .*{cause}", error)
        assert (result, completion.text) == ("2", "2")
    assert counts(rollouts) == {"calls": 12, "malformed": 6}


def test_an_exception_becomes_text_and_the_turns_other_calls_still_run(using):
    changes = using("leave", "leave_async", "picture")
    changes["task.tools"].append("calculator")
    rollouts = play(
        [call(expression="1/0") + call(expression="1/4"), "ok"],
        [call("leave") + call("leave_async") + call("picture"), "ok"],
        changes=changes | {"rollout.max_new_tokens": 900},
    )
    first, second = map(outputs, rollouts.completions)
    assert first == ["{'error': 'division by zero'}", "0.25"]
    assert second[:2] == ["{'error': 'bye'}"] * 2
    assert "only text can be given to the model, not image" in second[2]
    assert counts(rollouts) == {"calls": 5, "exceptions": 4}


def test_a_call_that_hangs_times_out_and_holds_up_no_other(using):
    changes = using(
        *("hang", "hang_async"), rewards=["was_cancelled"], tool_timeout=0.5, tool_concurrency=1
    )
    rollouts = play([call("hang"), "ok"], [call("hang_async"), "ok"], changes=changes)
    told = ["{'error': 'The call timed out after 0.5 s.'}"]
    assert [outputs(completion) for completion in rollouts.completions] == [told, told]
    assert counts(rollouts) == {"calls": 2, "timeouts": 2}
    assert rollouts.scores.total == [1, 1]


def test_python_code_that_times_out_is_broken_off(using):
    changes = using("spin", rewards=["was_cancelled"], tool_timeout=0.2)
    assert play([call("spin"), "ok"], ["no"], changes=changes).scores.total == [1, 1]


def test_an_async_tool_that_blocks_for_good_is_named_as_the_cause(using, monkeypatch):
    monkeypatch.setattr(threads, "_BLOCKED_S", 0.1)
    with pytest.raises(BadInput, match="blocked the event loop"):
        play([call("block"), "ok"], ["no"], changes=using("block", tool_timeout=0.5))


def test_a_concurrency_of_zero_runs_calls_in_the_main_thread(using):
    names = ("is_main", "leave", "leave_async")
    script = ["".join(map(call, names)), "ok"]
    with_threads, without = (
        outputs(play(script, ["no"], changes=using(*names, tool_concurrency=n)).completions[0])
        for n in (1, 0)
    )
    assert (with_threads[0], without[0], without[1:]) == ("False", "True", with_threads[1:])


@pytest.mark.parametrize("name", ["meet", "meet_async"])
def test_calls_of_different_rollouts_run_side_by_side(using, name):
    script = [call(name), call(name), "ok"]
    rollouts = play(script, script, changes=using(name, rewards=["on_one_loop"]))
    assert [outputs(completion) for completion in rollouts.completions] == [["met", "met"]] * 2
    assert rollouts.scores.total == [1, 1]


def test_a_concurrency_of_one_runs_calls_one_at_a_time(using):
    rollouts = play(*[[call("alone"), "ok"]] * 3, changes=using("alone", tool_concurrency=1))
    assert [outputs(completion) for completion in rollouts.completions] == [["True"]] * 3


def test_output_is_cut_to_its_own_limit_or_to_what_leaves_the_model_room(using):
    long, short = (call("repeat", text="ab", times=times) for times in (10**4, "2"))
    capped = play([long, "ok"], [short, "ok"], changes=using("repeat", max_tool_tokens=5))
    assert [outputs(c) for c in capped.completions] == [["ababa [cut]"], ["abab"]]

    fitted = play([long, "ok"], [short, "ok"], changes=using("repeat"))
    cut = fitted.completions[0]
    assert re.fullmatch(r"(ab){50,}a? \[cut\]", *outputs(cut))
    assert (cut.text, cut.truncated, len(cut.ids) <= 400) == ("ok", False, True)
    assert counts(capped) == counts(fitted) == {"calls": 2, "cut_outputs": 1}


def test_without_room_for_any_output_the_completion_ends_truncated():
    written = call(expression="1+1")
    limit = len(written) + 5
    rollouts = play([written], ["x" * 5 + written], changes={"rollout.max_new_tokens": limit})
    assert [c.truncated for c in rollouts.completions] == [True, True]
    assert all(all(c.loss_mask) for c in rollouts.completions)
    assert counts(rollouts) == {"calls": 1, "cut_outputs": 1}  # the other was itself cut off


def test_only_the_models_last_words_are_its_answer_and_a_last_call_is_not_made():
    asks = call(expression="42")
    rollouts = play([asks, "42"], [asks, "Done."], [asks, asks], changes={"rollout.max_turns": 2})
    assert rollouts.scores.total == [1, 0, 0]
    assert counts(rollouts) == {"calls": 3}
    assert reward_metrics(rollouts)["tools/out_of_turns_share"] == pytest.approx(1 / 3)


def test_a_users_reward_gets_every_message(using):
    written = call("repeat", text="a")
    changes = using("repeat", rewards=["roles", "verl"])
    extra = play([written, "b"], ["c"], changes=changes).scores.extra
    function = {"name": "repeat", "arguments": {"text": "a"}}
    calls = [{"type": "function", "function": function}]
    assert extra["seen"][0] == [
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "name": "repeat", "content": "a"},
        {"role": "assistant", "content": "b"},
    ]
    assert extra["text"] == [f"{written}\na\nb", "c"]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"task.tools": ["calculater"]}, "not built in. Did you mean calculator"),
        ({"task.tools": ["none.py:f"]}, "task.tools names none.py:f, but none.py does not exist"),
        ({"task.tools": ["my.py:repeet"]}, "has no repeet. Did you mean repeat"),
        ({"task.tools": ["my.py:barrier"]}, "not a function"),
        ({"task.tools": ["my.py:undescribed"]}, "describe the tool undescribed.*argument 'x'"),
        ({"task.tools": ["calculator"] * 2}, "Two tools are called calculator"),
        ({"task.name": "synthetic"}, "would ignore task.tools"),
        ({"task.prompt_format": "text"}, "task.tools needs a chat template"),
        ({"task.chat_template_kwargs": {"tools": []}}, "drop task.chat_template_kwargs.tools"),
    ],
)
def test_a_tool_that_cannot_work_is_refused_before_any_model_loads(using, changes, cause):
    with pytest.raises(BadInput, match=cause):
        scripted_collector([[[], []]], changes)


def test_text_rows_become_chats_and_their_own_tools_are_replaced_with_a_notice(load):
    tokenizer, rows = chat_tokenizer(), [{"prompt": "1+1?", "answer": 2, "tools": [{"name": "x"}]}]
    tokenizer.chat_template = chat_tokenizer("qwen2_5").chat_template
    task = load(rows, tokenizer=tokenizer, tools=["calculator"], max_prompt_tokens=1200)
    text = tokenizer.decode(task.prompts(0, 1)[0].ids)
    assert '"calculator"' in text
    assert '"x"' not in text
    assert task.longest_prompt == len(tokenizer.encode(text))
    assert "replace those in the column tools" in task.notices[0]


def test_an_edited_tool_is_a_changed_input(using, write):
    digests = fingerprints(quick_spec(SUMS | using("repeat")))
    write(TOOLS + "\n", "my.py")
    assert changed_files(digests) == ["my.py"]


@pytest.mark.parametrize(
    ("script", "advice"),
    [
        (["no"], "The model calls no tool"),
        ([call("x"), "no"], "Every tool call fails (2 malformed"),
    ],
)
def test_a_run_whose_tools_do_nothing_says_so(script, advice):
    said = []
    advisor = Advisor(quick_spec(SUMS | {"train.steps": 1}), said.append)
    advisor.watch(reward_metrics(play(script, script)))
    assert any(message.startswith(advice) for message in said)


@pytest.mark.slow
def test_a_call_that_never_returns_does_not_keep_python_from_ending():
    program = (
        "import threading\n"
        "from grpo_frontier.worker.tasks.tools.threads import *\n"
        "print(side_by_side([(RolloutThread(EventLoop()), [threading.Event().wait])], 1, 0.1))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=200)
    assert (done.returncode, done.stderr) == (0, b"")
    assert b"timed_out=True" in done.stdout
