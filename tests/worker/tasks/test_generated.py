import re
from collections import Counter

import pytest

from grpo_frontier.errors import BadInput
from grpo_frontier.worker.types import Completion


def operands(prompt):
    (message,) = prompt.content
    return tuple(map(int, re.fullmatch(r"What is (\d+) \+ (\d+)\?", message["content"]).groups()))


def said(text, truncated=False):
    return Completion([1], [0.0], text, truncated)


@pytest.mark.parametrize("eval_size", [1, 64, 200])
def test_a_held_out_sum_is_never_trained_on_in_either_order(load, eval_size):
    task = load(eval_size=eval_size)
    held_out = {tuple(sorted(operands(prompt))) for prompt in task.held_out}
    trained = {tuple(sorted(operands(prompt))) for prompt in task.prompts(0, 500)}
    assert len(held_out) == eval_size
    assert len(trained) == 231 - max(eval_size, 64)
    assert not held_out & trained
    assert max(map(max, held_out | trained)) == 20


def test_the_seed_changes_the_order_of_sums_but_not_the_held_out_ones(load):
    one, other = load(run={"seed": 1}), load(run={"seed": 2})
    assert one.held_out == other.held_out
    assert one.prompts(0, 8) != other.prompts(0, 8)


def test_skipping_evaluation_changes_no_training_prompt(load):
    assert load(eval_size=0).prompts(16, 8) == load().prompts(16, 8)


def test_only_a_finished_completion_that_ends_in_the_sum_earns_a_reward(load):
    (prompt,) = load().prompts(0, 1)
    a, b = operands(prompt)
    right = f"{a} + {b} = {a + b}"
    completions = [said(right), said(right, truncated=True), said(f"{right}, or 99"), said("")]
    assert load().score([prompt] * 4, completions).total == [1, 0, 0, 0]
    assert load(require_finished=False).score([prompt] * 4, completions).total == [1, 1, 0, 0]
    completions.append(said(f"\\boxed{{{a + b}}}, as we", truncated=True))
    assert load(require_finished=None).score([prompt] * 5, completions).total == [1, 0, 0, 0, 1]
    assert load().score([prompt] * 5, completions).total[-1] == 0


def test_digits_are_asked_evenly_and_held_out_ones_are_never_trained_on(load):
    def asked(prompts):
        rows = [re.fullmatch(r"The (\w+) digit of (\d{4}) is ", p.content) for p in prompts]
        for row, prompt in zip(rows, prompts, strict=True):
            places = {"first": row[2][0], "last": row[2][3]}
            places["smallest"], _, _, places["largest"] = sorted(row[2])
            assert prompt.columns["answer"] == places[row[1]]
        return Counter(row[1] for row in rows), {frozenset(row[2]) for row in rows}

    task, fewer = load(name="digits", eval_size=624), load(name="digits", eval_size=6)
    (kinds, held_out), (_, trained) = asked(task.held_out), asked(task.prompts(0, 2400))
    assert list(kinds.values()) == [156] * 4
    assert (len(held_out), len(trained), len(held_out | trained)) == (26, 100, 126)
    assert (fewer.held_out, fewer.prompts(0, 24)) == (task.held_out[:6], task.prompts(0, 24))
    with pytest.raises(BadInput, match="task=digits it is at most 624"):
        load(name="digits", eval_size=625)


def test_numbers_are_answered_rightly_and_held_out_questions_are_never_trained_on(load):
    rules = {
        r"The number after (\d+) is ": lambda a: a + 1,
        r"The number before (\d+) is ": lambda a: a - 1,
        r"Between (\d+) and (\d+) is ": lambda a, b: (a + b) / 2,
        r"The larger of (\d+) and (\d+) is ": max,
        r"The smaller of (\d+) and (\d+) is ": min,
        r"The first three digits of (\d{5}) are ": lambda a: a // 100,
        r"The last three digits of (\d{5}) are ": lambda a: a % 1000,
        r"(\d+) \+ (\d+) = ": lambda a, b: a + b,
        r"(\d+) - (\d+) = ": lambda a, b: a - b,
        r"(\d+), (\d+), ": lambda a, b: 2 * b - a,
    }
    task, fewer = (load(name="numbers", rewards=["characters"], eval_size=n) for n in (960, 6))
    trained = task.prompts(0, 691 * 12)
    for prompt in (*task.held_out, *trained):
        found = ((re.fullmatch(pattern, prompt.content), rule) for pattern, rule in rules.items())
        (right,) = (rule(*map(int, match.groups())) for match, rule in found if match)
        assert 100 <= int(prompt.columns["answer"]) == right <= 999
    assert len({prompt.content for prompt in (*task.held_out, *trained)}) == 771 * 12
    assert (fewer.held_out, fewer.prompts(0, 24)) == (task.held_out[:6], trained[:24])


def test_characters_earn_a_share_of_the_reward_only_in_their_places(load):
    task = load([{"question": "q", "answer": 482}], rewards=["characters"], eval_size=0)
    texts = "482", "4821", "483", "4", "248", " 482", ""
    scores = task.score(task.prompts(0, 1) * len(texts), [said(text) for text in texts])
    assert scores.total == pytest.approx([1, 1, 2 / 3, 1 / 3, 0, 0, 0])


def test_prompts_depend_only_on_the_cursor_and_each_epoch_holds_every_row_once(load):
    rows = [{"question": f"q{i}", "answer": i} for i in range(10)]
    task = load(rows)
    in_order = [task.prompts(cursor, 4) for cursor in range(0, 40, 4)]
    assert [load(rows).prompts(cursor, 4) for cursor in range(36, -1, -4)] == in_order[::-1]
    assert task.prompts(3, 6) == in_order[0][3:] + in_order[1] + in_order[2][:1]
    answers = [prompt.columns["answer"] for batch in in_order for prompt in batch]
    epochs = [tuple(answers[start : start + 10]) for start in range(0, 40, 10)]
    assert all(sorted(epoch) == list(range(10)) for epoch in epochs)
    assert len(set(epochs)) == 4


def test_synthetic_prompts_have_the_full_length_and_share_no_prefix(load, bytes_tokenizer):
    task = load(name="synthetic", max_prompt_tokens=9, eval_size=0, run={"train": {"prompts": 200}})
    batch = task.prompts(200, 200)
    assert task.fixed_length
    assert not task.held_out
    assert {len(prompt.ids) for prompt in batch} == {task.longest_prompt} == {9}
    assert max(Counter(prompt.ids[0] for prompt in batch).values()) == 1
    assert all(bytes_tokenizer.eos_token_id not in prompt.ids for prompt in batch)
    assert batch != task.prompts(400, 200)


def test_synthetic_rewards_depend_only_on_seed_step_prompt_and_place(load):
    def rewards(step, groups, text, **run):
        task = load(name="synthetic", eval_size=0, run={"train": {"group_size": 3}, **run})
        prompts = [task.prompts(4 * (step - 1), 4)[group] for group in groups for _ in range(3)]
        return task.score(prompts, [said(text)] * len(prompts)).total

    whole = rewards(1, range(4), "a")
    assert len(set(whole)) == 12
    assert rewards(1, [3, 1], "b", head={"name": "full"}) == whole[9:] + whole[3:6]
    assert not set(whole) & {*rewards(2, range(4), "a"), *rewards(1, range(4), "a", seed=1)}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"name": "arithmetic", "path": "x.csv"}, "would ignore task.path.*task=file"),
        ({"name": "file"}, "task.path=<file> or task.dataset"),
        ({"eval_size": 201}, "at most 200"),
        ({"max_prompt_tokens": 5}, "task.max_prompt_tokens=17"),
        ({"rewards": []}, "task.rewards is empty"),
        ({"rewards": ["numbr"]}, "Did you mean number"),
        ({"rewards": ["number", "number"]}, "twice"),
        ({"reward_weights": [1, 2]}, "one weight per reward"),
        ({"rewards": ["length_penalty"], "free_tokens": 16}, r"max_new_tokens \(now 16\)"),
        ({"path": "x.csv", "dataset": "a/b"}, "both set"),
        ({"path": "x.csv", "encoding": "hex"}, "not a text encoding"),
        ({"path": "x.csv", "delimiter": "::"}, "one character"),
        ({"path": "x.csv"}, "task.path=x.csv does not exist"),
        ({"prompt_format": "text", "chat_template": "{{ 1 }}"}, "no effect"),
    ],
)
def test_settings_that_cannot_work_are_refused_with_the_fix(load, keys, message):
    with pytest.raises(BadInput, match=message):
        load(**keys)
