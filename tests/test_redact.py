import pytest

from grpo_frontier.spec.redact import expanded, first_secret, redact

SECRETS = {
    "openai_api_key": "sk-proj-Abc123",
    "OPENAI_APIKEY": "made-up-value",
    "MYTOKEN": "made_up_value",
    "clientSecret": "hunter22",
    "DB_PASSWORD": "<two words>",
    "judge_key": "qWeRtYuIoPaSdFgHjK",
    "SMTP_PASS": "0123-made-up-4567",
}
HARMLESS = {
    "ANSWER_KEY": "answerKey",
    "SORT_KEY": "correctAnswerKey",
    "COLUMN_KEY": "reference/final-answer_2",
    "answer_key": "3.14159265",
    "TOKENIZERS_PARALLELISM": "0123-made-up-4567",
    "max_tokens": "100000000",
    "eos_token": "end_of_turn",
    "THINK_TOKEN": "<|begin_of_thought|>",
    "stop_token": "Final Answer:",
    "secret": "the magic word",
    "OLDPWD": "/home/me/run-20260101",
    "PROXY_BYPASS": "localhost,127.0.0.1",
}


@pytest.mark.parametrize(("name", "value"), [*SECRETS.items(), *HARMLESS.items()])
def test_one_rule_finds_a_secret_in_a_function_and_in_the_environment(name, value, monkeypatch):
    assert first_secret({value: name}) == (f"the value of {name}" if name in SECRETS else None)
    monkeypatch.setenv(name, value)
    is_named_as_one = name.endswith(("_KEY", "_TOKEN")) and value != "answerKey"
    assert redact(value) == ("***" if name in SECRETS or is_named_as_one else value)


def test_credentials_are_masked_and_ordinary_text_is_not(monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "correct-horse")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "harmless-value")
    given = [
        "key correct-horse",
        "postgresql://lab:p@ss@db/x",
        "hf_" + "a" * 34,
        "/x?token=abc&b=1",
    ]
    assert redact({"a": given}) == {
        "a": ["key ***", "postgresql://lab:***@db/x", "***", "/x?token=***&b=1"]
    }
    plain = "harmless-value http://127.0.0.1:5000/a@b max_tokens=5"
    assert redact(plain) == plain


def test_a_password_that_is_a_word_is_masked_only_where_it_is_a_password(monkeypatch):
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    text = "Ask postgres at postgresql://postgres:postgres@db"
    assert redact(text) == "Ask postgres at postgresql://postgres:***@db"


def test_what_a_setting_refers_to_is_shown_as_its_reference_however_short_a_password(monkeypatch):
    for name, value in {"DBPW": "hunter2", "EXP": "exp-2026-a", "SPLIT": "train"}.items():
        monkeypatch.setenv(name, value)
    text = "${oc.env:DBPW} out/${oc.env:EXP}"
    assert redact(expanded(text + " ${oc.env:SPLIT}")) == text + " train"


def test_a_word_or_a_number_that_a_setting_refers_to_leaves_a_record_whole(monkeypatch):
    values = {"KEYWORD": "step", "DB_PASS": "train", "PIN_KEY": "2026", "TOKENIZER": "gpt2"}
    for name, value in values.items():
        monkeypatch.setenv(name, value)
        expanded(f"${{oc.env:{name}}}")
    record = {"kind": "step", "split": "train", "folder": "runs/20261231-gpt2"}
    assert redact(record) == record
