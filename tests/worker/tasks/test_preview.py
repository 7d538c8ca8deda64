import json
import os
import subprocess
import sys

import pytest

from grpo_frontier.worker.preview import main

TINY = {"name": "tiny", "init": "random"}


@pytest.fixture
def preview(write, capsys):
    def preview(rows=None, *flags, tokens=16, **task):
        if rows is not None:
            task = {"name": "file", "path": write(rows), "eval_size": 0} | task
        settings = {"model": TINY, "task": task, "rollout": {"max_new_tokens": tokens}}
        code = main([write(json.dumps(settings), "settings.json"), *flags])
        return code, *capsys.readouterr()

    return preview


def test_it_reports_rows_percentiles_and_the_first_prompts(preview):
    lengths = [(i * 37) % 211 + 1 for i in range(150)]
    rows = [{"prompt": "x" * length, "answer": 1} for length in [*lengths, 300]]
    code, out, err = preview(rows, eval_size=10)
    p50, p90, p99 = (sorted(lengths)[rank - 1] for rank in (75, 135, 149))  # of 150, rounded up
    assert (code, err) == (0, "")
    assert "Rows: 151 (140 to train on, 10 held out, 1 too long)" in out
    assert f"min 1, p50 {p50}, p90 {p90}, p99 {p99}, max {max(lengths)} (limit 256)" in out
    assert f"=== data.jsonl, line 2: 38 tokens\n{'x' * 38}▌\n" in out
    assert "Note: Left out 1 of 151" in out


@pytest.mark.parametrize(("require_finished", "too_long"), [(True, 2), (None, 2), (False, 1)])
def test_an_answer_needs_no_room_for_an_end_token_if_it_may_be_cut_off(
    preview, require_finished, too_long
):
    rows = [{"prompt": f"q{answer}", "answer": answer} for answer in (12, 123, 1234)]
    _, out, _ = preview(rows, tokens=3, require_finished=require_finished)
    assert f"Note: {too_long} of these answers are longer than" in out


def test_it_names_the_rows_whose_own_answer_earns_less(preview, write):
    write("def f(completions): return [c.isdigit() for c in completions]", "my.py")
    rows = [{"prompt": "q", "answer": answer} for answer in ("1", "two", "3", "4")]
    _, out, _ = preview(rows, rewards=["number", "my.py:f"], reward_weights=[1, 2])
    assert "number: mean 1, min 1, max 1, no reward for 1\n    none for data.jsonl, line 2" in out
    assert "f: mean 0.75, min 0, max 1\n    0 for data.jsonl, line 2 ('two')" in out
    assert "weighted total: mean 2.25" in out


@pytest.mark.parametrize(
    ("reward", "answer", "right", "wrong"),
    [
        ("exact", "['Lyon', 'Lyons']", "'Lyon'", "'something else'"),
        ("exact", 0.10000000149011612, "'0.1'", "'1.1'"),
        (
            "number",
            "4 + 5 is 9\n#### 9",
            r"'The answer is \\boxed{9}.'",
            r"'The answer is \\boxed{1}.'",
        ),
        ("choice", "A", "'Answer: A'", "'Answer: B'"),
        ("choice", ["A", "D"], "'Answer: A, D'", "'Answer: A'"),
    ],
)
def test_it_scores_a_right_and_a_wrong_answer_as_a_model_writes_them(
    preview, reward, answer, right, wrong
):
    _, out, _ = preview([{"prompt": "q", "answer": answer}], rewards=[reward])
    assert f"its answer {right} earns: {reward} 1\n" in out
    assert f"a wrong answer {wrong} earns: {reward} 0\n" in out
    assert "Warning" not in out


@pytest.mark.parametrize(
    ("test", "warns"),
    [
        ("True", True),
        ("c == a", False),
        ("c == f'#### {a}'", False),
        ("f'<answer>{a}</answer>' in c", False),
        ("c == int(a)", True),
    ],
)
def test_it_warns_when_a_wrong_answer_earns_the_same(preview, write, test, warns):
    write(
        f"def f(completions, answer): return [{test} for c, a in zip(completions, answer)]", "m.py"
    )
    _, out, _ = preview([{"prompt": "q", "answer": "4"}], rewards=["m.py:f"])
    assert ("Warning: from f, a wrong answer earns the same" in out) == warns


JSON_REWARDS = """
import json

def parsed(text):
    try:
        return json.loads(text)
    except ValueError:
        return None

def bare(completions, answer):
    return [parsed(c) == a for c, a in zip(completions, answer)]

def fenced(completions, answer):
    return [c[:3] == "```" and parsed(c[7:-3]) == a for c, a in zip(completions, answer)]

def never(completions):
    return [0] * len(completions)
"""


@pytest.mark.parametrize(
    "answers",
    [
        [{"port": "Oban", "ferries": 3}, {"port": "Wick", "ferries": 8}],
        [{"open": True, "name": "Å"}, {"open": False, "name": "Ø"}],
        [["tin", "zinc"], ["lead"]],
        [True, False],
    ],
)
def test_it_tries_answers_as_json_and_condemns_only_a_reward_that_pays_no_form(
    preview, write, answers
):
    write(JSON_REWARDS, "m.py")
    rows = [{"prompt": f"q{i}", "answer": answer} for i, answer in enumerate(answers)]
    _, out, _ = preview(rows, rewards=["m.py:bare", "m.py:fenced", "m.py:never"])
    assert "bare: mean 1, min 1" in out
    assert "It pays answers that are written as '```json" in out
    assert [line.split()[2] for line in out.splitlines() if "Warning" in line] == ["never,"]


def test_it_closes_a_thought_that_the_prompt_opened(preview):
    _, out, _ = preview([{"prompt": "q<think>\n", "answer": 4}], rewards=["number", "r1_format"])
    assert "earns: number 1, r1_format 1" in out


@pytest.mark.parametrize("lengths", [[5], [5, 300], [300]])
def test_a_note_a_notice_or_a_refusal_says_once_that_lengths_are_in_bytes(preview, lengths):
    _, out, err = preview([{"prompt": "x" * length, "answer": 1} for length in lengths])
    assert (out + err).count("Lengths are in bytes") == 1
    assert "give model.name" in out + err


def test_rows_without_answers_still_exercise_the_function(preview, write):
    write("def f(completions): return 1 / 0", "my.py")
    code, _, err = preview([{"prompt": "q"}], rewards=["my.py:f"])
    assert code == 2
    assert "my.py:f raised ZeroDivisionError" in err


@pytest.mark.parametrize(
    ("name", "line"), [("arithmetic", "earns: number 1"), ("synthetic", "exactly 256")]
)
def test_generated_tasks_can_be_previewed(preview, name, line):
    assert line in preview(name=name)[1]


def test_data_cannot_steer_the_terminal_or_show_a_secret(preview, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "very-secret-value")
    _, out, _ = preview([{"prompt": "\x1b[2Ja\xa0b\r very-secret-value", "answer": 1}])
    assert "\\x1b[2Ja\\xa0b\\r ***▌" in out


def test_the_longest_prompt_counts_held_out_rows_but_not_those_left_out(preview, write):
    rows = [{"prompt": "x" * length, "answer": 1} for length in (3, 5, 300)]
    held_out = write([{"prompt": "y" * 9, "answer": 1}], "test.jsonl")
    assert preview(rows, "--longest-prompt")[1].split() == ["5"]
    assert preview(rows, "--longest-prompt", eval_path=held_out, eval_size=1)[1].split() == ["9"]


def test_bad_input_is_one_message_and_exit_code_2(preview):
    code, out, err = preview([{"prompt": "q", "answer": 1}, {"prompt": ""}])
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("data.jsonl, line 2: prompt is empty or missing.")


def test_json_lines_need_no_data_library_and_no_utf8_terminal(write):
    task = {"name": "file", "path": write([{"question": "é?", "answer": 1}])}
    write(json.dumps({"model": TINY, "task": task}), "spec.json")
    absent = ["datasets", "pyarrow", "pandas", "math_verify", "charset_normalizer"]
    program = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({absent}));"
        "runpy.run_module('grpo_frontier.worker.preview', run_name='__main__')"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, "spec.json"],
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "\\xe9?" in done.stdout
