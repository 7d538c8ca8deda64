"""model.quantize=nf4, against a rounding written here and against transformers' own loading."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import BitsAndBytesConfig, GenerationConfig
from transformers.pytorch_utils import Conv1D

from grpo_frontier.errors import BadInput
from grpo_frontier.records import RunFolder
from grpo_frontier.worker.measure.probe import probe_quantization
from grpo_frontier.worker.model import quantized
from grpo_frontier.worker.model.nf4 import unquantized
from grpo_frontier.worker.model.source import open_source
from grpo_frontier.worker.model.weight_store import WeightStore
from grpo_frontier.worker.model.weights import load_weights
from tests.models import fixed_rollouts, make_trainer, plain_model, quick_spec, save_tiny
from tests.runs import curve, run, run_two_ranks, stored
from tests.tensors import relative, tensor_peak
from tests.worker.model.checks import (
    assert_same_as_plain,
    assert_scores,
    notices_of,
    plain_scores,
    save,
    scores,
    train_once,
)
from tests.worker.model.composite import save_composite
from tests.worker.model.test_quantized import with_config

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

QLORA = {"model.quantize": "nf4", "lora.rank": 2}


def levels():
    """The format's definition: quantiles of a normal distribution, 8 above zero and 7 below."""
    tail, normal = (1 / 32 + 1 / 30) / 2, torch.distributions.Normal(0.0, 1.0)
    above, below = (normal.icdf(torch.linspace(0.5, 1 - tail, n)) for n in (9, 8))
    return torch.cat([above, -below[1:]]) / above[-1]


@torch.no_grad()
def rounded(model, experts=True):
    """Experts and each linear layer but the head, at the nearest level of each block of 64."""
    weights = [weight for weight in model.parameters() if experts and weight.ndim == 3]
    for layer in model.modules():
        if isinstance(layer, nn.Linear | Conv1D) and layer is not model.get_output_embeddings():
            weights.append(layer.weight.T if isinstance(layer, Conv1D) else layer.weight)
    for weight in weights:
        blocks = weight.reshape(-1, 64)
        scale = blocks.abs().amax(1, keepdim=True)
        nearest = ((blocks / scale)[..., None] - levels()).abs().argmin(2)
        weight.copy_((levels()[nearest] * scale).view(weight.shape))
    return model


def exact_kls(model, original):
    rollouts, kls = fixed_rollouts(), []
    for prompt, completion in zip(rollouts.prompts, rollouts.completions, strict=True):
        ids, start = torch.tensor([prompt.ids + completion.ids]), len(prompt.ids) - 1
        q, p = (m(ids).logits[0, start:-1].double().log_softmax(1) for m in (model, original))
        kls += F.kl_div(p, q, log_target=True, reduction="none").sum(1).tolist()
    return sorted(kls)


def probed_kls(trainer):
    found = probe_quantization(trainer.policy, trainer.updater.spec, fixed_rollouts(), 1)
    return sorted(found.quantize_kls)


def loaded(changes):
    spec = quick_spec(changes)
    torch.manual_seed(0)
    return load_weights(
        spec, open_source(spec.model), torch.device("cpu"), print, WeightStore(Path(), 0)
    )


def test_it_trains_as_the_rounded_model_and_what_is_saved_loads_on_either_base(tmp_path):
    name = save_tiny(tmp_path / "model", "qwen2", num_hidden_layers=1)
    GenerationConfig(eos_token_id=[256, 7]).save_pretrained(name)
    changes = QLORA | {"train.activation_checkpointing": True}
    trainer = make_trainer(tmp_path, changes | {"model.name": name})
    train_once(trainer)
    effective = RunFolder(tmp_path).result().effective
    adapter = effective["model.trained_parameters"]
    assert effective["model.parameters"] == plain_model(name).num_parameters() + adapter
    assert effective["rollout.end_ids"] == [7, 256]
    count = 2 * 32 * 32 + 2 * 16 * 32 + 3 * 48 * 32
    size = count // 2 + count // 64 * 4 + 16 * 4
    assert effective["model.quantized_parameters"] == count
    assert effective["model.bytes_per_quantized_parameter"] == round(size / count, 4) < 0.6
    held = sum(tensor.nbytes for tensor in quantized.held_tensors(trainer.policy))
    assert held == size + 4 * (effective["model.parameters"] - count)

    trained = scores(trainer)
    save(trainer, tmp_path / "saved")
    base = rounded(plain_model(name))
    adapted = PeftModel.from_pretrained(base, tmp_path / "saved", is_trainable=True)
    assert_same_as_plain(trainer, adapted.base_model.model)
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    theirs = PeftModel.from_pretrained(
        plain_model(name, quantization_config=settings), tmp_path / "saved"
    )
    assert_scores(theirs.train(), trained)  # in training mode it computes in float32 on every CPU

    adapter = str(tmp_path / "saved" / "adapter")
    again = make_trainer(tmp_path, changes | {"model.name": adapter, "algo.beta": 0.1})
    assert relative(scores(again), trained) < 1e-6
    train_once(again)
    with again.reference.placement.model():
        assert relative(scores(again, again.reference), trained) < 1e-6
    original = PeftModel.from_pretrained(plain_model(name), tmp_path / "saved")
    assert probed_kls(again) == pytest.approx(exact_kls(adapted, original), rel=1e-3)
    trained = scores(again)
    save(again, tmp_path / "both")
    assert_scores(PeftModel.from_pretrained(rounded(plain_model(name)), tmp_path / "both"), trained)


def sharded(folder):
    name = save_tiny(folder, "gpt2")
    model = plain_model(name)
    model.base_model.save_pretrained(folder, max_shard_size="50KB")  # keys without their prefix
    (folder / "model.safetensors").unlink(missing_ok=True)
    return name


def pickled(folder):
    name = save_tiny(folder, "bloom", num_hidden_layers=1)
    torch.save(plain_model(name).bfloat16().state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    return name


@pytest.mark.parametrize("saved", [sharded, pickled, lambda f: save_composite(f, "mistral3")])
def test_the_kl_is_that_of_the_rounded_model_and_measuring_changes_nothing(saved, tmp_path):
    name = saved(tmp_path / "model")
    trainer = make_trainer(tmp_path, QLORA | {"model.name": name})
    train_once(trainer)
    before, stream = scores(trainer), torch.get_rng_state()
    kls = probed_kls(trainer)
    assert scores(trainer).equal(before)
    assert torch.get_rng_state().equal(stream)
    original, other = (loaded({"model.name": name})[0] for _ in range(2))
    assert kls == pytest.approx(exact_kls(rounded(other), original), rel=1e-3)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_random_weights_are_those_of_the_same_seed_without_it(family, tmp_path):
    changes = {"model.name": save_tiny(tmp_path, family), "model.init": "random"}
    plain, stream = loaded(changes)[0], torch.get_rng_state()
    model, origin = loaded(changes | QLORA)
    assert torch.get_rng_state().equal(stream)
    names = {layer: name for name, layer in model.named_modules()}
    assert len(origin.originals) >= 8
    for layer, weight in origin.originals.items():
        assert weight.read().equal(plain.get_submodule(names[layer]).weight)
    assert_scores(model, plain_scores(rounded(plain)))


@pytest.mark.parametrize("init", ["pretrained", "random"])
def test_neither_loading_nor_the_original_holds_more_than_a_few_layers(init, tmp_path):
    wide = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 6}
    name = save_tiny(tmp_path, vocab_size=260, tie_word_embeddings=True, **wide)
    in_16_bits = 2 * plain_model(name).num_parameters()
    changes = QLORA | {"model.name": name, "model.init": init}

    def load_and_run_the_original():
        model, origin = loaded(changes)
        with torch.no_grad(), unquantized(origin.originals):
            model(torch.tensor([[1, 2]]))

    assert tensor_peak(load_and_run_the_original) < 0.7 * in_16_bits


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bits_are_widened_on_a_cpu_without_instructions_for_them(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    name = save_tiny(tmp_path / "model", "qwen2", num_hidden_layers=1)  # it has biases
    trainer = make_trainer(tmp_path, QLORA | {"model.name": name, "model.dtype": dtype})
    assert {layer.compute_dtype for layer in trainer.policy.origin.originals} == {torch.float32}
    before = scores(trainer)
    train_once(trainer)
    assert not scores(trainer).equal(before)
    expected = exact_kls(rounded(plain_model(name)), plain_model(name))
    assert sum(probed_kls(trainer)) == pytest.approx(sum(expected), rel=0.1)


def test_a_random_base_is_saved_in_4_bits_beside_its_adapter(tmp_path):
    trainer = make_trainer(tmp_path, QLORA)
    train_once(trainer)
    trained = scores(trainer)
    save(trainer, tmp_path / "saved")
    changes = QLORA | {"model.name": str(tmp_path / "saved")}
    again = make_trainer(tmp_path, changes)
    assert relative(scores(again), trained) < 1e-6
    assert "quantize/kl is not measured" in notices_of(tmp_path)
    assert not again.policy.origin.originals


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"lora.rank": 0}, "Add lora=r16"), ({"offload.zero_stage": 3}, "ZeRO-3")],
)
def test_the_spec_refuses_what_cannot_work(changes, message):
    with pytest.raises(BadInput, match=f"(?=.*model.quantize=nf4).*{message}"):
        quick_spec(QLORA | changes)


@pytest.mark.parametrize(
    ("quantization", "held"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "fp4"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "int8"),
        ({"quant_method": "fp8"}, "fp8"),
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
    ],
)
def test_another_format_is_refused_by_name(quantization, held, tmp_path):
    with pytest.raises(BadInput, match=f"already quantised as {held}"):
        loaded(QLORA | {"model.name": with_config(tmp_path, quantization)})


def test_refusals_come_before_any_weight_is_read(tmp_path, monkeypatch):
    name = save_tiny(tmp_path / "model")
    config = LoraConfig(r=2, use_dora=True)
    get_peft_model(plain_model(name), config).save_pretrained(tmp_path / "dora")
    (tmp_path / "model" / "model.safetensors").unlink()
    for changes, message in [
        ({"model.name": str(tmp_path / "dora")}, "is DoRA"),
        ({"model.name": str(tmp_path / "dora"), "model.init": "random"}, "needs its own base"),
        ({"model.name": name}, "has no model.safetensors"),
    ]:
        with pytest.raises(BadInput, match=message):
            loaded(QLORA | changes)
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)  # as if it were not installed
    with pytest.raises(BadInput, match="pip install bitsandbytes"):
        loaded(QLORA)


def test_a_missing_weight_is_named(tmp_path):
    name, file = save_tiny(tmp_path), tmp_path / "model.safetensors"
    save_file({k: v for k, v in load_file(file).items() if "1.mlp.up_proj" not in k}, file)
    with pytest.raises(BadInput, match=r"no weights for model\.layers\.1\.mlp\.up_proj"):
        loaded(QLORA | {"model.name": name})


RUN = QLORA | {"algo.beta": 0.1, "probe.every": 1, "train.checkpoint_every": 1}


def test_a_resume_is_exact_and_keeps_the_kl_which_changes_no_weight(tmp_path):
    changes = RUN | {"model.dtype": "bfloat16", "offload.moments_to_disk": True}
    whole = run(tmp_path / "whole", changes | {"probe.every": 0})
    parts = run(tmp_path / "parts", changes | {"train.steps": 1})
    kl = parts.result().summary["quantize/kl"]
    run(parts.path, changes | {"resume": str(parts.path)})
    assert np.array_equal(stored(parts, "weight"), stored(whole, "weight"))
    assert parts.result().summary["quantize/kl"] == kl > 0
    assert ["quantize/kl" in metrics for metrics in parts.curves().values()] == [True, False]
    assert "quantize/kl" not in whole.result().summary


def test_two_processes_under_zero_make_the_same_update_as_one(tmp_path):
    changes = RUN | {"train.steps": 1}
    one = run(tmp_path / "one", changes | {"cuda_graph.name": "exponential"})
    two = run_two_ranks(tmp_path / "two", changes | {"offload.zero_stage": 2})
    assert curve(two, "grad_norm") == pytest.approx(curve(one, "grad_norm"), rel=1e-4)
    assert curve(two, "quantize/kl") == pytest.approx(curve(one, "quantize/kl"), rel=1e-4)
    assert curve(one, "grad_norm")[0] > 0
