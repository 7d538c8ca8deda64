"""A call runs just as it was written, or is malformed. It is never an answer."""

import random
import re
from pathlib import Path

import pytest

from tests.tools import chat_tokenizer, outputs, play

PRICE = '''
def price(item: str = "ink", count: int = 1) -> str:
    """Its defaults would hide a lost argument.

    Args:
        item: What.
        count: How many.
    """
    return f"{count!r} of {item!r}"
'''
CHATML = "<|im_end|>", ["<|im_start|>"]
TOKENS = {
    "llama3_2": ("<|eot_id|>", ["<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"]),
    "glm4moe": ("<|observation|>", ["<|assistant|>", "<|user|>"]),
    "glm4_7": ("<|observation|>", ["<|assistant|>", "<|user|>"]),
    "mistral_medium_3_5": ("</s>", ["[TOOL_RESULTS]"]),
    "gemma4": ("<|tool_response>", ["<|turn>", "<turn|>"]),
    "muse_glimmer": ("<|eot|>", ["<|start|>", "<|message|>"]),
    "gptoss": ("<|call|>", ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|return|>"]),
}
# For a format that is not built in. Like many, it strips the space around a value.
ATEM = {
    "start_anchor": "<|start|>assistant",
    "fields": {
        "tool_calls": {
            "open_pattern": r'(?:<atem:function_calls>\s*)?<atem:invoke name="(?P<name>\w+)">',
            "close_pattern": r"</atem:invoke>\s*(?:</atem:function_calls>)?",
            "content": "xml-inline",
            "content_args": {
                "tag_pattern": r'<atem:parameter name="(?P<key>\w+)">'
                r"\s*(?P<value>.*?)</atem:parameter>"
            },
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {},
    },
}
PEN, CUP = {"item": "pen", "count": 42}, {"item": "cup", "count": 7}
RAN = ["42 of 'pen'", "7 of 'cup'"]  # 42 is also the right answer


class Model:
    """A real chat template, alone or with the response template that TRL has for it."""

    def __init__(self, name):
        template, _, has_own = name.partition("+")
        self.tokenizer = chat_tokenizer(template, *TOKENS.get(template, CHATML))
        if template == "muse_glimmer":
            self.tokenizer.response_template = ATEM
        if has_own:
            from trl.chat_template_utils import add_response_schema

            add_response_schema(self.tokenizer)
        Path("shop.py").write_text(PRICE)

    def writes(self, *arguments):
        functions = [{"name": "price", "arguments": one} for one in arguments]
        calls = [{"id": "abcdefghi", "type": "function", "function": one} for one in functions]
        chat = [{"role": "user", "content": "?"}]
        chat.append({"role": "assistant", "content": "", "tool_calls": calls})
        whole = self.tokenizer.apply_chat_template(chat, tokenize=False)
        start = re.search(r'<atem|<\|?tool_call|\{"name"|\[TOOL_CALLS| to=functions', whole).start()
        return whole[start:].partition(self.tokenizer.eos_token)[0]

    def plays(self, turns, max_turns=2):
        """Each of `turns` is the first of a rollout, and a wrong answer is the second."""
        changes = {"task.chat_template": None, "task.tools": ["shop.py:price"]}
        changes |= {"task.max_prompt_tokens": 9000, "rollout.max_new_tokens": 2000}
        scripts = [[turn, "No idea."] for turn in turns]
        changes["rollout.max_turns"] = max_turns
        return play(*scripts, changes=changes, tokenizer=self.tokenizer)

    def outcomes(self, *turns):
        """What the tools returned, or "malformed", or the reward of a final answer."""
        rollouts = self.plays([*turns, "No idea."])
        found = [
            "malformed" if one.conversation.malformed else outputs(one) or reward
            for one, reward in zip(rollouts.completions, rollouts.scores.total, strict=True)
        ]
        return found[:-1]


_PIECE = re.compile(
    r"<[^<>]+>|\[[A-Z_]+\]|\"?\b(?:name|arguments|parameters|price|item|count)\b\"?|[][(){}:,]"
)


def damaged(text, stream):
    piece = stream.choice(list(_PIECE.finditer(text)))
    cut = stream.randrange(len(piece[0]))
    instead = stream.choice(["", piece[0] * 2, piece[0][:cut], piece[0][cut + 1 :]])
    return text[: piece.start()] + instead + text[piece.end() :]


@pytest.mark.parametrize(
    "name",
    [
        *("qwen2_5", "qwen3_coder", "glm4moe", "llama3_2", "mistral_medium_3_5", "lfm2_2_5"),
        *("gemma4", "gptoss+trl", "muse_glimmer"),
        *(
            pytest.param(f"{name}+trl", marks=pytest.mark.slow)
            for name in ("qwen3", "qwen3_5_nothink", "glm4moe", "llama3_2", "lfm2_2_5", "gemma4")
        ),
    ],
)
def test_a_damaged_call_runs_as_it_was_written_or_is_malformed_and_unpaid(name):
    model, stream = Model(name), random.Random(name)
    one = model.writes(PEN)
    cases = {one: RAN[:1]} | {damaged(one, stream): RAN[:1] for _ in range(40)}
    ends = stream.sample(range(one.index("item"), len(one)), 8)
    cases |= {one[:end]: RAN[:1] for end in ends}
    if not name.startswith(("llama", "gptoss")):  # whose templates allow one call in a turn
        two = model.writes(PEN, CUP)
        cases |= {two: RAN} | {damaged(two, stream): RAN for _ in range(20)}
    whole = 0
    for (turn, right), played in zip(cases.items(), model.plays(cases).completions, strict=True):
        ran = [output for output in outputs(played) if not output.startswith("{'error'")]
        assert ran == right or (played.conversation.malformed and set(ran) < set(right)), turn
        whole += ran == right
    assert len({*map(len, cases.values())}) <= whole < len(cases) / 2
    ended = model.plays(cases, max_turns=1)
    assert not any(ended.scores.total)
    assert not any("42" in one.conversation.messages[-1]["content"] for one in ended.completions)


def function(*lines):
    return "\n".join(["<function=price>", *lines, "</function>"])


ITEM, COUNT = "<parameter=item>\npen\n</parameter>", "<parameter=count>\n42\n</parameter>"
UNCLOSED = "<parameter=count>\n42"


@pytest.mark.parametrize("name", ["qwen3_coder", "qwen3_5_nothink+trl"])
def test_no_part_of_a_call_in_tags_is_passed_over(name):
    bodies = [
        function(ITEM, UNCLOSED),
        function(UNCLOSED, ITEM),
        function(ITEM, "42"),
        function(COUNT, COUNT.replace("42", "7")),
        function(ITEM) + function(COUNT),
        function() + function(),
    ]
    turns = [f"<tool_call>\n{body}\n</tool_call>" for body in bodies]
    turns += [function(ITEM, COUNT) + "\n</tool_call>", function(ITEM, COUNT)]
    assert Model(name).outcomes(*turns) == ["malformed"] * len(turns)


def test_no_key_of_a_call_in_json_is_passed_over():
    bodies = [
        '{"name": "price", "parameters": {"count": 42}}',
        '{"name": "price", "count": 42}',
        '{"name": "price", "arguments": {}, "count": 42}',
        '{"name": "price", "arguments": 0}',
        '{"name": "price", "type": "pen"}',
        '{"name": "price", "id": {"count": 42}}',
        '{"name": "price", "arguments": {"count": 7, "count": 42}}',
        '{"name": "price", "arguments": {"count": 7}, "name": "price", "arguments": {}}',
    ]
    turns = [f"<tool_call>{body}</tool_call>" for body in bodies]
    assert Model("qwen2_5").outcomes(*turns) == ["malformed"] * len(turns)
    repeated = '<|tool_call>call:price{item:<|"|>a:b<|"|>,item:<|"|>c<|"|>}<tool_call|>'
    assert Model("gemma4").outcomes(repeated) == ["malformed"]


def test_a_call_in_other_words_of_the_same_meaning_runs():
    bodies = [
        '{"arguments":{"count":42,"item":"\\u0070en"},"name":"price"}',
        '{"type": "function", "name": "price", "arguments": {"item": "pen", "count": "42"}}',
        '{"name": "price"}',
    ]
    found = Model("qwen2_5").outcomes(*(f"<tool_call>{body}</tool_call>" for body in bodies))
    assert found == [RAN[:1], RAN[:1], ["1 of 'ink'"]]
    typed = '{"type": "function", "name": "price", "parameters": {"item": "pen", "count": "42"}}'
    assert Model("llama3_2").outcomes(typed, f"<|python_tag|>{typed}") == [RAN[:1]] * 2


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_5_nothink+trl", "lfm2_2_5+trl", "gemma4+trl"])
def test_a_text_argument_arrives_unchanged(name):
    model, items = Model(name), ["    return f(x), g(y) ", '{"a": 1, "a": 2}', "007", "é: <b>"]
    found = model.outcomes(*(model.writes({"item": item}) for item in items))
    assert found == [[f"1 of {item!r}"] for item in items]


@pytest.mark.parametrize("name", ["llama3_2", "qwen2_5"])
def test_json_is_an_answer_unless_it_is_a_call(name):
    answers = [
        '{"name": "pen", "total": 42}',
        '{"type": "pen", "count": 42}',
        '{"name": "price", "value": 42}',
        '{"name": "a model", "parameters": 42}',
        '{"price": {"count": 42}}',
        'The price is {"count": 42}',
        "I called price(count=7), so it is 42",
        '{"total": 42, "name": "price"}',
        r"So \frac{price}{count} = \price{7} = [price(7)] = 42",
    ]
    calls = [
        'I will ask.\n```json\n{"name": "price", "arguments": {"count": 42}}\n```',
        "{'name': 'price', 'parameters': {'count': 42}}",
        '{"name": "price", "count": 42}',
        '{"parameters": {"count": 42}}',
        '<function=price>{"count": 42}</function>',
        "[price(count=42)]",
        "```python\nprice(count=42)\n```",
        'Action: price\nAction Input: {"count": 42}',
        '{"tool": "price", "input": {"count": 42}}',
        '{"name": "prise", "params": {"count": 42}}',
        "<price><count>42</count></price>",
        "<parameter=count>\n42\n</parameter>",
        '{"nam: "price", "parameters" "count": 42}}',
        'price[AR{"count": 42}',
    ]
    rollouts = Model(name).plays([*answers, *calls])
    counted = [(one.conversation.malformed, one.text) for one in rollouts.completions]
    assert counted == [(0, text) for text in answers] + [(1, "No idea.")] * len(calls)


def test_a_call_after_a_thought_that_an_end_token_closes_runs():
    model = Model("gptoss+trl")
    thought = "<|channel|>analysis<|message|>It may be 42.<|end|><|start|>assistant"
    final = "<|channel|>final<|message|>"
    unknown_form = '<|channel|>commentary to=functions.x <|constrain|>json<|message|>{"n": 42}'
    turns = [model.writes(PEN), f"{final}42", f"{final}No idea.", unknown_form]
    assert model.outcomes(*(thought + turn for turn in turns)) == [RAN[:1], 1, 0, "malformed"]


@pytest.mark.parametrize(
    ("name", "start", "end"),
    [("qwen3", "<think>", "</think>"), ("mistral_medium_3_5", "[THINK]", "[/THINK]")],
)
def test_a_thought_is_no_answer_and_hides_no_call_unless_it_is_closed(name, start, end):
    model = Model(name)
    thought = f"{start}Maybe {model.writes(PEN)}"
    turns = [thought, f"{thought}{end}No idea.", f"{thought}{end}42", f"{start}42"]
    assert model.outcomes(*turns) == ["malformed", 0, 1, 0]
