import pytest
from tokenizers import processors
from transformers import AutoTokenizer

from grpo_frontier.errors import BadInput
from grpo_frontier.worker.model.shapes import byte_tokenizer

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}[/]{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
QUESTION = {"question": "2+2?", "answer": 4}
TEXT = {"prompt": "2+2=", "answer": 4}


def chat(*turns):
    return {"prompt": [{"role": role, "content": text} for role, text in turns], "answer": 4}


def tokenizer_with(template=None, frame=None):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    if frame:
        tokenizer.add_special_tokens({"bos_token": "<s>"})
        special = [("<s>", tokenizer.bos_token_id), ("<|end|>", tokenizer.eos_token_id)]
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            single=frame, special_tokens=special
        )
    return tokenizer


@pytest.fixture
def seen(load):
    def seen(row, tokenizer, **keys):
        return tokenizer.decode(load([row], tokenizer=tokenizer, **keys).prompts(0, 1)[0].ids)

    return seen


@pytest.mark.parametrize("frame", ["<s> $A", "<s> $A <|end|>"])
@pytest.mark.parametrize(
    ("template", "row", "text"),
    [
        (None, QUESTION, "<s>2+2?\n"),
        (None, TEXT, "<s>2+2="),
        (None, {"prompt": "<s>2+2=", "answer": 4}, "<s>2+2="),
        (TEMPLATE, QUESTION, "<s>[user]2+2?[/][assistant]"),
        ("{{ bos_token }}" + TEMPLATE, QUESTION, "<s>[user]2+2?[/][assistant]"),
    ],
)
def test_the_start_token_appears_once_and_no_end_token_follows(seen, frame, template, row, text):
    tokenizer = tokenizer_with(template, frame)
    assert tokenizer.pad_token is None
    assert seen(row, tokenizer) == text


@pytest.mark.parametrize(
    ("row", "keys", "text"),
    [
        (TEXT, {}, "2+2="),
        (TEXT, {"prompt_format": "chat"}, "[user]2+2=[/][assistant]"),
        (QUESTION, {"prompt_format": "text", "system_prompt": "S"}, "S\n\n2+2?"),
        (TEXT, {"system_prompt": "{{ 1 }}"}, "[system]{{ 1 }}[/][user]2+2=[/][assistant]"),
        (
            chat(("system", "old"), ("User", "q")),
            {"system_prompt": "S"},
            "[system]S[/][user]q[/][assistant]",
        ),
        (chat(("user", "q"), ("assistant", "<think>")), {}, "[user]q[/][assistant]<think>"),
        (chat(("user", [{"type": "text", "text": "q"}])), {}, "[user]q[/][assistant]"),
        (QUESTION, {"chat_template": "Q: {{ messages[-1].content }} <think>"}, "Q: 2+2? <think>"),
        (QUESTION, {"chat_template": "my.jinja"}, "é 2+2?"),
    ],
)
def test_settings_shape_the_prompt(seen, write, row, keys, text):
    write("\ufeffé {{ messages[0].content }}", "my.jinja")
    assert seen(row, tokenizer_with(TEMPLATE), **keys) == text


@pytest.mark.parametrize(
    ("template", "keys", "message"),
    [
        (None, {"chat_template": "{% for %}"}, "task.chat_template fails"),
        (None, {"chat_template": "{{ prompt }}"}, "leaves the user's message out"),
        ("{{ prompt }}", {}, "model's chat template leaves the user's message out"),
        (None, {"chat_template": "missing.jinja"}, "Cannot read task.chat_template"),
        ("{{ raise_exception('No system role') }}", {}, "fails on data.jsonl, line 1: No system"),
        ("{{ messages[-1].content }}", {"system_prompt": "S"}, "leaves out .* role 'system'"),
    ],
)
def test_a_template_that_fails_or_loses_a_message_is_refused(seen, template, keys, message):
    with pytest.raises(BadInput, match=message):
        seen(QUESTION, tokenizer_with(template), **keys)


def test_rows_of_mixed_kinds_keep_their_order_and_a_fault_its_line(load):
    rows = [chat(("user", "a")), chat(("user", "b")), TEXT, chat(("user", "c"), ("assistant", "d"))]
    tokenizer = tokenizer_with(
        "{{ raise_exception('no') if 'x' == messages[0].content }}" + TEMPLATE
    )
    assert [
        tokenizer.decode(prompt.ids) for prompt, _ in load(rows, tokenizer=tokenizer).rows()
    ] == [
        "[user]a[/][assistant]",
        "[user]b[/][assistant]",
        "2+2=",
        "[user]c[/][assistant]d",
    ]
    with pytest.raises(BadInput, match=r"fails on data\.jsonl, line 6: no"):
        load([*rows, rows[0], chat(("user", "x")), rows[0]], tokenizer=tokenizer)


@pytest.mark.real_model
def test_a_real_tokenizer_gives_the_ids_that_transformers_does(load):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    task = load(tokenizer=tokenizer)
    for prompt in [*task.held_out, *task.prompts(0, 8)]:
        expected = tokenizer.apply_chat_template(prompt.content, add_generation_prompt=True)
        assert prompt.ids == expected["input_ids"]
    assert load([TEXT], tokenizer=tokenizer).prompts(0, 1)[0].ids == tokenizer("2+2=")["input_ids"]
