"""Against real models' templates, which TRL ships."""

import json
import time
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from grpo_frontier.errors import BadInput
from grpo_frontier.records import RunFolder, append_lines
from grpo_frontier.spec import RunSpec
from grpo_frontier.worker.model.shapes import byte_tokenizer
from grpo_frontier.worker.tasks import load_task
from tests.models import make_trainer

TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")
ASKED = [{"role": "user", "content": "6 + 7?"}]
ROW = {"prompt": ASKED, "answer": 13}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "parameters": {"properties": {name: {"type": "string"}}}},
    }
    for name in ("add", "search")
]
NOON = datetime(2024, 2, 29, 12).timestamp()


@pytest.fixture(scope="module")
def model():
    tokenizer = byte_tokenizer()
    tokenizer.bos_token = tokenizer.eos_token

    def model(name):
        tokenizer.chat_template = name and (TEMPLATES / f"{name}.jinja").read_text()
        return tokenizer

    return model


@pytest.fixture
def seen(load):
    def seen(rows, tokenizer, **keys):
        task = load(rows, tokenizer=tokenizer, max_prompt_tokens=9999, **keys)
        seen.notices = task.notices
        return [tokenizer.decode(prompt.ids) for prompt, _ in task.rows()]

    return seen


def by_transformers(tokenizer, **arguments):
    return tokenizer.apply_chat_template(
        ASKED, tokenize=False, add_generation_prompt=True, **arguments
    )


def begun(text):
    return ROW | {"prompt": [*ASKED, {"role": "assistant", "content": text}]}


@pytest.mark.parametrize(
    "name",
    ["qwen3", "qwen3_5_think", "qwen3_5_nothink", "deepseek_r1_distill", "glm4moe", "qwen2_5"],
)
def test_a_reply_that_is_begun_with_think_has_that_one_think_block(seen, model, name):
    starts = ["<think>\n", "<think>", "<think>\nFirst,", "<think>6 + 7 = 13</think>It is"]
    for start, text in zip(starts, seen(list(map(begun, starts)), model(name)), strict=True):
        reply = text.partition("6 + 7?")[2]
        assert reply.endswith(start)
        assert (reply.count("<think>"), reply.count("</think>")) == (1, start.count("</think>"))


def test_qwen3_goes_on_from_one_open_think_even_with_thinking_off(seen, model):
    expected = ["<|im_start|>user\n6 + 7?<|im_end|>\n<|im_start|>assistant\n<think>\n"]
    assert (seen([begun("<think>\n")], model("qwen3")), seen.notices) == (expected, [])
    off = {"enable_thinking": False}
    assert seen([begun("<think>\n")], model("qwen3"), chat_template_kwargs=off) == expected
    assert "enable_thinking" in seen.notices[0]


@pytest.mark.parametrize("name", ["smolvlm", "llava_next"])
def test_a_template_that_reads_only_parts_still_gets_the_question(seen, model, name):
    parts = [{"role": "user", "content": [{"type": "text", "text": "6 + 7?"}]}]
    expected = model(name).apply_chat_template(parts, tokenize=False, add_generation_prompt=True)
    assert "6 + 7?" in expected
    assert seen([ROW], model(name)) == [expected]


def test_arguments_reach_the_template_and_a_rows_own_come_first(seen, model):
    qwen, key = model("qwen3"), "chat_template_kwargs"
    off, on = (by_transformers(qwen, enable_thinking=value) for value in (False, True))
    assert off != on
    assert (seen([ROW], qwen, **{key: {"enable_thinking": False}}), seen.notices) == ([off], [])
    own = [
        None,
        {"enable_thinking": False},
        '{"enable_thinking": false}',
        {"enable_thinking": True},
    ]
    rows = [ROW | {key: arguments} for arguments in own]
    assert (seen(rows, qwen), seen.notices) == ([on, off, off, on], [])
    assert seen(rows, qwen, **{key: {"enable_thinking": False}}) == [off, off, off, on]
    assert "gives way" in seen.notices[0]


@pytest.mark.parametrize("form", ["jsonl", "text", "parquet", "csv"])
def test_each_rows_tools_reach_the_template(seen, model, write, form):
    qwen, tools = model("qwen3"), [TOOLS[:1], TOOLS[1:], None]
    rows = [ROW | {"tools": json.dumps(some) if form == "text" else some} for some in tools]
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), name := "a.parquet")
    elif form == "csv":
        pa.Table.from_pylist(rows).to_pandas().to_csv(name := "a.csv")
    else:
        name = write(rows)
    assert seen(None, qwen, path=name) == [by_transformers(qwen, tools=some) for some in tools]
    assert seen.notices == []


def called(name, arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    reply = {"role": "assistant", "content": "", "tool_calls": [call]}
    return [*ASKED, reply, {"role": "tool", "content": "6"}]


@pytest.mark.usefixtures("offline")
@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "qwen3_5_think"])
@pytest.mark.parametrize("form", ["text", "padded.parquet", "padded.csv", "typed.parquet"])
def test_an_earlier_call_is_shown_as_it_was_made(seen, model, write, template, form):
    calls = [("add", {"port": "Oban"}), ("search", {"shelf": "3", "near": {"row": "B"}})]
    if form in ("text", "typed.parquet"):  # which can tell a null argument from padding
        calls.append(("add", {"port": None}))
    rows = [{"prompt": called(*call), "answer": 6} for call in calls]
    if form == "text":
        write([{"prompt": called(name, json.dumps(a)), "answer": 6} for name, a in calls], form)
    elif form == "typed.parquet":
        features = {"prompt": datasets.List(datasets.Json()), "answer": datasets.Value("int64")}
        datasets.Dataset.from_list(rows, datasets.Features(features)).to_parquet(form)
    elif form == "padded.csv":
        pa.Table.from_pylist(rows).to_pandas().to_csv(form)
    else:
        pd.DataFrame(rows).to_parquet(form)
    qwen = model(template)
    expected = qwen.apply_chat_template(
        [row["prompt"] for row in rows], tokenize=False, add_generation_prompt=True
    )
    assert "Oban" in expected[0]
    assert seen(None, qwen, path=form) == expected


@pytest.mark.parametrize("arguments", [{"port": "Oban"}, '{"port": "Oban"}'])
def test_a_template_that_takes_arguments_only_as_text_gets_them_so(seen, model, arguments):
    (text,) = seen([{"prompt": called("add", arguments), "answer": 6}], model("deepseekv3"))
    assert '\n{"port": "Oban"}\n' in text


def test_arguments_that_are_not_json_are_refused(load):
    with pytest.raises(BadInput, match=r"line 1: .*not valid JSON"):
        load([{"prompt": called("add", '{"port": '), "answer": 6}])


@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet"])
def test_bfcls_nested_chat_and_functions_are_read(seen, model, write, form):
    rows = [{"question": [ASKED], "function": [tool["function"]], "answer": 1} for tool in TOOLS]
    write(rows, "a.jsonl")
    pd.DataFrame(rows).to_csv("a.csv")
    pd.DataFrame(rows).to_parquet("a.parquet")
    qwen = model("qwen3")
    expected = [by_transformers(qwen, tools=[tool]) for tool in TOOLS]
    assert (seen(None, qwen, path=f"a.{form}", join_columns=True), seen.notices) == (expected, [])


def test_a_chat_of_several_rounds_is_refused(load):
    with pytest.raises(BadInput, match="line 1: the chat has 2 rounds"):
        load([{"question": [ASKED, ASKED], "answer": 1}])


@pytest.mark.parametrize(
    ("name", "row", "arguments", "notice"),
    [
        ("qwen3", ROW, {"enable_thinkng": False}, "never reads it. Did you mean enable_thinking?"),
        ("qwen2_5", ROW, {"enable_thinking": False}, "kwargs.enable_thinking has no effect"),
        ("qwen3_training", ROW, {"effort": 1}, "kwargs.effort has no effect"),
        ("qwen3", ROW, {"enable_thinking": "false"}, "is the text 'false'"),
        ("qwen3", ROW, {"tokenize": True}, "kwargs.tokenize is not passed on"),
        (
            "qwen3",
            {"prompt": "6+7=", "answer": 13},
            {"enable_thinking": False},
            "prompt_format=chat",
        ),
        ("smollm2", ROW | {"tools": TOOLS}, {}, "The column tools has no effect"),
        ("qwen3", ROW | {"chat_template_kwargs": {"x": 1}}, {}, "x in the column chat_template"),
        (None, ROW, {"enable_thinking": False}, "the model has no chat template"),
    ],
)
def test_an_argument_without_effect_is_named(seen, model, name, row, arguments, notice):
    seen([row, row], model(name), chat_template_kwargs=arguments)
    assert [notice in text for text in seen.notices] == [True]


@pytest.mark.parametrize(
    ("name", "date"), [("llama3_2", "%d %b %Y"), ("gptoss", "%Y-%m-%d"), ("muse_spark", "%Y-%m-%d")]
)
def test_a_template_prints_the_day_on_which_the_run_first_started(model, write, name, date):
    folder, tokenizer = RunFolder(Path()), model(name)
    append_lines(folder.events_file, [{"kind": "start", "time": NOON}])
    folder.emit("start")
    task = {"name": "file", "path": write([ROW]), "eval_size": 0, "max_prompt_tokens": 9999}
    (prompt,) = load_task(RunSpec.from_dict({"task": task}), tokenizer, folder).prompts(0, 1)
    today, then = time.strftime(date), time.strftime(date, time.localtime(NOON))
    assert then in tokenizer.decode(prompt.ids)
    assert tokenizer.decode(prompt.ids) == by_transformers(tokenizer).replace(today, then)


def test_a_run_records_its_date_and_keeps_it_in_another_time_zone(tmp_path, monkeypatch):
    template = "{{ strftime_now('%d %b %H:%M') }} {{ messages[0].content }}"
    append_lines(RunFolder(tmp_path).events_file, [{"kind": "start", "time": NOON}])

    def first_prompt():
        trainer = make_trainer(
            tmp_path,
            {
                "task.name": "arithmetic",
                "task.chat_template": template,
                "task.max_prompt_tokens": 64,
            },
        )
        return trainer.source.tokenizer.decode(trainer.task.prompts(0, 1)[0].ids)

    assert first_prompt().startswith("29 Feb 12:00 What")
    try:
        with monkeypatch.context() as patch:
            patch.setenv("TZ", "FAR-13:17")
            time.tzset()
            assert first_prompt().startswith("29 Feb 12:00 What")
    finally:
        time.tzset()
