"""`task.prompt_template`, and the notices for what a prompt leaves out."""

import json

import pyarrow as pa
import pytest

from grpo_frontier.errors import BadInput

ROW = {"question": "Which?", "choices": ["trout", "otter"], "answer": 1}
LETTERED = "Which?\nA. trout\nB. otter"


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{question}\n{choices}", LETTERED),
        (r"{Question}\n{choices}", LETTERED),
        ("{{ question }}\n{{choices}}", LETTERED),
        ("my.txt", LETTERED),
        ("{{question}}{% for c in choices %} [{{ c }}]{% endfor %}", "Which? [trout] [otter]"),
        ("{{ question }}{% if hint %} {{ hint }}{% endif %}", "Which?"),
        ("{question} {choices[1]} or {choices.0}", "Which? otter or trout"),
        (r"{question} \boxed{} \boxed{answer} \neq", r"Which? \boxed{} \boxed{answer} \neq"),
        (r"{question} \boxed{{}} \boxed{{x}}", r"Which? \boxed{} \boxed{x}"),
        ('{question} {"a": {"b": 1}}', 'Which? {"a": {"b": 1}}'),
        (r"{{ question }} \boxed{answer}", r"Which? \boxed{answer}"),
    ],
)
def test_a_template_joins_columns(read, write, template, text, suffix):
    write("{question}\n{choices}\n", "my.txt")
    write([ROW], "a.jsonl")
    pa.Table.from_pylist([ROW]).to_pandas().to_csv("a.csv")
    assert read(f"a.{suffix}", prompt_template=template) == [(text, "1")]
    assert ("does not see" in "".join(read.notices)) == ("otter" not in text)


@pytest.mark.parametrize(
    ("options", "lines"),
    [
        ({"text": ["x", "y"], "label": ["1", "2"]}, "A. x\nB. y"),
        ({"A": "x", "B": "y", "C": None}, "A. x\nB. y"),
        ([{"label": "A", "text": "x"}, {"label": "B", "text": "y"}], "A. x\nB. y"),
        ({"choices": ["x", "y"], "labels": [1, 0]}, "A. x\nB. y"),
        (["A)21", "B)22"], "A)21\nB)22"),
        ([3, 4], "A. 3\nB. 4"),
        ([[1, 2], [3]], "A. [1, 2]\nB. [3]"),
        ("x or y", "x or y"),
    ],
)
def test_choices_are_printed_with_their_labels(read, write, options, lines):
    name = write([{"options": options, "answer": 1}])
    assert read(name, prompt_template="{options}") == [(lines, "1")]


def test_a_rows_text_is_never_taken_for_a_template(read, write):
    text = r"{answer} {{ answer }} \n"
    name = write([{"a": text, "b": None, "nums": [3, 5], "answer": 1}])
    for template in ("{a}|{b}|{nums}", "{{ a }}|{{ b }}|{{ nums }}"):
        assert read(name, prompt_template=template) == [(f"{text}||[3, 5]", "1")]


def test_a_template_rewrites_the_last_user_message_and_keeps_plain_text_plain(load):
    chat = [{"role": "system", "content": "S"}, {"role": "user", "content": "q"}]
    rows = [{"prompt": prompt, "context": "c", "answer": 1} for prompt in (chat, "q")]
    task = load(rows, prompt_template="{context}: {prompt} ")
    assert [prompt.content for prompt, _ in task.rows()] == [
        [chat[0], {"role": "user", "content": "c: q "}],
        "c: q ",
    ]


def test_a_template_does_not_change_which_rows_are_held_out(load):
    rows = [{"question": f"q{n}", "answer": n} for n in range(40)]
    plain, worded = (load(rows, eval_size=5, prompt_template=t) for t in (None, "Do {question}."))
    assert [p.columns for p in plain.held_out] == [p.columns for p in worded.held_out]
    sums = load(prompt_template="{question} Think.")
    assert sums.held_out[0].content[0]["content"].endswith("? Think.")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"prompt_template": "{question} {choice}"}, "no 'choice'.*'choices'"),
        ({"prompt_template": "{{ question }} {{ choice }}"}, "'choice' is undefined.*'choices'"),
        ({"prompt_template": "{frage}"}, "no column that task.prompt_template names.*'question'"),
        ({"prompt_template": r"Use \boxed{}"}, "names no column"),
        ({"prompt_template": "question"}, "Cannot read task.prompt_template"),
        ({"prompt_template": "{% if %}"}, "not valid Jinja"),
        ({"prompt_template": "{choices}", "prompt_column": "question"}, "would be ignored"),
    ],
)
def test_a_template_that_cannot_work_is_refused(load, keys, message):
    with pytest.raises(BadInput, match=message):
        load([ROW], **keys)


def test_a_template_that_gives_the_answer_away_is_reported(load):
    assert "puts answer into" in load([ROW], prompt_template="{question} {answer}").notices[0]


@pytest.mark.parametrize(
    ("column", "value"),
    [
        *[(name, "unseen") for name in ("input", "Context", "system", "A", "option_b", "passage")],
        *[(name, ["x", "y"]) for name in ("choices", "options", "answer_choices", "documents")],
        ("image", "a.png"),
        ("figure", {"bytes": "...", "path": None}),
        ("tools", "a calculator"),
        ("chat_template_kwargs", 7),
    ],
)
def test_a_column_that_looks_like_part_of_the_prompt_is_named(read, write, column, value):
    empty = {"instruction": "Do it.", "answer": 1, column: None, "id": "7", "level": "hard"}
    read(write([empty]))
    assert read.notices == []
    read(write([empty, empty | {column: value}]))
    assert [column in notice for notice in read.notices] == [True]


def test_a_messages_image_is_named(read, write):
    read(write([{"prompt": [{"role": "user", "content": "a", "images": ["a.png"]}], "answer": 1}]))
    assert "does not see 'images'" in read.notices[0]


def test_the_template_that_a_notice_offers_ends_the_notice(read, write):
    read(name := write([ROW]))
    offered = read.notices[0].partition("prompt_template='")[2].partition("'")[0]
    lettered = read(name, prompt_template=offered, rewards=["choice"])
    assert lettered == [("Which?\n\nA. trout\nB. otter", "B")]
    assert read.notices == []


def test_choices_that_the_question_holds_need_no_notice(read, write):
    read(write([ROW | {"question": "A trout or an otter?"}]))
    assert read.notices == []


def test_an_instruction_beside_the_rows_is_named_and_is_no_row(read, write, load):
    document = {"instruction": "Add.", "examples": [{"question": "1, 2", "answer": 3}]}
    assert read(write(json.dumps(document), "a.json")) == [("1, 2", "3")]
    assert "does not see 'instruction'" in read.notices[0]
    # A run of 0.1 resumes only if its rows are read as they were then.
    alone = load(document["examples"]).facts["task.data_hash"]
    assert load(path="a.json").facts["task.data_hash"] == alone
    assert read("a.json", join_columns=True) == [("Add.\n\n1, 2", "3")]


@pytest.mark.parametrize(
    ("key", "value", "others"),
    [
        ("split", "test", {}),
        ("subset", "main", {}),
        ("delimiter", ";", {}),
        ("encoding", "cp1252", {"path": "a.parquet"}),
        ("eval_path", "data.jsonl", {}),
        ("eval_split", "test", {"eval_path": "other.jsonl", "eval_size": 1}),
        ("decimal_mark", "comma", {"rewards": ["exact"]}),
        ("free_tokens", 3, {}),
        ("prompt_column", "q", {"name": "arithmetic", "path": None}),
        ("system_prompt", "Hi", {"name": "synthetic", "path": None}),
        ("chat_template_kwargs", {"a": 1}, {"name": "synthetic", "path": None}),
    ],
)
def test_a_key_that_the_source_ignores_is_named(load, write, key, value, others):
    rows = [{"question": "q", "answer": 1}]
    write([{"question": "other", "answer": 1}], "other.jsonl")
    pa.Table.from_pylist(rows).to_pandas().to_parquet("a.parquet")
    keys = {"path": write(rows)} | others
    assert not load(**keys).notices
    (notice,) = load(**keys, **{key: value}).notices
    assert notice.startswith(f"task.{key}")
    assert "has no effect" in notice


@pytest.mark.parametrize(
    ("column", "choices", "answer"),
    [
        ("choices", {"text": ["oak", "elm"], "label": ["1", "2"]}, "2"),
        ("choices", [{"label": "B", "text": "elm"}, {"label": "A", "text": "oak"}], "B"),
        ("options", {"A": "oak", "B": None, "C": "elm"}, "elm"),
        ("options", {"first": "oak", "second": "elm"}, "second"),
        ("endings", ["oak", "elm"], "1"),
    ],
)
def test_the_reward_expects_the_label_that_the_prompt_shows(read, write, column, choices, answer):
    name = write([{column: choices, "answer": answer}])
    ((prompt, letter),) = read(name, prompt_template=f"{{{column}}}", rewards=["choice"])
    assert f"{letter}. elm" in prompt.splitlines()
    assert not read.notices
