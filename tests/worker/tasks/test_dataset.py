import random
import tempfile
import tracemalloc

import pytest

from grpo_frontier.errors import BadInput
from grpo_frontier.worker.model.shapes import byte_tokenizer


def rows(numbers):
    return [{"prompt": f"q{n}", "answer": n} for n in numbers]


def texts(prompts):
    return [prompt.content for prompt in prompts]


def test_a_made_split_never_overlaps_and_accounts_for_every_row(load):
    rng = random.Random(0)
    for _ in range(40):
        numbers = [rng.randrange(30) for _ in range(rng.randint(1, 40))]
        wanted = rng.randint(0, 20)
        task = load(rows(numbers), eval_size=wanted)
        held_out = texts(task.held_out)
        trained = texts(task.prompts(0, task.facts["task.train_rows"]))
        assert len(set(held_out)) == len(held_out) == min(wanted, len(set(numbers)) // 2)
        assert sorted(trained) == sorted(f"q{n}" for n in numbers if f"q{n}" not in held_out)
        repeats = len(numbers) - len(trained) - len(held_out)
        notices = " ".join(task.notices)
        assert (f"Left out {repeats} training rows that repeat" in notices) == (repeats > 0)
        assert ("not task.eval_size" in notices) == (len(held_out) < wanted)

        rng.shuffle(numbers)
        assert texts(load(rows(numbers), eval_size=wanted, run={"seed": 9}).held_out) == held_out


def test_a_system_prompt_does_not_change_which_rows_are_held_out(load):
    plain, prompted = (load(rows(range(50)), eval_size=5, system_prompt=s) for s in (None, "Hi"))
    assert texts(plain.held_out) == [chat[-1]["content"] for chat in texts(prompted.held_out)]


def test_no_room_for_the_encoded_prompts_is_a_message(load, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "gone")
    with pytest.raises(BadInput, match=r"encoded prompts in gone.*TMPDIR"):
        load([{"prompt": "q", "answer": 1, "notes": "x" * 600_000}] * 2)


def test_training_rows_that_repeat_given_held_out_prompts_are_left_out(load, write):
    held_out = write("prompt,answer\nq1 ,1\nq7,7\nq8,8\n", "test.csv")
    task = load(rows([1, 2, 3, 1]), eval_path=held_out, eval_size=2)
    assert texts(task.held_out) == ["q1 ", "q7"]
    assert set(texts(task.prompts(0, 8))) == {"q2", "q3"}
    assert "first 2 distinct prompts of 3" in task.notices[0]
    assert "Left out 2 training rows" in task.notices[1]
    with pytest.raises(BadInput, match="Every training prompt is also a held-out prompt"):
        load(rows([1, 2]), eval_path="data.jsonl", eval_size=2)


def test_over_long_prompts_are_counted_and_the_fix_keeps_them_all(load):
    data = [{"prompt": "x" * length, "answer": 1} for length in (4, 5, 6, 9)]
    task = load(data, max_prompt_tokens=5)
    assert (task.longest_prompt, task.facts["task.too_long_rows"]) == (5, 2)
    assert set(texts(task.prompts(0, 8))) == {"xxxx", "xxxxx"}
    for part in ("2 of 4", "data.jsonl, line 3", "task.max_prompt_tokens=9"):
        assert part in task.notices[0]
    assert not load(data, max_prompt_tokens=9).notices


def with_context(positions):
    tokenizer = byte_tokenizer()
    tokenizer.model_context = positions
    return {"tokenizer": tokenizer, "run": {"rollout": {"max_new_tokens": 100}}}


@pytest.mark.parametrize(("context", "kept"), [(None, 4), (2100, 3), (2099, 2)])
def test_with_no_limit_every_prompt_that_the_model_can_take_is_kept(load, context, kept):
    data = [{"prompt": "x" * length, "answer": 1} for length in (5, 600, 2000, 5000)]
    task = load(data, max_prompt_tokens=None, **with_context(context))
    assert task.facts["task.train_rows"] == kept
    assert task.longest_prompt == len(data[kept - 1]["prompt"])
    assert [f"context of {context}" in notice for notice in task.notices] == [True] * (kept < 4)


def test_with_no_limit_a_reset_has_room_beyond_the_longest_prompt_and_is_never_cut(load, write):
    write("class Env:\n    def reset(self, **row):\n        return 'y' * 900\n", "env.py")
    rows = [{"question": "x" * 700, "answer": 1}]
    task = load(rows, environment="env.py:Env", max_prompt_tokens=None, **with_context(None))
    (prompt,) = task.begin(task.prompts(0, 1), ["seed"]).prompts
    assert prompt.content[-1]["content"].count("y") == 900
    assert len(prompt.ids) <= task.longest_prompt
    task = load(rows, environment="env.py:Env", max_prompt_tokens=None, **with_context(1000))
    with pytest.raises(BadInput, match=r"room for 900\. Set task\.max_prompt_tokens"):
        task.begin(task.prompts(0, 1), ["seed"])


def test_with_no_size_every_held_out_row_is_scored(load, write):
    task = load(rows([1]), eval_path=write(rows(range(2, 502)), "test.jsonl"), eval_size=None)
    assert (texts(task.held_out), task.notices) == ([f"q{n}" for n in range(2, 502)], [])


def test_the_data_hash_follows_the_rows_and_not_the_file(load, write):
    def data_hash(data, name):
        return load(path=write(data, name)).facts["task.data_hash"]

    original = data_hash([{"question": "a", "answer": "1"}], "a.jsonl")
    assert data_hash("answer;question\r\n1;a\r\n", "b.csv") == original
    assert data_hash([{"question": "a", "answer": "2"}], "a.jsonl") != original
    assert data_hash([{"question": "b", "answer": "1"}], "a.jsonl") != original


def test_rows_are_not_held_in_memory(load, write):
    def peak(count):
        name = write("prompt,answer,notes\n" + f"q,1,{'x' * 2000}\n" * count, "a.csv")
        tracemalloc.start()
        try:
            assert load(path=name).prompts(0, 1)[0].columns["notes"] == "x" * 2000
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)  # imports and caches
    assert peak(5000) - peak(1000) < 4000 * 100


@pytest.mark.parametrize(
    ("answers", "released"),
    [
        ([1.0, 2.5, 0.1, 100.0, -3.0, 0.0], "d7e70a412264"),
        ([[str(i), str(i + 1)] for i in range(6)], "aa9b1dfe0baa"),
        (["1,234", "$5", "007", "3/4", "-2", "x\n#### 5"], "18276bcfd52c"),
    ],
)
def test_the_data_hash_is_the_one_that_stored_checkpoints_hold(load, answers, released):
    rows = [{"question": f"What is {i} + 1? é", "answer": one} for i, one in enumerate(answers)]
    assert load(rows).facts["task.data_hash"] == released
