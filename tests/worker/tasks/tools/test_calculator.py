import random

import pytest

from grpo_frontier.worker.tasks.tools.calculator import calculator


def test_it_agrees_with_python_on_random_arithmetic():
    stream = random.Random(0)

    def expression(depth):
        if not depth or stream.random() < 0.2:
            return stream.choice([str(stream.randint(1, 999)), "-3", "0.25", "+2."])
        text = f"{expression(depth - 1)} {stream.choice('+-*/')} {expression(depth - 1)}"
        return f"({text})" if stream.random() < 0.4 else text

    for text in (expression(3) for _ in range(200)):
        try:
            expected = eval(text)
        except ZeroDivisionError:
            with pytest.raises(ZeroDivisionError):
                calculator(text)
        else:
            assert float(calculator(text)) == pytest.approx(expected, rel=1e-9, abs=1e-9), text
    assert calculator("123456789012345678 * 10 + 1") == "1234567890123456781"
    assert (calculator("0.1 + 0.2"), calculator("1/3")) == ("0.3", "0.333333333333")


def test_anything_else_is_refused():
    for text in ("__import__('os')", "9**9**9", "2 3", "", "(1", "1)", "1e9", "1 +", "(" * 200):
        with pytest.raises(ValueError, match="expected"):
            calculator(text)
    with pytest.raises(ValueError, match="over 200 characters"):
        calculator("1" * 201)


@pytest.mark.slow
def test_the_task_holds_its_sums_out_and_shows_a_call_only_with_the_tool(load):
    keys = {"name": "calculator", "chat_template": "chatml_tools", "max_prompt_tokens": 2000}
    with_tool, without = load(**keys, tools=["calculator"]), load(**keys)
    questions = [prompt.content[-1]["content"] for prompt in with_tool.held_out]
    assert questions == [prompt.content[-1]["content"] for prompt in without.held_out]
    assert not set(questions) & {p.content[-1]["content"] for p in with_tool.prompts(0, 2048)}
    for question, prompt in zip(questions, with_tool.held_out, strict=True):
        assert calculator(question.removeprefix("What is ")[:-1]) == prompt.columns["answer"]
    assert "tool" in {message["role"] for message in with_tool.held_out[0].content}
    assert {message["role"] for message in without.held_out[0].content} == {"user", "assistant"}
