"""A quantised checkpoint trains under LoRA, or is refused with the fix."""

import json
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from grpo_frontier.errors import BadInput
from grpo_frontier.worker.model.quantized import held_tensors, parameter_count
from grpo_frontier.worker.model.shapes import byte_tokenizer
from tests.models import make_trainer, plain_model, save_tiny
from tests.tensors import relative
from tests.worker.model.checks import (
    assert_same_as_plain,
    assert_scores,
    notices_of,
    plain_scores,
    save,
    scores,
    train_once,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
WIDE = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "head_dim": 16}


def save_quantized(folder, options):
    """Its name, and the float32 model that bitsandbytes expands it to."""
    name = save_tiny(folder / "plain", **WIDE)
    model = plain_model(name, quantization_config=BitsAndBytesConfig(**options))
    model.save_pretrained(folder / "quantized")
    byte_tokenizer().save_pretrained(folder / "quantized")
    expanded = plain_model(name)
    expanded.load_state_dict(model.dequantize(torch.float32).state_dict())
    return str(folder / "quantized"), expanded


def with_config(folder, quantization):
    name, file = save_tiny(folder), folder / "config.json"
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"quantization_config": quantization})
    )
    return name


@pytest.mark.parametrize(
    "options", [NF4 | {"bnb_4bit_compute_dtype": "bfloat16"}, {"load_in_8bit": True}]
)
def test_lora_has_the_gradient_of_the_expanded_model(options, tmp_path):
    name, expanded = save_quantized(tmp_path, options)
    trainer = make_trainer(tmp_path, {"model.name": name, "lora.rank": 2})
    assert trainer.policy.packed
    assert not trainer.policy.model.model.layers[0].mlp.up_proj.weight.is_floating_point()
    train_once(trainer)
    config = LoraConfig(r=2, lora_alpha=32, target_modules="all-linear")
    model = get_peft_model(expanded, config).base_model.model
    adapter = {k: v for k, v in trainer.policy.model.named_parameters() if v.requires_grad}
    assert not model.load_state_dict(adapter, strict=False).unexpected_keys
    assert_same_as_plain(trainer, model)
    assert parameter_count(trainer.policy) == model.num_parameters()
    # All that the file holds but the 4-bit layers' settings, which are text.
    file = load_file(f"{name}/model.safetensors")
    size = sum(t.nbytes for key, t in file.items() if "quant_state" not in key)
    frozen = sum(t.nbytes for t in held_tensors(trainer.policy) if not t.requires_grad)
    assert frozen == pytest.approx(size, abs=7 * 4)  # a layer's offset or format


def test_a_qlora_adapter_is_kept_exactly_and_what_is_saved_loads(tmp_path):
    name, expanded = save_quantized(tmp_path, NF4)
    config = LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    adapted = get_peft_model(expanded, config)
    config.base_model_name_or_path = name
    adapted.save_pretrained(tmp_path / "adapter")
    for start in (name, str(tmp_path / "adapter")):
        trainer = make_trainer(tmp_path, {"model.name": start, "lora.rank": 2, "algo.beta": 0.1})
        train_once(trainer)
        if start != name:
            with trainer.reference.placement.model():
                assert relative(scores(trainer, trainer.reference), plain_scores(adapted)) < 1e-5
        trained = scores(trainer)
        save(trainer, tmp_path / "saved")
        # In training mode, which changes nothing else here, bitsandbytes computes in float32.
        assert_scores(AutoModelForCausalLM.from_pretrained(tmp_path / "saved").train(), trained)


BITSANDBYTES = {"quant_method": "bitsandbytes"} | NF4


@pytest.mark.parametrize(
    ("quantization", "changes", "message"),
    [
        (BITSANDBYTES, {"lora.rank": 0}, "Add lora=r16"),
        (BITSANDBYTES, {"offload.zero_stage": 3}, "ZeRO-3 cannot shard"),
        (BITSANDBYTES, {}, "pip install bitsandbytes"),
        ({"quant_method": "gptq", "bits": 4}, {}, "Install that package"),
        ({"quant_method": "gptq", "bits": 4}, {"offload.stream_layers": True}, "cannot stream"),
        ({"quant_method": "awq", "bits": 4}, {}, "Install that package"),
        ({"bits": 4, "group_size": 64}, {}, "format that transformers does not read"),
    ],
)
def test_what_cannot_train_is_refused(quantization, changes, message, tmp_path, monkeypatch):
    name = with_config(tmp_path / "model", quantization)
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)  # as if it were not installed
    with pytest.raises(BadInput, match=message):
        make_trainer(tmp_path, {"model.name": name, "lora.rank": 2} | changes)


def test_fp8_weights_are_expanded_and_all_of_them_train(tmp_path):
    expanded = plain_model(save_tiny(tmp_path / "plain"))
    name = with_config(tmp_path / "model", {"quant_method": "fp8", "weight_block_size": [16, 16]})
    tensors = load_file(tmp_path / "model" / "model.safetensors")
    for key in [key for key in tensors if key.endswith("proj.weight")]:
        tensors[key] = (tensors[key] * 4).to(torch.float8_e4m3fn)
        tensors[f"{key}_scale_inv"] = torch.full([n // 16 for n in tensors[key].shape], 0.25)
        expanded.get_parameter(key).data = tensors[key].float() / 4
    save_file(tensors, tmp_path / "model" / "model.safetensors")
    trainer = make_trainer(tmp_path, {"model.name": name})
    assert "expanded to float32" in notices_of(tmp_path)
    assert_same_as_plain(trainer, expanded)
    train_once(trainer)
    save(trainer, tmp_path / "saved")
    assert_scores(plain_model(tmp_path / "saved"), scores(trainer))
