"""From a file's answers and a model's tokens to what the built-in rewards read."""

from types import SimpleNamespace

import pyarrow
import pyarrow.parquet
import pytest
from transformers import GenerationConfig, LlamaConfig

from grpo_frontier.errors import BadInput
from grpo_frontier.spec import RunSpec
from grpo_frontier.worker.model.shapes import byte_tokenizer
from grpo_frontier.worker.rollout.samplers import Request, Stopping
from grpo_frontier.worker.rollout.samplers.requests import RequestState
from grpo_frontier.worker.types import Completion


def earned(task, *texts):
    """By the first row for the first text, and so on."""
    prompts = [prompt for prompt, _ in task.rows()]
    return task.score(prompts, [Completion([], [], text, False) for text in texts]).total


@pytest.mark.parametrize("reward", ["number", "math", "exact"])
def test_parquets_float32_answers_are_the_numbers_that_were_written(load, reward):
    answers = pyarrow.array([0.1, 1234.56, 3e-5, 7.2e11, 5], pyarrow.float32())
    table = pyarrow.table({"question": list("abcde"), "answer": answers})
    pyarrow.parquet.write_table(table, "a.parquet")
    task = load(path="a.parquet", rewards=[reward])
    assert earned(task, "0.1", "1234.56", "0.00003", "720000000000", "5") == [1] * 5
    assert earned(task, "0.11", "1234.57", "0.00004", "720000000001", "6") == [0] * 5


@pytest.mark.parametrize("reward", ["number", "math", "exact"])
def test_a_list_in_a_cell_accepts_any_of_its_items(load, write, reward):
    table = "question,answer\na,\"['1', '2']\"\nb,\"[\"\"3\"\"]\"\nc,['4' '5']\n"
    task = load(path=write(table, "a.csv"), rewards=[reward])
    assert (earned(task, *"235"), earned(task, *"999")) == ([1] * 3, [0] * 3)


def test_a_thought_that_the_template_opens_must_be_closed(load):
    template = "{{ messages[-1].content }}\n<think>\n"
    task = load([{"question": q, "answer": 4} for q in "ab"], chat_template=template)
    assert earned(task, "maybe 4", "hm</think>4") == [0, 1]


def test_a_choice_is_read_by_letter_index_or_text(load):
    choices = ["oak", "elm", "ash"]
    answers = ("C", 2, "ash", ["A", "C"], "A, C")
    rows = [{"question": "q", "Choices": choices, "answer": answer} for answer in answers]
    task = load(rows, rewards=["choice"])
    assert earned(task, *["Answer: C"] * 5) == [1, 1, 1, 0, 0]
    assert earned(task, *["Answer: A, C"] * 5) == [0, 0, 0, 1, 1]
    assert earned(task, *["(B)"] * 5) == [0] * 5


def test_earlier_rows_tell_an_index_from_a_text_and_else_the_row_is_refused(load):
    def rows(*answers):
        return [{"question": "q", "choices": ["2", "4", "6"], "answer": one} for one in answers]

    assert earned(load(rows("0", "2"), rewards=["choice"]), "A", "C") == [1, 1]
    assert earned(load(rows("6", "2"), rewards=["choice"]), "C", "A") == [1, 1]
    for answer in ("2", "[2, 4]"):
        with pytest.raises(BadInput, match=r"line 1.*text of choice A and the index of choice C"):
            load(rows(answer), rewards=["choice"])
    for answer in (3, "D", "five", "[]", "A, D", "A or C"):
        with pytest.raises(BadInput, match=r"line 1.*names no choice"):
            load(rows(answer), rewards=["choice"])


@pytest.mark.parametrize("ends_at", ["<|stop|>", "</answer>"])
def test_tags_that_are_special_tokens_reach_the_rewards_and_end_tokens_do_not(ends_at):
    tokenizer = byte_tokenizer()
    tags = ["<think>", "</think>", "<answer>", "</answer>", "<|tool|>"]
    tokenizer.add_special_tokens({"pad_token": "<|fill|>"})
    tokenizer.add_tokens([*tags, "<|stop|>", "<|im_end|>", "<unused7>"], special_tokens=True)
    ends = GenerationConfig(eos_token_id=tokenizer.convert_tokens_to_ids(["<|stop|>", ends_at]))
    model = SimpleNamespace(generation_config=ends, config=LlamaConfig(eos_token_id=None))
    text = "<think>add 4<|tool|></think><answer>5</answer>"
    ids = tokenizer.encode(f"{text}<unused7><|im_end|><|stop|><|fill|><|end|>")
    stopping = Stopping(RunSpec().rollout, tokenizer, model, fixed_length=False)
    assert RequestState(Request([1], "", 99, 0), stopping, ids).completion().text == text
