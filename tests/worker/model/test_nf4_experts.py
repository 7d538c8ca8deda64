"""Experts in 4 bits, against a plain model whose weights are rounded here."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel

from grpo_frontier.records import RunFolder
from grpo_frontier.worker.export import export
from grpo_frontier.worker.model import nf4, quantized
from grpo_frontier.worker.model.lora import adapter_off
from tests.models import make_trainer, plain_model, save_tiny
from tests.runs import run, stored
from tests.tensors import relative, tensor_peak
from tests.worker.model.checks import (
    assert_same_as_plain,
    assert_scores,
    notices_of,
    plain_scores,
    save,
    save_adapter,
    scores,
    train_once,
)
from tests.worker.model.test_nf4 import QLORA, exact_kls, loaded, probed_kls, rounded

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# More than ten experts, whose numbers in a checkpoint do not sort as text.
FAMILIES = {
    "qwen3_moe": {"num_experts": 12, "moe_intermediate_size": 16},
    "mixtral": {"num_local_experts": 3},
    "gpt_oss": {"num_local_experts": 3},
}
BOTH_STACKS = ["q_proj", "experts.gate_up_proj", "experts.down_proj"]


def save_moe(folder, family="qwen3_moe", **shape):
    return save_tiny(folder, family, num_experts_per_tok=2, **FAMILIES[family] | shape)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_moe", {"train.activation_checkpointing": True}),
        ("mixtral", {"lora.targets": ["q_proj"]}),
        ("gpt_oss", {"lora.targets": BOTH_STACKS}),  # its stacks are transposed
    ],
)
def test_it_trains_as_the_rounded_model_and_is_saved_as_that(family, changes, tmp_path):
    name = save_moe(tmp_path / "model", family)
    trainer = make_trainer(tmp_path, QLORA | changes | {"model.name": name})
    original, base = plain_model(name), rounded(plain_model(name))
    effective = RunFolder(tmp_path).result().effective
    experts = sum(weight.numel() for weight in original.parameters() if weight.ndim == 3)
    assert effective["model.quantized_expert_parameters"] == experts
    adapter, count = effective["model.trained_parameters"], effective["model.quantized_parameters"]
    assert effective["model.parameters"] == original.num_parameters() + adapter
    held = sum(tensor.nbytes for tensor in quantized.held_tensors(trainer.policy))
    assert held == count * 0.5625 + 16 * 4 + 4 * (effective["model.parameters"] - count)
    assert "not quantised" not in notices_of(tmp_path)
    assert trainer.policy.packed == (family != "gpt_oss")  # whose attention has sinks

    train_once(trainer)
    with adapter_off(trainer.policy):
        assert_scores(base, scores(trainer))
    assert probed_kls(trainer) == pytest.approx(exact_kls(base, original), rel=1e-3)
    trained = scores(trainer)
    assert relative(trained, plain_scores(base)) > 1e-3

    save(trainer, tmp_path / "saved")
    assert scores(trainer).equal(trained)
    assert_scores(plain_model(tmp_path / "saved").train(), trained)  # float32 on every CPU
    adapted = PeftModel.from_pretrained(base, tmp_path / "saved", is_trainable=True)
    assert_same_as_plain(trainer, adapted.base_model.model)


def test_llama_4_is_saved_in_a_form_that_transformers_loads(tmp_path):
    shape = {"num_local_experts": 3, "intermediate_size_mlp": 48, "num_hidden_layers": 1}
    name = save_tiny(tmp_path / "model", "llama4_text", **shape)
    trainer = make_trainer(tmp_path, QLORA | {"model.name": name})
    train_once(trainer)
    for folder in ("best", "last"):  # saving leaves the policy as it was
        save(trainer, tmp_path / folder)
        assert_scores(plain_model(tmp_path / folder), scores(trainer))


def test_random_experts_are_those_of_the_same_seed_without_it(tmp_path):
    changes = {"model.name": save_moe(tmp_path), "model.init": "random"}
    model, origin = loaded(changes | QLORA)
    plain = loaded(changes)[0]
    with nf4.unquantized(origin.originals):
        assert_scores(model, plain_scores(plain))
    assert_scores(model, plain_scores(rounded(plain)))


@pytest.mark.parametrize("init", ["pretrained", "random"])
def test_no_phase_holds_the_experts_of_more_than_a_few_layers(init, tmp_path):
    layers, shape = 6, {"num_experts": 8, "moe_intermediate_size": 512}
    name = save_moe(tmp_path / "model", num_hidden_layers=layers, **shape)
    one_layer = 4 * 8 * 3 * 512 * 32
    changes = QLORA | {"model.name": name, "model.init": init}
    assert tensor_peak(lambda: loaded(changes)) < (layers * 0.5625 / 4 + 2) * one_layer
    trainer = make_trainer(tmp_path, changes)
    model, ids = trainer.policy.model, torch.tensor([[1, 2]])
    model.set_attn_implementation("sdpa")
    assert tensor_peak(lambda: model(ids).logits.sum().backward()) < 3 * one_layer
    assert tensor_peak(lambda: save(trainer, tmp_path / "saved")) < 2 * one_layer


def test_the_held_tensors_are_read_at_each_use(tmp_path):
    model = loaded(QLORA | {"model.name": save_moe(tmp_path)})[0]
    before = plain_scores(model)
    tensors = quantized.held_tensors(model.model.layers[0].mlp.experts)
    kept = [tensor.data for tensor in tensors]
    for tensor in tensors:
        tensor.data = torch.zeros_like(tensor)
    assert not plain_scores(model).equal(before)
    for tensor, data in zip(tensors, kept, strict=True):
        tensor.data = data.clone()
    assert plain_scores(model).equal(before)


def test_a_starting_adapter_on_the_experts_is_kept_beside_them(tmp_path):
    name = save_moe(tmp_path / "model", num_hidden_layers=1)
    config = LoraConfig(r=2, target_modules=["q_proj"], target_parameters=BOTH_STACKS[1:])
    save_adapter(tmp_path / "start", plain_model(name), config)
    started = PeftModel.from_pretrained(rounded(plain_model(name)), tmp_path / "start")
    trainer = make_trainer(tmp_path, QLORA | {"model.name": str(tmp_path / "start")})
    train_once(trainer)
    with adapter_off(trainer.policy):
        assert_scores(started, scores(trainer))
    save(trainer, tmp_path / "saved")
    assert_scores(plain_model(tmp_path / "saved").train(), scores(trainer))
    adapted = PeftModel.from_pretrained(rounded(plain_model(name)), tmp_path / "saved" / "adapter")
    assert_scores(adapted, scores(trainer))


def leave_experts_whole():
    """As release 0.1 did."""
    nf4.takes_experts = lambda spec: False


@pytest.mark.parametrize("began", [None, leave_experts_whole])
def test_a_run_is_resumed_and_exported_on_the_base_that_it_began_with(began, tmp_path):
    name = save_moe(tmp_path / "model", num_hidden_layers=1)
    changes = QLORA | {"model.name": name, "train.checkpoint_every": 1, "train.save_model": True}
    whole = run(tmp_path / "whole", changes, began)
    parts = run(tmp_path / "parts", changes | {"train.steps": 1}, began)
    run(parts.path, changes | {"resume": str(parts.path)})
    assert np.array_equal(stored(parts, "weight"), stored(whole, "weight"))
    export(parts, parts.model_dir, tmp_path / "merged", "float32")
    base = rounded(plain_model(name), experts=not began)
    expected = plain_scores(PeftModel.from_pretrained(base, whole.model_dir))
    assert_scores(plain_model(tmp_path / "merged"), expected)
