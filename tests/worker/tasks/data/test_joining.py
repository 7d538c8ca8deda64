"""`task.join_columns`: the model sees the whole question, or the data is refused."""

import pandas as pd
import pytest

from grpo_frontier.errors import BadInput
from grpo_frontier.worker.types import Completion

BIRDS = ["trout", "heron"]
LETTERED = "Which?\n\nA. trout\nB. heron"


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"instruction": "Add.", "input": "3 and 4", "output": "7"}, "Add.\n\n3 and 4"),
        ({"instruction": "Add 3 to it.", "input": 3}, "Add 3 to it.\n\n3"),
        ({"instruction": "Sort.", "input": "[3, 1]", "text": "It is 1, 3"}, "Sort.\n\n[3, 1]"),
        ({"instruction": "Add.", "input": ""}, "Add."),
        ({"question": "Who?", "instruction": "Be brief."}, "Be brief.\n\nWho?"),
        ({"question": "Who?", "Context": " Ann ran. "}, "Ann ran.\n\nWho?"),
        ({"prompt": "Who? ", "passages": ["Ann ran.", "Bo sat."]}, "Ann ran.\n\nBo sat.\n\nWho? "),
        ({"question": "Ann ran. Who?", "passage": "Ann ran."}, "Ann ran. Who?"),
        ({"question": "Who?", "sql_context": "A table."}, "A table.\n\nWho?"),
        ({"question": "Who?", "context": "None", "table": False}, "Who?"),
        ({"question": "安跑了。谁?", "context": "安跑了。"}, "安跑了。谁?"),
        ({"question": "An ox. A cow. Who?", "context": ["An ox.", "A cow."]}, "An ox. A cow. Who?"),
        ({"prompt": "Twice that = ", "input": "3"}, "3\n\nTwice that = "),
        ({"prompt": "Double it.\nAnswer:", "input": "3"}, "Double it.\n\n3\n\nAnswer:"),
        ({"question": "3 - 2?", "A": 3, "B": 2}, "3 - 2?"),
        ({"question": "Who?", "has_image": False, "num_images": 0, "image_2": "None"}, "Who?"),
        # None of these may give the answer away.
        ({"question": "3 - 2?", "input": "Q: 3 - 2? A: 1"}, "3 - 2?"),
        ({"question": "3 - 2?", "choices": ["It is 1"]}, "3 - 2?"),
        ({"question": "3 - 2?", "choices": {"zero": 0, "unity": 1}}, "3 - 2?"),
        ({"question": "3 - 2?", "answer1": "1", "answer2": "one"}, "3 - 2?"),
        (
            {"question": "Who?", "paragraphs": [{"text": "Ann", "is_supporting": True}]},
            '[{"text": "Ann"}]\n\nWho?',
        ),
        (
            {"question": "Who?", "context": {"text": "Ann", "free_pred": 1}},
            '{"text": "Ann"}\n\nWho?',
        ),
        ({"question": "Which?", "choices": [["x", "yes"], ["y", "no"]]}, "Which?"),
        ({"question": "2 + 4?", "a": 2, "b": 4, "wrong_options": BIRDS}, "2 + 4?"),
    ],
)
def test_the_parts_of_a_question_are_joined(read, write, row, prompt, suffix):
    rows = [row | {"answer": 1}]
    write(rows, "a.jsonl")
    pd.DataFrame(rows).to_csv("a.csv", index=False)
    pd.DataFrame(rows).to_parquet("a.parquet")
    assert read(f"a.{suffix}", join_columns=True) == [(prompt, "1")]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"question": "Which?", "choices": BIRDS}, LETTERED),
        ({"question": "Which?", "options": {"label": ["1", "2"], "text": BIRDS}}, LETTERED),
        ({"question": "Which?", "choices": [{"text": b, "is_it": 1} for b in BIRDS]}, LETTERED),
        ({"question": "Which?", "A": "trout", "B": "heron"}, LETTERED),
        ({"question": "Which?", "option2": "heron", "option1": "trout"}, LETTERED),
        ({"question": "Which?", "A": "", "B": "y", "C": "z"}, "Which?\n\nB. y\nC. z"),
        ({"question": "(a) trout (b) heron", "choices": BIRDS}, "(a) trout (b) heron"),
        ({"question": "2 + 4?", "choices": ["2", "4"]}, "2 + 4?\n\nA. 2\nB. 4"),
    ],
)
def test_choices_are_joined_with_their_letters(read, write, row, prompt, suffix):
    rows = [row | {"answer": "B"}]
    write(rows, "a.jsonl")
    pd.DataFrame(rows).to_csv("a.csv", index=False)
    pd.DataFrame(rows).to_parquet("a.parquet")
    assert read(f"a.{suffix}", join_columns=True, rewards=["choice"]) == [(prompt, "B")]


@pytest.mark.parametrize(
    "row",
    [
        {"choices": BIRDS, "answer": 1},
        {"options": {"label": ["1", "2"], "text": BIRDS}, "answer": "2"},
        {"option1": "trout", "option2": "heron", "answer": "2"},
        {"opa": "trout", "opb": "heron", "answer": 1},
        {"answer0": "trout", "answer1": "heron", "answer": 1},
        {"question": LETTERED, "choices": BIRDS, "answer": 1.0},
    ],
)
def test_a_position_among_lettered_choices_is_refused_until_the_letter_is_paid(load, row):
    rows = [{"question": "Which?"} | row]
    with pytest.raises(BadInput, match=r"line 1: .*never be paid.*task\.rewards=\[choice\]"):
        load(rows, join_columns=True, skip_bad_rows=True)
    task = load(rows, join_columns=True, rewards=["choice"])
    prompts = task.prompts(0, 2)
    assert prompts[0].content[-1]["content"] == LETTERED
    assert task.score(prompts, [Completion([], [], text, False) for text in "BA"]).total == [1, 0]


def test_choices_beside_a_nested_question_are_joined(read, write):
    name = write([{"question": {"stem": "Which?", "choices": BIRDS}, "answer": "heron"}])
    keys = {"prompt_column": "question.stem", "rewards": ["choice"]}
    assert read(name, join_columns=True, **keys) == [(LETTERED, "B")]


def test_a_template_may_number_the_choices_but_not_letter_them_for_a_position(read, write):
    name = write([{"choices": BIRDS, "answer": 1}])
    with pytest.raises(BadInput, match=r"task\.rewards=\[choice\]"):
        read(name, join_columns=True, prompt_template="{choices}")
    numbered = "0. {choices[0]} 1. {choices[1]}"
    assert read(name, join_columns=True, prompt_template=numbered) == [("0. trout 1. heron", "1")]


@pytest.mark.parametrize(
    ("reward", "choices", "answer", "lines"),
    [
        ("number", ["A)2", "B)$1"], "1", "- 2\n- $1"),
        ("exact", BIRDS, "heron", "- trout\n- heron"),
        ("exact", BIRDS, "B", "A. trout\nB. heron"),
    ],
)
def test_choices_have_no_letters_where_the_value_is_paid(
    read, write, reward, choices, answer, lines
):
    name = write([{"question": "Which?", "choices": choices, "answer": answer}])
    assert read(name, join_columns=True, rewards=[reward]) == [(f"Which?\n\n{lines}", answer)]


@pytest.mark.parametrize(
    ("row", "last"), [({"choices": BIRDS}, 2), ({"choice1": "trout", "choice2": "heron"}, 0)]
)
def test_answers_that_count_from_another_start_than_the_choices_are_refused(read, write, row, last):
    name = write([{"question": f"q{answer}", "answer": answer} | row for answer in (1, last)])
    with pytest.raises(BadInput, match=r"line 2: .*off by one"):
        read(name, join_columns=True, rewards=["choice"], skip_bad_rows=True)


def test_in_a_chat_they_go_to_the_last_user_message_and_the_system_message(load):
    chat = [{"role": role, "content": role} for role in ("user", "assistant", "user")]
    row = {"messages": chat, "system": "Be brief.", "context": "Ann ran.", "answer": 1}
    task = load([row], join_columns=True)
    (prompt,) = task.prompts(0, 1)
    assert [m["content"] for m in prompt.content] == [
        *("Be brief.", "user", "assistant", "Ann ran.\n\nuser")
    ]
    assert prompt.columns["messages"] == chat
    assert ["joined 'system', 'context'" in notice for notice in task.notices] == [True]


def test_a_template_the_answers_column_and_the_key_each_keep_a_column_out(read, write):
    name = write([{"instruction": "Add.", "input": "3", "answer": 7}])
    assert read(name, join_columns=False) == [("Add.", "7")]
    assert read(name, join_columns=True, prompt_template="{instruction}") == [("Add.", "7")]
    assert read(name, join_columns=True, answer_column="input") == [("Add.", "3")]


def test_rows_that_share_an_instruction_are_not_repeats(load):
    rows = [{"instruction": "Double it.", "input": str(n), "answer": 2 * n} for n in range(6)]
    facts = load(rows, join_columns=True, eval_size=2).facts
    assert (facts["task.train_rows"], facts["task.eval_rows"]) == (4, 2)


def test_equal_prompts_with_different_answers_are_refused_by_the_unused_columns(load, write):
    rows = [
        {"question": "Add them.", "nums": [n, 1], "kind": "sum", "answer": n + 1} for n in (1, 2)
    ]
    between = {"question": "Other.", "answer": 0}
    with pytest.raises(BadInput, match=r"line 1 and .*line 3 .*'2', '3'.*differ in 'nums', which"):
        load([rows[0], between, rows[1]], join_columns=True)
    with pytest.raises(BadInput, match=r"data\.jsonl, line 1 and test\.jsonl, line 1 .*'nums'"):
        load(
            [rows[0], between],
            join_columns=True,
            eval_path=write(rows[1:], "test.jsonl"),
            eval_size=1,
        )
    assert (
        load(rows, join_columns=True, prompt_template="{question} {nums}").facts["task.rows"] == 2
    )
    assert load(rows, join_columns=False).facts["task.rows"] == 2


@pytest.mark.parametrize("answers", [("7", "7.0"), ("3 + 4\n#### 7", "4 + 3\n#### 7"), (7, "7")])
def test_equal_prompts_whose_answers_agree_are_kept(load, answers):
    rows = [{"id": n, "question": "3 + 4?", "answer": one} for n, one in enumerate(answers)]
    assert load(rows, join_columns=True).facts["task.rows"] == 2


@pytest.mark.parametrize(
    ("reward", "answers"), [("math", ("x+1", "1+x")), ("r1_format", ("sorted(x)", "x.sort()"))]
)
def test_equal_prompts_may_have_two_solutions(load, reward, answers):
    rows = [{"id": n, "question": "How?", "solution": one} for n, one in enumerate(answers)]
    assert load(rows, join_columns=True, rewards=[reward]).facts["task.rows"] == 2


def test_a_question_about_an_image_is_not_trained_on_without_it(read, write):
    name = write([{"question": "q", "image": one, "answer": 1} for one in (None, "a.png")])
    with pytest.raises(BadInput, match=r"line 2: the model cannot see 'image'.*skip_bad_rows"):
        read(name, join_columns=True)
    assert len(read(name, join_columns=True, skip_bad_rows=True)) == 1
