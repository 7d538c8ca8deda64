import json
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from grpo_frontier.errors import BadInput
from grpo_frontier.worker.tasks.data.readers import json_rows, record, table
from grpo_frontier.worker.tasks.data.readers.record import MAX_DEPTH, MAX_PROMPT_CHARACTERS

FRAMES = {
    "a.jsonl": '{"prompt": "a", "answer": 1}\n{"prompt": "b", "answer": 2, "tests": %s}\n',
    "a.json": '[{"prompt": "a", "answer": 1},\n{"prompt": "b", "answer": 2, "tests": %s}]',
    "b.json": '{"data": [{"prompt": "a", "answer": 1}, {"prompt": "b", "answer": 2, "tests": %s}]}',
    "a.csv": "prompt,answer,tests\na,1,\nb,2,%s\n",
}
LAST = '{"prompt": "c", "answer": 3}\n'


@pytest.fixture
def small_limits(monkeypatch):
    for module in (record, table):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 10_000)
    monkeypatch.setattr(record, "MAX_ROW_VALUES", 500)
    monkeypatch.setattr(json_rows, "_WINDOW", 100)


@pytest.mark.parametrize("name", FRAMES)
def test_megabytes_of_test_cases_beside_a_short_prompt_are_read_whole(load, write, name):
    tests = "1, 2, 3, " * 400_000 + "end"
    task = load(path=write(FRAMES[name] % json.dumps(tests), name))
    assert [prompt.columns.get("tests") or "" for prompt, _ in task.rows()] == ["", tests]


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize("times", [1, 3])
@pytest.mark.parametrize("name", FRAMES)
def test_a_row_at_the_size_limit_is_read_and_one_past_it_is_refused(read, write, name, times):
    assert read(write(FRAMES[name] % json.dumps("," * 9_950), name))[-1] == ("b", "2")
    with pytest.raises(BadInput, match=r"(line|row) [23].*limit of 10,000 characters"):
        read(write(FRAMES[name] % json.dumps("x" * (10_000 * times + 1)), name))


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize(
    ("cell", "limit"),
    [
        (json.dumps("x" * 30_000), "10,000 characters"),
        (json.dumps([[]] * 501), "500 values"),
        (json.dumps([[]] * 9_000), "500 values"),
        ("[" * MAX_DEPTH + "0" + "]" * MAX_DEPTH, "200 levels"),
    ],
    ids=len,
)
def test_a_line_past_a_limit_is_refused_or_left_out(read, write, cell, limit):
    name = write(FRAMES["a.jsonl"] % cell + LAST)
    with pytest.raises(BadInput, match=f"line 2: .*limit of {limit}.*skip_bad_rows"):
        read(name)
    assert read(name, skip_bad_rows=True) == [("a", "1"), ("c", "3")]
    assert "Left out 1 of 3 rows" in read.notices[0]


@pytest.mark.usefixtures("small_limits")
def test_a_table_is_refused_at_the_line_where_a_row_outgrows_a_limit(read, write):
    with pytest.raises(BadInput, match=r"line 2: .*10,000 characters. Close a quote"):
        read(write('prompt,answer\n"open,1\n' + f"{'x' * 99},2\n" * 200, "a.csv"))
    with pytest.raises(BadInput, match=r"line 2: .*more cells"):
        read(write("prompt,answer\na,1" + ',"a"' * 600, "a.csv"))


@pytest.mark.usefixtures("small_limits")
def test_a_file_that_is_one_object_has_limits_of_its_own(read, write, monkeypatch):
    monkeypatch.setattr(json_rows, "MAX_DOCUMENT_CHARACTERS", 50_000)
    monkeypatch.setattr(json_rows, "MAX_DOCUMENT_VALUES", 3_000)

    def wrapped(count, prompt):
        return write(json.dumps({"data": [{"prompt": prompt, "answer": 1}] * count}), "a.json")

    assert read(wrapped(900, "a," * 10)) == [("a," * 10, "1")] * 900
    for count, prompt in ((900, "a" * 40), (1100, "a")):
        with pytest.raises(BadInput, match=r"50,000 characters or 3,000 values.*JSON Lines"):
            read(wrapped(count, prompt), skip_bad_rows=True)
    line = json.dumps({"tests": ["x" * 300], "prompt": "a", "answer": 1}) + "\n"
    assert len(read(write(line * 200, "lines.json"))) == 200


@pytest.mark.usefixtures("small_limits")
def test_a_parquet_row_past_the_limit_is_left_out(read):
    rows = [
        {"prompt": p, "answer": 1, "x": "x" * n}
        for p, n in zip("abc", (1, 10_001, 50_000), strict=True)
    ]
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet", row_group_size=1)
    assert read("a.parquet", skip_bad_rows=True) == [("a", "1")]
    assert "2 of 3 rows as bad. The first: a.parquet, row 2" in read.notices[0]


@pytest.mark.usefixtures("small_limits")
def test_commas_inside_text_are_not_counted_as_values(read, write, monkeypatch):
    monkeypatch.setattr(json_rows, "MAX_DOCUMENT_VALUES", 1_500)
    assert len(read(write(FRAMES["a.jsonl"] % json.dumps('\\",,,"\\\\,,\\' * 500)))) == 2


def test_nesting_up_to_the_limit_is_stored_and_far_past_it_is_no_crash(load, write):
    def nested(levels):
        return write(FRAMES["a.jsonl"] % ("[" * levels + "0" + "]" * levels))

    *_, (prompt, _) = load(path=nested(MAX_DEPTH - 1)).rows()
    assert str(prompt.columns["tests"]).count("[") == MAX_DEPTH - 1
    with pytest.raises(BadInput, match=r"line 2: .*limit of 200 levels"):
        load(path=nested(100_000))


@pytest.mark.parametrize("shape", [str, lambda text: [{"role": "user", "content": text}]])
def test_a_prompt_too_large_to_tokenize_is_refused_before_that(read, write, shape):
    def of_size(size):
        return write([{"prompt": shape("x" * size), "answer": 1}])

    assert len(read(of_size(MAX_PROMPT_CHARACTERS))[0][0]) == MAX_PROMPT_CHARACTERS
    with pytest.raises(BadInput, match="prompt is over the limit of 1,000,000 characters"):
        read(of_size(MAX_PROMPT_CHARACTERS + 1))


def test_large_rows_are_not_gathered_in_memory(load, write):
    name = write([{"prompt": f"q{n}", "answer": 1, "tests": "x" * 1_000_000} for n in range(40)])
    tracemalloc.start()
    try:
        assert load(path=name).facts["task.rows"] == 40
        assert tracemalloc.get_traced_memory()[1] < 40_000_000
    finally:
        tracemalloc.stop()
