"""Each model family gives its own forward pass's answers, natively or by the fallback."""

import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from grpo_frontier.errors import BadInput
from grpo_frontier.records import RunFolder
from grpo_frontier.worker.model import capabilities, mixers, tree_layout
from grpo_frontier.worker.model.saving import save_model
from tests.models import (
    make_trainer,
    plain_model,
    save_tiny,
)
from tests.tensors import relative
from tests.worker.model.checks import assert_same_as_plain, plain_scores, scores, train_once


def random_head_bias(model):
    model.lm_head.bias.normal_()


EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 4}

# name: whether it can be packed, and what it adds to the usual tiny config
FAMILIES = {
    "llama": (True, {}),
    "qwen3": (True, {"tie_word_embeddings": True}),
    "mistral": (True, {"sliding_window": 5}),
    "gemma": (True, {}),
    "gemma2": (False, {"final_logit_softcapping": 3.0, "attn_logit_softcapping": 2.0}),
    "gemma3_text": (
        True,
        {
            "sliding_window": 4,
            "layer_types": ["sliding_attention", "full_attention"],
            "final_logit_softcapping": 3.0,
        },
    ),
    "gpt2": (True, {"resid_pdrop": 0.3}),
    "phi": (True, {"edit": random_head_bias}),
    "cohere": (True, {"logit_scale": 0.25}),
    "granite": (True, {"logits_scaling": 3.0}),
    "mixtral": (True, EXPERTS),
    "llama4_text": (False, EXPERTS | {"attention_chunk_size": 12, "intermediate_size_mlp": 48}),
    "lfm2": (True, {"layer_types": ["conv", "full_attention"]}),
    "mamba": (False, {"state_size": 4}),
    "bloom": (False, {}),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_its_own_forward_pass(family, tmp_path, monkeypatch):
    monkeypatch.setattr(tree_layout, "BLOCK_TOKENS", 7)  # chains and mixed blocks, in a small batch
    packed, config = FAMILIES[family]
    name = save_tiny(tmp_path / "model", family, **config)
    # Of the fixed rollouts, the short sequences share micro-batches, and the long ones are split.
    sizes = {"train.activation_checkpointing": True, "train.micro_batch_tokens": 12}
    trainer = make_trainer(tmp_path, {"model.name": name} | sizes)
    notices = RunFolder(tmp_path).result().notices
    assert trainer.policy.packed == packed, notices
    assert trainer.policy.can_split == (packed and family != "lfm2")
    assert any("transformers fallback" in notice for notice in notices) != packed
    assert_same_as_plain(trainer, plain_model(name))


@pytest.mark.parametrize(("family", "packed"), [("llama", True), ("gpt2", True), ("lfm2", False)])
def test_bfloat16_rounding_neither_hides_a_leak_nor_forbids_the_shortcut(
    family, packed, tmp_path, monkeypatch
):
    monkeypatch.setattr(mixers, "install", lambda model: None)  # so that a convolution leaks
    name = save_tiny(
        tmp_path / "model", family, **FAMILIES[family][1] | {"initializer_range": 0.02}
    )
    assert (
        make_trainer(tmp_path, {"model.name": name, "model.dtype": "bfloat16"}).policy.packed
        == packed
    )


@pytest.mark.extended
@pytest.mark.real_model
def test_the_default_model_is_packed_in_bfloat16_although_it_is_unstable_at_some_tokens(tmp_path):
    real = {"model.name": "HuggingFaceTB/SmolLM2-135M-Instruct", "model.dtype": "bfloat16"}
    assert make_trainer(tmp_path, real | {"lora.rank": 2}).policy.packed


def test_a_wrong_layout_is_refused_in_bfloat16_on_every_set_of_tokens(tmp_path, monkeypatch):
    right = tree_layout.TreeLayout.__call__
    monkeypatch.setattr(tree_layout.TreeLayout, "__call__", lambda *given: -right(*given))
    name = save_tiny(tmp_path / "model")
    assert not make_trainer(tmp_path, {"model.name": name, "model.dtype": "bfloat16"}).policy.packed
    assert "logits differ" in "".join(RunFolder(tmp_path).result().notices)


def test_a_head_with_more_layers_is_refused_by_name_and_works_with_full(tmp_path):
    name = save_tiny(tmp_path / "model", "bert", is_decoder=True)
    with pytest.raises(BadInput, match="head=full"):
        make_trainer(tmp_path, {"model.name": name})
    trainer = make_trainer(tmp_path, {"model.name": name, "head.name": "full"})
    assert_same_as_plain(trainer, plain_model(name))


LONG_ROPE = {
    "original_max_position_embeddings": 16,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1.0] * 4,
        "long_factor": [4.0] * 4,
    },
}


@pytest.mark.parametrize(
    ("family", "config", "message"),
    [
        ("bert", {}, "not causal"),
        ("phi3", LONG_ROPE, "rescales all its positions"),
        ("gpt2", {"max_position_embeddings": 30}, "has 30 positions"),
        ("llama", {"vocab_size": 200, "eos_token_id": 1}, "has 257 tokens"),
    ],
)
def test_models_that_cannot_give_the_right_answer_are_refused(family, config, message, tmp_path):
    name = save_tiny(tmp_path / "model", family, **config)
    with pytest.raises(BadInput, match=message):
        make_trainer(tmp_path, {"model.name": name, "head.name": "full"})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: (path / "model.safetensors").unlink(), "Cannot load model.name"),
        (
            lambda path: (path / "model.safetensors").write_text("not weights"),
            "Cannot load model.name",
        ),
        (lambda path: (path / "config.json").unlink(), "Cannot load model.name"),
        (lambda path: [file.unlink() for file in path.glob("tokenizer*")], "tokenizer"),
        (lambda path: path.rename(path.with_name("moved")), "is not a folder"),
    ],
)
def test_a_damaged_model_folder_gets_one_message(damage, message, tmp_path):
    name = save_tiny(tmp_path / "model")
    damage(tmp_path / "model")
    with pytest.raises(BadInput, match=message):
        make_trainer(tmp_path, {"model.name": name})


def test_a_models_own_code_runs_only_when_asked_for(tmp_path):
    folder, ran = tmp_path / "model", tmp_path / "ran"
    name = save_tiny(folder)
    (folder / "own.py").write_text(
        "import pathlib\nimport transformers\n"
        f"pathlib.Path({str(ran)!r}).touch()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    config = json.loads((folder / "config.json").read_text())
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": "own", "auto_map": classes})
    )
    with pytest.raises(BadInput, match=r"model\.trust_remote_code=true"):
        make_trainer(tmp_path, {"model.name": name})
    assert not ran.exists()
    make_trainer(tmp_path, {"model.name": name, "model.trust_remote_code": True})
    assert ran.exists()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_tied_embeddings_stay_tied_through_training_and_saving(dtype, tmp_path):
    name = save_tiny(tmp_path / "model", tie_word_embeddings=True)
    trainer = make_trainer(tmp_path, {"model.name": name, "model.dtype": dtype})
    train_once(trainer)
    save_model(trainer.policy, trainer.source, trainer.updater.spec, tmp_path / "saved")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    torch.testing.assert_close(
        loaded.state_dict(), trainer.policy.model.state_dict(), rtol=0, atol=0
    )
    assert "grpo_frontier" not in (tmp_path / "saved" / "config.json").read_text()


@pytest.mark.parametrize("targets", [[], ["q_proj", "lm_head"]])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lora_gives_pefts_gradient_and_its_reference_is_the_base(targets, tmp_path):
    name = save_tiny(tmp_path / "model", tie_word_embeddings=True)
    changes = {"model.name": name, "lora.rank": 4, "lora.targets": targets, "algo.beta": 0.1}
    trainer = make_trainer(tmp_path, changes | {"train.activation_checkpointing": True})
    train_once(trainer)  # until then the adapter is zero
    config = LoraConfig(r=4, lora_alpha=32, target_modules=targets or "all-linear")
    model = get_peft_model(plain_model(name), config).base_model.model
    model.load_state_dict(trainer.policy.model.state_dict())
    with trainer.reference.placement.model():
        assert relative(scores(trainer, trainer.reference), plain_scores(plain_model(name))) < 1e-6
    assert_same_as_plain(trainer, model)

    trained = scores(trainer)
    save_model(trainer.policy, trainer.source, trainer.updater.spec, tmp_path / "saved")
    adapted = PeftModel.from_pretrained(plain_model(name), tmp_path / "saved" / "adapter")
    for loaded in (plain_model(tmp_path / "saved"), adapted):
        assert relative(plain_scores(loaded), trained) < 1e-5


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_run_that_starts_from_an_adapter_has_it_in_its_reference(rank, tmp_path):
    name = save_tiny(tmp_path / "model", tie_word_embeddings=True)
    config = LoraConfig(r=4, target_modules=["v_proj", "lm_head"], init_lora_weights=False)
    adapted = get_peft_model(plain_model(name), config)
    adapted.save_pretrained(tmp_path / "adapter")
    changes = {"model.name": str(tmp_path / "adapter"), "lora.rank": rank, "algo.beta": 0.1}
    trainer = make_trainer(tmp_path, changes)
    assert relative(scores(trainer), plain_scores(adapted)) < 1e-5
    train_once(trainer)
    assert relative(scores(trainer), plain_scores(adapted)) > 1e-3
    with trainer.reference.placement.model():
        assert relative(scores(trainer, trainer.reference), plain_scores(adapted)) < 1e-5


def test_a_mistyped_lora_target_is_refused_with_the_real_ones(tmp_path):
    with pytest.raises(BadInput, match=r"names k_prj.*k_proj"):
        make_trainer(tmp_path, {"lora.rank": 2, "lora.targets": ["q_proj", "k_prj"]})


@pytest.mark.parametrize("check", ["_fit_transform", "check_packed"])
def test_running_out_of_memory_in_a_check_is_not_held_against_the_model(
    check, tmp_path, monkeypatch
):
    monkeypatch.setattr(capabilities, check, lambda *_: torch.empty(2**50))
    with pytest.raises(RuntimeError, match="allocate memory"):
        make_trainer(tmp_path)
