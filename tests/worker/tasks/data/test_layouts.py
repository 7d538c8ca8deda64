import json
import random
import re
from decimal import Decimal
from pathlib import Path

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from grpo_frontier.errors import BadInput
from grpo_frontier.worker.types import Completion

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "3 + 4, é?"}]
SOLVED = [*CHAT, {"role": "assistant", "content": "7"}]
SHAREGPT = [
    {"from": who, "value": turn["content"]}
    for who, turn in zip(("system", "human", "gpt"), SOLVED, strict=True)
]
LAYOUTS = {
    "question": ({"question": "3 + 4, é?", "answer": "3 + 4 = 7\n#### 7"}, CHAT[1:]),
    "trl text": ({"prompt": "3 + 4 = ", "answer": 7}, "3 + 4 = "),
    "trl chat": ({"prompt": CHAT, "solution": "7"}, CHAT),
    "open-instruct": ({"messages": SOLVED, "ground_truth": "7", "prompt": "user: ..."}, CHAT),
    "sharegpt": ({"conversations": SHAREGPT}, CHAT),
    "sharegpt with an answer": ({"conversations": SHAREGPT[:2], "answer": 7}, CHAT),
    "sharegpt as a Sequence": (
        {"conversations": {key: [turn[key] for turn in SHAREGPT] for key in ("from", "value")}},
        CHAT,
    ),
    "alpaca": ({"instruction": "3 + 4, é?", "input": "", "answer": "7"}, CHAT[1:]),
    "verl": (
        {"data_source": "sums", "prompt": CHAT, "reward_model": {"ground_truth": "7"}},
        CHAT,
    ),
}
NUMBERS = {"train": 1, "validation": 2, "test": 3, "hard": 4}
WRITERS = {
    "jsonl": lambda rows, name: pd.DataFrame(rows).to_json(name, orient="records", lines=True),
    "json": lambda rows, name: pd.DataFrame(rows).to_json(name, orient="records"),
    "csv": lambda rows, name: pd.DataFrame(rows).to_csv(name),
    "tsv": lambda rows, name: pd.DataFrame(rows).to_csv(name, sep="\t", index=False),
    "numpy.csv": lambda rows, name: pa.Table.from_pylist(rows).to_pandas().to_csv(name),
    "parquet": lambda rows, name: pq.write_table(pa.Table.from_pylist(rows), name),
}


def sums(numbers):
    return [{"question": f"{n} + 1?", "answer": f"#### {n + 1}"} for n in numbers]


def questions(prompts):
    return {prompt.content[-1]["content"] for prompt in prompts}


def answers_table(answers, delimiter=","):
    rows = [f'q{i}{delimiter}"{answer}"' for i, answer in enumerate(answers)]
    return "\n".join([f"question{delimiter}answer", *rows])


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_in_every_format_gives_its_prompt_and_answer(load, layout, suffix):
    row, content = LAYOUTS[layout]
    WRITERS[suffix]([row, row], f"a.{suffix}")
    task = load(path=f"a.{suffix}")
    prompts = task.prompts(0, 2)
    assert [prompt.content for prompt in prompts] == [content] * 2
    assert task.score(prompts, [Completion([], [], text, False) for text in "78"]).total == [1, 0]


def test_the_config_names_other_columns_and_nested_ones(read, write):
    name = write([{"Die Frage": "a?", "question": "b?", "meta": {"Gold": 3}, "answer": 4}])
    assert read(name, prompt_column="die frage", answer_column="meta.gold") == [("a?", "3")]
    with pytest.raises(BadInput, match=r"no task\.answer_column=gold.*'meta'"):
        read(name, answer_column="gold")


def test_a_choice_between_two_columns_is_reported(read, write):
    assert read(write([{"problem": "a?", "solution": "so 2", "answer": 3}])) == [("a?", "3")]
    assert "read from answer, not solution" in read.notices[0]


def test_a_solution_under_another_column_never_reaches_the_prompt(load):
    task = load([{"turns": SOLVED, "answer": 7}], prompt_column="turns")
    assert task.prompts(0, 1)[0].content == CHAT
    assert "last assistant turn of turns is taken for a solution" in task.notices[0]


def test_answers_keep_their_meaning_whatever_their_type(read, write):
    answers = ["007", 7, 7.0, 0, -0.5, [1, "2"], " 7 "]
    name = write([{"question": "q", "answer": answer} for answer in answers])
    assert [a for _, a in read(name, rewards=["exact"])] == [
        *("007", "7", "7", "0", "-0.5", ["1", "2"], "7")
    ]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"answer": 1}, "question is empty or missing"),
        ({"question": " ", "answer": 1}, "question is empty"),
        ({"question": 5, "answer": 1}, "must be text"),
        ({"question": [{"from": "human"}], "answer": 1}, 'needs a "role"'),
        ({"question": [{"role": "user", "content": [{"type": "image"}]}]}, "must be text"),
        ({"question": SOLVED[2:], "answer": 1}, "no message for the model"),
        ({"question": "q"}, "answer is empty"),
        ({"question": "q", "answer": 1, "tools": "[" * 700 + "]" * 700}, "nested"),
        ({"question": "q", "answer": float("nan")}, "answer is empty"),
        ({"question": "q", "answer": {"value": 1}}, "text or a number"),
        ({"question": "q", "answer": "2\\sqrt{3}"}, "not one number.*math"),
    ],
)
def test_a_bad_row_stops_the_run_or_is_left_out_and_counted(read, write, row, cause):
    name = write([*sums([1]), row, *sums([2])])
    with pytest.raises(BadInput, match=f"data.jsonl, line 2: .*{cause}.*skip_bad_rows"):
        read(name)
    assert len(read(name, skip_bad_rows=True)) == 2
    assert re.match(f"Left out 1 of 3 rows.*line 2: .*{cause}", read.notices[0])


@pytest.mark.parametrize(
    ("answers", "delimiter", "mark", "expected"),
    [
        (["1,234", "1.234", "1 234"], ",", "auto", ["1234", "1.234", "1234"]),
        (["7,5", "1,234", "1.234", "-1.234,5"], ";", "auto", ["7.5", "1.234", "1234", "-1234.5"]),
        (["1,234", "0.5"], ";", "auto", ["1234", "0.5"]),
        (["1,234", "1.234"], ";", "comma", ["1.234", "1234"]),
        (["1,234", "1.234"], ";", "point", ["1234", "1.234"]),
        (["1,234"], ";", "auto", "line 2: .*'1,234' could hold.*task.decimal_mark"),
        (["1,234", "7,5"], ",", "auto", "line 2: .*'1,234' could hold.*line 3"),
        (["0.5", "7,5"], ",", "auto", "line 2: .*decimal point.*line 3: .*decimal comma"),
        (["7,5"], ",", "point", "line 2: .*not one number"),
        (["7.5"], ",", "comma", "line 2: .*does not fit"),
    ],
)
def test_a_decimal_mark_is_proved_by_the_file_or_asked_for(
    read, write, answers, delimiter, mark, expected
):
    name = write(answers_table(answers, delimiter), "a.csv")
    if isinstance(expected, str):
        with pytest.raises(BadInput, match=expected):
            read(name, decimal_mark=mark)
    else:
        assert [answer for _, answer in read(name, decimal_mark=mark)] == expected


def test_numbers_in_a_semicolon_table_are_read_right_or_refused_in_any_locale(read, write):
    rng, accepted = random.Random(0), 0
    for _ in range(300):
        values = [
            Decimal(rng.randint(-(10**7), 10**7) // 10 ** rng.randint(0, 5)).scaleb(
                -rng.randint(0, 3)
            )
            for _ in range(3)
        ]
        group, point = rng.choice([(",", "."), (".", ","), ("\xa0", ","), ("", ","), ("'", ".")])
        spelled = [f"{v:,f}".translate({ord(","): group, ord("."): point}) for v in values]
        name = write(answers_table(spelled, ";"), "a.csv")
        try:
            rows = read(name)
            accepted += 1
        except BadInput:
            rows = read(name, decimal_mark="point" if point == "." else "comma")
        assert [Decimal(answer) for _, answer in rows] == values, spelled
    assert accepted > 200


def test_a_pair_stays_a_pair_for_math(read, write):
    assert read(write(answers_table(["1,2"]), "a.csv"), rewards=["math"]) == [("q0", "1,2")]


@pytest.mark.usefixtures("offline")
def test_gsm8k_trains_on_the_main_configuration_and_holds_out_its_test_split(load, write):
    # `datasets` resolves a hub id to a folder of that name first, so this stands in for the hub.
    card = "".join(
        f"- config_name: {name}\n  data_files:\n"
        + "".join(f"  - split: {s}\n    path: {name}/{s}-*\n" for s in ("train", "test"))
        for name in ("main", "socratic")
    )
    write(f"---\nconfigs:\n{card}---\n", "openai/gsm8k/README.md")
    for name, start in (("main/train", 0), ("main/test", 10), ("socratic/train", 20)):
        WRITERS["parquet"](
            sums(range(start, start + 3)), write(b"", f"openai/gsm8k/{name}-0.parquet")
        )
    WRITERS["parquet"](sums([30]), "openai/gsm8k/socratic/test-0.parquet")

    task = load(name="gsm8k")
    assert questions(task.prompts(0, 9)) == {"0 + 1?", "1 + 1?", "2 + 1?"}
    assert questions(task.held_out) == {"10 + 1?", "11 + 1?", "12 + 1?"}
    other = load(dataset="openai/gsm8k", subset="socratic", split="train[:1]")
    assert questions(other.prompts(0, 9)) == {"20 + 1?"}
    with pytest.raises(BadInput, match=r"'main', 'socratic'.*task\.subset"):
        load(dataset="openai/gsm8k")
    with pytest.raises(BadInput, match=r"split dev.*'train', 'test'"):
        load(name="gsm8k", split="dev")


@pytest.mark.usefixtures("offline")
def test_a_dataset_saved_to_disk_is_read_by_split(load):
    splits = {"train": sums([1]), "dev": sums([2])}
    datasets.DatasetDict(
        {k: datasets.Dataset.from_list(v) for k, v in splits.items()}
    ).save_to_disk("d")
    task = load(path="d", eval_split="dev", eval_size=1)
    assert (questions(task.prompts(0, 2)), questions(task.held_out)) == ({"1 + 1?"}, {"2 + 1?"})
    assert questions(load(path="d/dev").prompts(0, 1)) == {"2 + 1?"}


@pytest.mark.usefixtures("offline")
@pytest.mark.parametrize("kind", ["files", "saved", "document"])
def test_held_out_rows_come_from_the_test_or_validation_split_of_eval_path(load, write, kind):
    def held_out(splits, **keys):
        name = "-".join(splits) + (".json" if kind == "document" else "")
        rows = {split: sums([NUMBERS[split]]) for split in splits}
        if kind == "document":
            write(json.dumps(rows), name)
        elif kind == "saved":
            parts = {split: datasets.Dataset.from_list(part) for split, part in rows.items()}
            datasets.DatasetDict(parts).save_to_disk(name)
        elif not Path(name).exists():
            for split, part in rows.items():
                write(part, f"{name}/{split}.jsonl")
        return questions(load(sums([9]), eval_path=name, eval_size=1, **keys).held_out)

    assert held_out(["train", "validation", "test"]) == {"3 + 1?"}
    assert held_out(["train", "validation", "test"], eval_split="validation") == {"2 + 1?"}
    assert held_out(["train", "validation"]) == {"2 + 1?"}
    assert held_out(["train"]) == {"1 + 1?"}
    if kind != "files":
        with pytest.raises(BadInput, match=r"no test or validation.*train, hard.*task\.eval_split"):
            held_out(["train", "hard"])


@pytest.mark.usefixtures("offline")
def test_a_hub_that_cannot_be_reached_points_to_a_local_file(load):
    with pytest.raises(BadInput, match=r"openai/gsm8k.*task\.path"):
        load(name="gsm8k")


@pytest.mark.usefixtures("offline")
@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("train.csv", "question,answer\na,002\nb,NA\nc,1.50\n"),
        ("train.csv", "Week 3\nquestion;answer\r\nСколько будет два?;002\r\n".encode("cp1251")),
        ("train.tsv", "question\tanswer\na\t002\n"),
        ("train.jsonl", [{"question": "a", "answer": one} for one in ("2020-01-02", "2021-03-04")]),
        ("train.jsonl", [{"question": "a", "answer": one} for one in (10**20, "x", [1, 2])]),
    ],
)
def test_a_folder_gives_what_its_one_file_gives(read, write, name, data):
    single = read(write(data, f"d/{name}"), rewards=["exact"])
    assert read("d", rewards=["exact"]) == single


@pytest.mark.usefixtures("offline")
def test_the_cells_of_a_datasets_csv_files_stay_text(read, write):
    write("question,answer\na,002\nb,NA\n", "org/name/train-1.csv")
    write("question,answer\nc,1.50\n", "org/name/train-2.csv")
    rows = [("a", "002"), ("b", "NA"), ("c", "1.50")]
    assert read("org/name", rewards=["exact"]) == rows
    assert read("org/name", rewards=["exact"], split="train[1:]") == rows[1:]
    assert read(None, dataset="org/name", rewards=["exact"]) == rows


@pytest.mark.usefixtures("offline")
@pytest.mark.parametrize("form", ["torch", "numpy", "pandas"])
def test_a_dataset_saved_in_a_tensor_format_gives_plain_values(load, form):
    rows = [{"question": f"q{n}", "answer": n, "nums": [n + 0.5, 0.1]} for n in range(3)]
    datasets.Dataset.from_list(rows).with_format(form).save_to_disk("d")
    assert load(path="d").facts["task.data_hash"] == load(rows).facts["task.data_hash"]


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_list_of_right_choices_stays_a_list_of_letters(read, suffix):
    options = ["(A)4", "(B)7", "(C)9", "(D)10"]
    labels = [["A", "D"], ["B", "C", "D"]]
    rows = [{"question": "Which?", "options": options, "label": label} for label in labels]
    WRITERS[suffix](rows, f"a.{suffix}")
    assert [a for _, a in read(f"a.{suffix}", rewards=["choice"], answer_column="label")] == labels
