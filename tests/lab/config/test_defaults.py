"""The defaults that follow other settings, and text that comes from the environment."""

import json

import pytest

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.spec import RunSpec, flatten

FILE = "task=file task.path=rows.csv"


@pytest.mark.parametrize(
    ("words", "key", "value"),
    [
        ("", "train.lr", 1e-5),
        ("lora=r16", "train.lr", 2e-4),
        ("lora.rank=4", "train.lr", 2e-4),
        ("model=qwen3_8b", "train.lr", 1e-6),
        ("model.name=Qwen/Qwen3-8B lora=r16", "train.lr", 2e-5),
        ("optimizer.name=sgd", "train.lr", 0.015),
        ("lora=r16 train.lr=0", "train.lr", 0),
        (
            "model.dtype=auto model.master_weights=false optimizer.rounding=nearest",
            "train.lr",
            1e-4,
        ),
        ("sampler=vllm", "rollout_is.level", "token"),
        ("sampler=vllm rollout_is.level=none", "rollout_is.level", "none"),
        (FILE, "rollout.max_new_tokens", 512),
        (FILE, "task.max_prompt_tokens", None),
        (FILE, "task.eval_size", 64),
        (f"{FILE} task.eval_path=test.csv", "task.eval_size", None),
        (f"{FILE} task.free_tokens=${{rollout.max_new_tokens}}", "task.free_tokens", 512),
        ("", "train.checkpoint_minutes", 10),
        ("model=qwen3_8b", "train.checkpoint_minutes", 70),
        ("model=qwen3_8b lora=r16", "train.checkpoint_minutes", 10),
    ],
)
def test_a_default_suits_the_other_settings(words, key, value):
    assert flatten(Composer.open().spec(words.split()).to_dict())[key] == value


def test_a_model_folder_or_its_adapter_gives_its_width_and_context(tmp_path):
    config = {"text_config": {"hidden_size": 5120, "max_position_embeddings": 1024}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (adapter := tmp_path / "adapter").mkdir()
    base = {"base_model_name_or_path": str(tmp_path)}
    (adapter / "adapter_config.json").write_text(json.dumps(base))
    for folder in (tmp_path, adapter):
        spec = Composer.open().spec([*FILE.split(), f"model.name={folder}"])
        assert (spec.train.lr, spec.rollout.max_new_tokens) == (1e-6, 256)


def test_the_default_run_keeps_the_name_that_it_always_had():
    assert Composer.open().spec([]).hash() == RunSpec().hash() == "44136fa355b3"


def test_a_printed_command_keeps_a_value_that_a_rule_would_otherwise_move(tmp_path):
    text = "defaults: [config, _self_]\nlora: {rank: 4}\ntrain: {lr: 1.0e-5}"
    (tmp_path / "mine.yaml").write_text(text)
    assert Composer.open(str(tmp_path / "mine.yaml")).on_base([]) == [
        "lora.rank=4",
        "train.lr=1e-05",
    ]


def test_text_from_the_environment_stays_a_reference_and_the_rest_is_resolved(monkeypatch):
    monkeypatch.setenv("WHO", "a judge, ${seed}")
    monkeypatch.setenv("STEPS", "7")
    words = [
        "task.system_prompt='${seed} \\${x} ${oc.env:WHO} ${oc.env:ABSENT,none}'",
        "task.chat_template_kwargs.who=${task.system_prompt}",
        "train.steps=${oc.decode:${oc.env:STEPS}}",
        "output_dir=runs-${oc.env:STEPS}",
    ]
    composer = Composer.open()
    spec = composer.spec(words)
    assert (spec.train.steps, spec.output_dir) == (7, "runs-7")
    assert spec.task.system_prompt == "0 ${x} ${oc.env:WHO} none"
    assert spec.with_environment().task.chat_template_kwargs == {
        "who": "0 ${x} a judge, ${seed} none"
    }
    assert composer.spec(composer.repeating(spec, [])).hash() == spec.hash()
    with pytest.raises(BadInput, match="only as part of its text"):
        composer.spec(["rollout.stop=['\\${oc.env:WHO}']"])
