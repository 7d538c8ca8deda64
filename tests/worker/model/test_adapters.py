"""An adapter is applied whole, as PEFT applies it, or refused. Training on it gives an adapter."""

import json
import shutil

import pytest
import torch
from huggingface_hub import constants
from peft import (
    AutoPeftModelForCausalLM,
    IA3Config,
    LoraConfig,
    PeftModel,
    PrefixTuningConfig,
    get_peft_model,
)
from safetensors.torch import load_file, save_file

from grpo_frontier.errors import BadInput
from grpo_frontier.worker.model.shapes import byte_tokenizer
from tests.models import make_trainer, plain_model, save_tiny
from tests.tensors import relative
from tests.worker.model.checks import (
    assert_scores,
    save,
    save_adapter,
    scores,
    train_once,
)
from tests.worker.model.composite import save_composite, whole_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:The following alpha_pattern")


def lora(**options):
    return LoraConfig(**{"r": 2, "target_modules": ["q_proj"], "task_type": "CAUSAL_LM"} | options)


def edit_tensors(folder, edit):
    file = folder / "adapter_model.safetensors"
    save_file(edit(load_file(file)), file)


def edit_config(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def renaming(old, new):
    return lambda tensors: {key.replace(old, new): value for key, value in tensors.items()}


def start_train_and_save(folder, expected, load, **changes):
    """From folder/adapter. The saved adapter must give the trained policy under `load`."""
    trainer = make_trainer(
        folder, {"model.name": str(folder / "adapter"), "lora.rank": 3} | changes
    )
    assert relative(scores(trainer), expected) < 1e-5
    train_once(trainer)
    trained = scores(trainer)
    assert relative(trained, expected) > 1e-3
    save(trainer, folder / "saved")
    assert_scores(load(folder / "saved" / "adapter"), trained)
    return trained


TIED = {"tie_word_embeddings": True}
EXPERTS = {"model_type": "qwen3_moe", "num_experts": 3, "num_experts_per_tok": 2}

KINDS = {
    "patterns": (
        {},
        lora(target_modules="all-linear", use_rslora=True, rank_pattern={"v_proj": 5}),
    ),
    "tied ends": (TIED, lora(target_modules=["embed_tokens", "lm_head", "k_proj"])),
    "whole modules": (TIED, lora(modules_to_save=["lm_head", "mlp"])),
    "kept tied": (TIED, lora(modules_to_save=["embed_tokens"], ensure_weight_tying=True)),
    "biases": ({"attention_bias": True}, lora(bias="all")),
    "dora": ({}, lora(target_modules="all-linear", use_dora=True)),
    "nothing of low rank": (
        TIED,
        lora(target_modules="all-linear", use_dora=True, modules_to_save=["lm_head"]),
    ),
    "pissa": ({}, lora(init_lora_weights="pissa")),
    "ia3": ({}, IA3Config(task_type="CAUSAL_LM")),
    "conv1d": ({"model_type": "gpt2"}, lora(target_modules=["c_attn"])),
    "experts": (EXPERTS | {"moe_intermediate_size": 8}, lora(target_modules="all-linear")),
}


@pytest.mark.parametrize("kind", KINDS)
def test_training_on_an_adapter_gives_one_that_works_on_the_original_base(kind, tmp_path):
    shape, config = KINDS[kind]
    base = save_tiny(tmp_path / "base", num_hidden_layers=1, **shape)
    expected = save_adapter(tmp_path / "adapter", plain_model(base), config)
    trained = start_train_and_save(tmp_path, expected, AutoPeftModelForCausalLM.from_pretrained)
    assert_scores(plain_model(tmp_path / "saved"), trained)


@pytest.mark.parametrize("made_on", [whole_model, plain_model])
def test_an_adapter_of_either_class_of_a_vision_model_is_applied(made_on, tmp_path):
    base = save_composite(tmp_path / "base", "qwen3_5")
    config = lora(
        target_modules=r".*\.(qkv|layers\.1\.self_attn\.q_proj|down_proj)",
        alpha_pattern={r"^model\.layers\.1\.self_attn\.q_proj": 30},
        modules_to_save=["lm_head"],
    )
    expected = save_adapter(tmp_path / "adapter", made_on(base), config)
    trained = start_train_and_save(
        tmp_path, expected, lambda folder: PeftModel.from_pretrained(made_on(base), folder)
    )
    saved = whole_model(tmp_path / "saved")
    assert_scores(saved, trained)
    before, after = (m.model.visual.blocks[0].attn.qkv.weight for m in (whole_model(base), saved))
    assert torch.equal(before, after) == (
        made_on is plain_model
    )  # its vision tensors are not dropped either


@pytest.mark.parametrize("targets", [["LAYERS.0.self_attn.q_proj"], "^(LAYERS.*q_proj)$"])
def test_an_adapter_with_the_names_of_transformers_4_is_applied(targets, tmp_path):
    new, old = "model.language_model", "language_model.model"
    base, folder = save_composite(tmp_path / "base", "gemma3"), tmp_path / "adapter"
    options = {"target_modules": targets, "alpha_pattern": {"LAYERS.0.self_attn.q_proj": 30}}
    options["modules_to_save"] = ["LAYERS.1.mlp", "lm_head"]

    def named(start):
        return json.loads(json.dumps(options).replace("LAYERS", f"{start}.layers"))

    expected = save_adapter(folder, whole_model(base), lora(**named(new)))
    edit_config(folder, **named(old))
    edit_tensors(folder, renaming(new, old))
    edit_tensors(folder, renaming("model.lm_head", "model.language_model.lm_head"))
    edit_tensors(folder, renaming("model.vision_tower", "vision_tower.vision_model"))
    start_train_and_save(tmp_path, expected, AutoPeftModelForCausalLM.from_pretrained)

    edit_config(folder, alpha_pattern={r"^language_model\.model\..*q_proj": 30})
    with pytest.raises(BadInput, match=r"alpha_pattern .* matches no module"):
        make_trainer(tmp_path, {"model.name": str(folder)})


@pytest.fixture(scope="module")
def plain_adapter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    base = save_tiny(folder / "base")
    return folder / "adapter", save_adapter(folder / "adapter", plain_model(base), lora())


@pytest.mark.parametrize(
    "names",
    [
        ("base_model.model.", "_orig_mod.base_model.model."),
        ("base_model.model.", ""),
        (".self_attn", "._checkpoint_wrapped_module.self_attn"),
        ("model.layers", "model.language_model.layers"),
    ],
)
def test_wrappers_in_an_adapters_names_do_not_matter(names, plain_adapter, tmp_path):
    folder = shutil.copytree(plain_adapter[0], tmp_path / "adapter")
    edit_tensors(folder, renaming(*names))
    trainer = make_trainer(tmp_path, {"model.name": str(folder)})
    assert relative(scores(trainer), plain_adapter[1]) < 1e-5


KEY = "base_model.model.model.layers.1.self_attn.q_proj.lora_B.weight"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (renaming("layers.1", "layers.7"), r"layers\.7\.self_attn\.q_proj\.lora_"),
        (renaming("layers", "blocks"), r"4 of its tensors .*blocks\.0"),
        (lambda t: t | {KEY.replace("q_", "v_"): t[KEY].clone()}, r"v_proj\.lora_B\.weight"),
        (lambda t: t | {"base_model.model.score.weight": torch.ones(1, 32)}, r"score\.weight"),
        (lambda t: {key: t[key] for key in t if key != KEY}, f"has no {KEY}"),
        (lambda t: t | {KEY: torch.ones(64, 2)}, r"size mismatch .*layers\.1\.self_attn\.q_proj"),
        (lambda t: t | {KEY: t[KEY] * torch.nan}, f"{KEY} is not finite"),
        (lambda t: {}, r"has no .*layers\.0\.self_attn\.q_proj"),
    ],
)
def test_an_adapter_with_a_tensor_unmatched_is_refused_by_key(
    edit, message, plain_adapter, tmp_path
):
    folder = shutil.copytree(plain_adapter[0], tmp_path / "adapter")
    edit_tensors(folder, edit)
    with pytest.raises(BadInput, match=message):
        make_trainer(tmp_path, {"model.name": str(folder)})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target_modules": ["query"]}, "query.* not found"),
        ({"modules_to_save": ["lm_head"]}, r"has no .*lm_head\.weight"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "/gone/base"}, "/gone/base, is not a folder"),
        ({"peft_type": "NEWER"}, "upgrade PEFT"),
        ({"layer_replication": [[0, 1], [0, 1]]}, "changes what it computes"),
        ({"alora_invocation_tokens": [1]}, "cannot be applied"),
    ],
)
def test_an_adapter_whose_config_does_not_fit_is_refused(changes, message, plain_adapter, tmp_path):
    folder = shutil.copytree(plain_adapter[0], tmp_path / "adapter")
    edit_config(folder, **changes)
    with pytest.raises(BadInput, match=message):
        make_trainer(tmp_path, {"model.name": str(folder)})


def test_an_adapter_that_changes_no_weights_is_refused(tmp_path):
    config = PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    get_peft_model(plain_model(save_tiny(tmp_path / "base")), config).save_pretrained(
        tmp_path / "a"
    )
    with pytest.raises(BadInput, match="PREFIX_TUNING adds to the prompt"):
        make_trainer(tmp_path, {"model.name": str(tmp_path / "a")})


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (303, {}),
        (303, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (303, {"trainable_token_indices": [301, 302]}),
        (320, {"target_modules": ["q_proj", "embed_tokens", "lm_head"]}),
    ],
)
def test_an_adapter_brings_its_added_tokens(rows, options, tmp_path):
    base = save_tiny(tmp_path / "base", num_hidden_layers=1, **TIED)
    model, tokenizer = plain_model(base), byte_tokenizer()
    tokenizer.add_tokens([f"<new{i}>" for i in range(303 - len(tokenizer))])
    model.resize_token_embeddings(rows, mean_resizing=False)
    expected = save_adapter(tmp_path / "adapter", model, lora(**options))
    tokenizer.save_pretrained(tmp_path / "adapter")

    def load(folder):
        if rows == len(tokenizer):
            return AutoPeftModelForCausalLM.from_pretrained(folder)
        padded = plain_model(base)
        padded.resize_token_embeddings(rows)
        return PeftModel.from_pretrained(padded, folder)

    trained = start_train_and_save(tmp_path, expected, load)
    assert_scores(plain_model(tmp_path / "saved"), trained)


def test_a_hub_adapter_has_its_own_tokenizer_and_its_bases_revision(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def snapshot(repository, ref, digit):
        root = tmp_path / "hub" / f"models--me--{repository}"
        (root / "refs").mkdir(parents=True, exist_ok=True)
        (root / "refs" / ref).write_text(digit * 40)
        return root / "snapshots" / (digit * 40)

    save_tiny(snapshot("base", "main", "1"), edit=lambda model: model.lm_head.weight.neg_())
    old = save_tiny(snapshot("base", "v1", "2"))
    adapter = snapshot("adapter", "tuned", "3")
    expected = save_adapter(adapter, plain_model(old), lora())
    edit_config(adapter, base_model_name_or_path="me/base", revision="v1")
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "Tuned: {{ messages[-1].content }}"
    tokenizer.save_pretrained(adapter)

    trainer = make_trainer(tmp_path, {"model.name": "me/adapter", "model.revision": "tuned"})
    assert relative(scores(trainer), expected) < 1e-5
    assert trainer.source.tokenizer.chat_template == tokenizer.chat_template

    pinned = {"model.name": "me/base", "model.revision": "v1", "lora.rank": 2}
    trainer = make_trainer(tmp_path / "pinned", pinned)
    assert_scores(plain_model(old), scores(trainer))
    train_once(trainer)
    trained = scores(trainer)
    save(trainer, tmp_path / "saved")
    assert_scores(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "saved" / "adapter"), trained)

    for name in ("me/base", old, "tiny"):
        with pytest.raises(BadInput, match=r"model\.revision"):
            make_trainer(tmp_path / "absent", {"model.name": name, "model.revision": "v9"})
