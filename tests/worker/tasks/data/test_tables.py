"""A table reads back as it was written."""

import csv
import re

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from grpo_frontier.errors import BadInput
from grpo_frontier.rewards.cells import parse_cell
from grpo_frontier.spec import TaskSpec
from grpo_frontier.worker.tasks.data.sources import source_examples

SEEDED = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
PIECES = [
    *" \t\n,;|'\"\\[]{}é算😀\u2028",
    "\r\n",
    "a",
    "NA",
    "007",
    "sum",
    "total",
    "array(",
    "...",
]
TEXT = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)
WORDS = st.tuples(TEXT, TEXT).map("q".join)
CHATS = st.lists(WORDS, min_size=1, max_size=3).map(
    lambda texts: [{"role": "user", "content": text} for text in texts]
)
TABLES = st.sampled_from([WORDS, CHATS]).flatmap(
    lambda prompts: st.lists(
        st.fixed_dictionaries({"note": TEXT, "prompt": prompts, "answer": TEXT}),
        min_size=1,
        max_size=4,
    )
)


def with_csv(rows, name, **dialect):
    with open(name, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)


def dataset(rows):
    return datasets.Dataset(pa.Table.from_pylist(rows), fingerprint="none")


WRITERS = {
    "csv.csv": with_csv,
    "quoted.csv": lambda rows, name: with_csv(rows, name, delimiter=";", quoting=csv.QUOTE_ALL),
    "csv.tsv": lambda rows, name: with_csv(rows, name, dialect="excel-tab"),
    "pandas.csv.gz": lambda rows, name: pd.DataFrame(rows).to_csv(name),
    "columns.json": lambda rows, name: pd.DataFrame(rows).to_json(name),
    "split.json": lambda rows, name: pd.DataFrame(rows).to_json(name, orient="split"),
    "index.json": lambda rows, name: pd.DataFrame(rows).to_json(name, orient="index"),
    "table.json": lambda rows, name: pd.DataFrame(rows).to_json(name, orient="table", index=False),
    "pandas.parquet": lambda rows, name: pd.DataFrame(rows).to_parquet(name),
    "datasets.csv": lambda rows, name: dataset(rows).to_csv(name),
    "datasets.jsonl": lambda rows, name: dataset(rows).to_json(name),
    "datasets.parquet": lambda rows, name: dataset(rows).to_parquet(name),
}


def rows_of(name):
    examples = source_examples(TaskSpec("file", name, rewards=["r1_format"]))
    return [{"prompt": row.content, **row.columns} for row in examples.train]


def as_a_table_holds(row):
    """As the manual says: one kind of line end, and no space around a cell but the prompt's."""
    text = {k: re.sub("\r\n?", "\n", v) if isinstance(v, str) else v for k, v in row.items()}
    return {key: value if key == "prompt" else value.strip() for key, value in text.items()}


@pytest.mark.parametrize("name", WRITERS)
@settings(SEEDED, max_examples=15)
@given(rows=TABLES)
def test_a_table_written_by_csv_pandas_or_datasets_reads_back_equal(name, rows):
    # Such a row cannot be told from one that was typed as `a, b, c`. The test below has it.
    assume(not any(str(row["prompt"])[0] == row["answer"][:1] == " " for row in rows))
    datasets.disable_progress_bars()
    WRITERS[name](rows, name)
    expected = list(map(as_a_table_holds, rows)) if re.search("[ct]sv", name) else rows
    assert rows_of(name) == expected


@settings(SEEDED, max_examples=60)
@given(
    st.lists(
        st.fixed_dictionaries(
            {
                "a": st.lists(TEXT, max_size=3),
                "b": st.lists(st.lists(st.integers(-99, 99)), max_size=2),
            }
        ),
        min_size=1,
        max_size=3,
    )
)
def test_a_cell_that_numpy_printed_unpacks_to_what_it_held(value):
    cell = pa.table({"cell": [value]}).to_pandas()["cell"][0]
    assert parse_cell(str(cell)) == value


def test_numpys_lists_are_not_run_together_or_read_with_a_gap():
    assert parse_cell(str(np.array(["Lyon", "Lyons"]))) == ["Lyon", "Lyons"]
    assert parse_cell(str([np.float64(0.5), np.str_("a")])) == [0.5, "a"]
    assert parse_cell(str(np.array([1.5, -2, 1e-9]))) == [1.5, -2, 1e-9]
    with pytest.raises(ValueError, match="left the middle"):
        parse_cell(str(np.arange(2000)))


@pytest.mark.parametrize(
    "question", ['[{"from": "Paris", "to": "Rome"}]', '{"role": "admin"} is it valid JSON?']
)
def test_a_question_that_looks_like_a_chat_stays_a_question(read, write, question):
    assert read(write([{"question": question, "answer": 1}])) == [(question, "1")]


def test_a_plain_prompt_keeps_its_indent_unless_the_row_is_padded(read, write):
    name = write("id,prompt,answer\n1,    return,1\n2, padded, 2\n 3, x,3\n", "a.csv")
    assert read(name) == [("    return", "1"), ("padded", "2"), (" x", "3")]


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("op,question,answer\nsum,What is 2+3?,5\n", {}),
        ("op,question,answer\nTotal,2+3,5\n", {}),
        ('op,question,answer\nsum,"1,2,3",6\n', {}),
        ("question,answer\nsum,suma\n", {}),
        ("id,question,answer\n7,total,5\n", {}),
        ("op,a,b,answer\ntotal,2,3,5\n", {"prompt_template": "The {op} of {a} and {b}?"}),
    ],
)
def test_a_row_that_begins_with_sum_and_asks_something_is_a_prompt(read, write, text, keys):
    assert len(read(write(text, "a.csv"), rewards=["exact"], **keys)) == 1


@pytest.mark.parametrize("last", ["Total,,11", "Sum:,,=SUM(C2:C3)", ",TOTAL,11", "Total,1,11"])
def test_a_row_of_totals_is_never_trained_on(read, write, last):
    name = write(f"op,question,answer\nsum,2+3?,5\n{last}\n", "a.csv")
    with pytest.raises(BadInput, match=r"line 3: .*totals.*skip_bad_rows"):
        read(name)
    assert read(name, skip_bad_rows=True) == [("2+3?", "5")]
