from concurrent.futures import ThreadPoolExecutor

import pytest

from grpo_frontier import rewards


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        (" New  York\n", "New York", 1),
        ("hm</think><answer>Paris</answer>", "Paris", 1),
        (r"It is \boxed{B}.", "B", 1),
        ("Because.\n#### yes", "Since so.\n#### yes", 1),
        ("cafe\u0301", "café", 1),
        ("007", "007", 1),
        ("7", "007", 0),
        ("paris", "Paris", 0),
        ("Paris or Rome", "Paris", 0),
        ("", "Paris", 0),
        ("", "", None),
    ],
)
def test_exact_compares_the_final_answers_as_text(completion, answer, reward):
    assert rewards.exact(completions=[completion], answer=[answer]) == [reward]


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        (r"So \boxed{0.5}", r"\frac{1}{2}", 1),
        (r"It is $\sqrt{12}$.", r"2\sqrt{3}", 1),
        (r"\boxed{2}", r"2\sqrt{3}", 0),
        (r"\boxed{3}", r"2\sqrt{3}", 0),
        (r"2\sqrt{3}", r"2\sqrt{3}", 1),
        (r"\boxed{(x+1)^2}", "x^2 + 2x + 1", 1),
        (r"\boxed{7}</think><answer>\frac{\pi}{2}</answer>", r"Hence $\boxed{\pi/2}$.", 1),
        (r"\boxed{7}</think>No idea.", "7", 0),
        (r"\boxed{(2, 1)}", "(1, 2)", 0),
        ("(1, 2)", "(1, 2)", 1),
        ("48 + 24 = 72\n#### 1,234", "Add 2 and 3.\n#### 1234", 1),
        ("<answer>The answer is 12</answer>", 12, 1),
        ("The answer is 12.", "The total is 12 apples.", 1),
        ("The answer is 13", 12, 0),
        ("$1,234.00", "1234", 1),
        ("So 12", "12", 1),
        ("12 apples", "12", 1),
        ("7 + 12 = 19.", "19", 1),
        ("答案是 19", "19", 1),
        (r"\boxed{\text{Evelyn}}", r"\text{Evelyn}", 1),
        (r"\boxed{5 \text{ square feet}}", "5", 1),
        ("7", "007", 1),
        ("-7", "-7", 1),
        ("", "1", 0),
        ("1", "", None),
    ],
)
def test_math_accepts_equivalent_expressions_only(completion, answer, reward):
    assert rewards.math(completions=[completion], answer=[answer]) == [reward]


def test_math_works_off_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(rewards.math, [r"\boxed{2/4}", "3"], ["1/2"] * 2).result() == [1, 0]


@pytest.mark.parametrize(
    ("completion", "reward"),
    [
        ("<think>a</think><answer>1</answer>", 1),
        ("the prompt opened it\n</think>\n<answer>\n1\n</answer>\n", 1),
        ("<think>a</think>1", 0),
        ("<answer>1</answer>", 0),
        ("<answer>1</answer></think>", 0),
        ("a</think><answer>1", 0),
        ("a</think><answer> </answer>", 0),
        ("a</think>so<answer>1</answer>", 0),
        ("a</think><answer>1</answer> or 2", 0),
        ("a</think><answer>1</answer><answer>2</answer>", 0),
        ("a<think>b</think><answer>1</answer>", 0),
    ],
)
def test_r1_format_wants_reasoning_then_one_answer(completion, reward):
    assert rewards.r1_format(completions=[completion]) == [reward]


def test_the_length_penalty_equals_trls_soft_overlong_punishment():
    from trl.rewards import get_soft_overlong_punishment

    ids = [[0] * length for length in range(25)]
    for free in (0, 12, 19):
        expected = get_soft_overlong_punishment(20, 20 - free)(completion_ids=ids)
        given = rewards.length_penalty(completion_ids=ids, max_new_tokens=20, free_tokens=free)
        assert given == pytest.approx(expected)
