"""Of a text-and-vision checkpoint only the text model trains, and all of it is saved."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from grpo_frontier.worker.engines import checkpoint
from grpo_frontier.worker.model import multimodal
from tests.models import make_trainer, plain_model
from tests.tensors import relative
from tests.worker.model.checks import (
    assert_same_as_plain,
    assert_scores,
    notices_of,
    save,
    scores,
    train_once,
)
from tests.worker.model.composite import CONFIGS, save_composite, whole_model


@pytest.mark.parametrize("family", CONFIGS)
def test_the_text_model_trains_and_the_checkpoint_is_saved_whole(family, tmp_path):
    source, saved = tmp_path / "model", tmp_path / "saved"
    name = save_composite(source, family)
    (source / "preprocessor_config.json").write_text('{"size": 8}')
    changes = {"model.name": name, "train.weight_decay": 0.1}
    trainer, plain = make_trainer(tmp_path, changes), whole_model(name)
    text = {*plain.get_decoder().parameters(), *plain.get_output_embeddings().parameters()}
    for weight in plain.parameters():
        weight.requires_grad_(weight in text)
    assert len(trainer.engine.layout) == len(text)
    assert_same_as_plain(trainer, plain)

    train_once(trainer)
    trained = scores(trainer)
    save(trainer, saved)
    assert_scores(whole_model(saved), trained)
    before, after = (load_file(folder / "model.safetensors") for folder in (source, saved))
    assert before.keys() == after.keys()
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    assert len(changed) == len(text)
    assert all("language_model" in key or "lm_head" in key for key in changed)
    assert json.loads((saved / "config.json").read_text())["architectures"] == [
        type(plain).__name__
    ]
    assert (saved / "preprocessor_config.json").read_text() == '{"size": 8}'


@pytest.mark.parametrize(
    ("family", "targets"),
    [("gemma3", ["q_proj"]), ("qwen3_5", []), ("llama4", []), ("mistral3", [])],
)
@pytest.mark.filterwarnings("error:Found (missing|unexpected) adapter keys")
def test_lora_adapts_only_the_text_model(family, targets, tmp_path):
    name = save_composite(tmp_path / "model", family)
    changes = {"model.name": name, "lora.rank": 2, "lora.targets": targets}
    trainer = make_trainer(tmp_path, changes)
    assert all(".layers." in key and "vis" not in key for key in trainer.engine.layout)
    train_once(trainer)
    trained = scores(trainer)
    save(trainer, tmp_path / "saved")
    assert_scores(whole_model(tmp_path / "saved"), trained)
    adapter = tmp_path / "saved" / "adapter"
    if family == "mistral3":  # which AutoModelForCausalLM does not load
        assert_scores(PeftModel.from_pretrained(whole_model(name), adapter), trained)
    else:
        assert_scores(AutoPeftModelForCausalLM.from_pretrained(adapter), trained)


def test_tensors_keep_the_names_that_checkpoints_know_them_by(tmp_path):
    name = save_composite(tmp_path / "model", "qwen3_5")
    known = [f"model.{key}" for key, _ in plain_model(name).named_parameters()]
    assert list(make_trainer(tmp_path, {"model.name": name}).engine.layout) == known


def test_a_checkpoint_with_state_for_the_vision_parts_still_resumes(tmp_path, monkeypatch):
    changes = {"model.name": save_composite(tmp_path / "model", "gemma3")}
    with monkeypatch.context() as earlier:
        earlier.setattr(multimodal, "other_parts", lambda model: {})
        trainer = make_trainer(tmp_path, changes)
    assert any("vision_tower" in key for key in trainer.engine.layout)
    train_once(trainer)
    checkpoint.save(tmp_path / "checkpoints", trainer.progress(1), trainer.engine, True)
    resumed = make_trainer(tmp_path, changes | {"resume": str(tmp_path)})
    assert relative(scores(resumed), scores(trainer)) == 0


def test_gemma_4_is_told_why_it_takes_the_fallback(tmp_path):
    sharing = {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    }
    name = save_composite(tmp_path / "model", "gemma4", sharing)
    trainer = make_trainer(tmp_path, {"model.name": name})
    assert "because it cuts its attention mask between layers" in notices_of(tmp_path)
    assert_scores(AutoModelForCausalLM.from_pretrained(name), scores(trainer))
