"""`task.join_columns`: the model sees the whole question, or the data is refused."""

import pandas as pd
import pytest

from grpo_frontier.errors import BadInput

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
        ({"question": "Who?", "Context": "Ann ran."}, "Ann ran.\n\nWho?"),
        ({"prompt": "Who? ", "passages": ["Ann ran.", "Bo sat."]}, "Ann ran.\n\nBo sat.\n\nWho? "),
        ({"question": "Ann ran. Who?", "passage": "Ann ran."}, "Ann ran. Who?"),
        ({"question": "Which?", "choices": BIRDS}, LETTERED),
        ({"question": "Which?", "options": {"label": ["1", "2"], "text": BIRDS}}, LETTERED),
        ({"question": "Which?", "A": "trout", "B": "heron"}, LETTERED),
        ({"question": "Which?", "option2": "heron", "option1": "trout"}, LETTERED),
        ({"question": "Which?", "A": "x", "B": "", "C": "z"}, "Which?\n\nA. x\nC. z"),
        ({"question": "(a) trout (b) heron", "choices": BIRDS}, "(a) trout (b) heron"),
        ({"question": "2 + 4?", "choices": ["2", "4"]}, "2 + 4?\n\nA. 2\nB. 4"),
        ({"question": "Which?", "choices": [{"text": "x", "correct": True}]}, "Which?"),
        ({"question": "2 + 4?", "a": 2, "b": 4, "wrong_options": BIRDS}, "2 + 4?"),
    ],
)
def test_the_parts_of_a_question_are_joined(read, write, row, prompt, suffix):
    rows = [row | {"answer": 1}]
    write(rows, "a.jsonl")
    pd.DataFrame(rows).to_csv("a.csv", index=False)
    pd.DataFrame(rows).to_parquet("a.parquet")
    assert read(f"a.{suffix}", join_columns=True) == [(prompt, "1")]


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


def test_a_question_about_an_image_is_not_trained_on_without_it(read, write):
    name = write([{"question": "q", "image": one, "answer": 1} for one in (None, "a.png")])
    with pytest.raises(BadInput, match=r"line 2: the model cannot see 'image'.*skip_bad_rows"):
        read(name, join_columns=True)
    assert len(read(name, join_columns=True, skip_bad_rows=True)) == 1
