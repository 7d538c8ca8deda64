"""offload=layers, and the other settings that bring weights to the device a layer at a time."""

import time

import psutil
import pytest
import torch
from peft import LoraConfig
from transformers import modeling_utils

from grpo_frontier.errors import BadInput
from grpo_frontier.records import RunFolder
from grpo_frontier.worker.export import export
from grpo_frontier.worker.model import nf4, quantized, saving, slots, streaming
from grpo_frontier.worker.model.loading import load_policy
from grpo_frontier.worker.model.split import layers_of
from tests.models import (
    END,
    accumulate,
    fixed_rollouts,
    make_trainer,
    plain_model,
    quick_spec,
    save_tiny,
)
from tests.runs import curve, run
from tests.tensors import relative, tensor_peak
from tests.worker.model.checks import assert_scores, save, save_adapter, scores, train_once
from tests.worker.model.test_hybrids import HYBRIDS
from tests.worker.model.test_quantized import NF4 as BNB_NF4
from tests.worker.model.test_quantized import save_quantized

LAYERS = {"offload.stream_layers": True, "offload.resident_layers": 0}
LORA = {"lora.rank": 4, "algo.beta": 0.1}
NF4, CHECKPOINTING = {"model.quantize": "nf4"}, {"train.activation_checkpointing": True}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
KINDS = ["linear_attention", "full_attention"] * 3
HYBRID = HYBRIDS["qwen3_5_text"] | {"layer_types": KINDS[:5]}
CASES = {
    "tied": ("qwen3", {"tie_word_embeddings": True}, {}),
    "untied": ("llama", {"pad_token_id": 299}, {"model.dtype": "bfloat16"} | CHECKPOINTING),
    "nf4-split": ("qwen3", {}, NF4 | {"train.micro_batch_tokens": 6, "offload.activations": True}),
    "experts": ("qwen3_moe", EXPERTS, {"model.init": "random"}),
    "nf4-experts": ("qwen3_moe", EXPERTS | {"tie_word_embeddings": True}, NF4 | CHECKPOINTING),
    "embedding": ("llama", {"pad_token_id": END}, {"lora.targets": ["embed_tokens", "lm_head"]}),
    "state-space": ("mamba", {}, {"lora.targets": ["in_proj"]}),
    "hybrid": ("qwen3_5_text", HYBRID, CHECKPOINTING | {"model.dtype": "bfloat16"}),
    "fallback": ("gemma3_text", {"tie_word_embeddings": False}, {"train.share_prefixes": False}),
}


@pytest.fixture(params=["paged", "copied"])
def route(request, monkeypatch):
    """A GPU's route, in which a layer that is not fetched has another's weights, and comes late."""
    if request.param == "copied":
        fill = slots.Slots.fill
        monkeypatch.setattr(slots.Slots, "fill", lambda *given: (time.sleep(1e-3), fill(*given)))
        monkeypatch.setattr(slots, "_PINNED_BYTES", 1000)
        monkeypatch.setattr(streaming, "is_apart", lambda device: True)


def results_of(trainer):
    train_once(trainer)  # so that the policy differs from its reference
    with trainer.policy.placement.model():
        rollouts, _ = trainer.collector.next_batch(1)
    reference = trainer.updater.reference_logp(trainer.reference, rollouts)
    return rollouts.sampler_logp, reference, accumulate(trainer, rollouts, reference)[1]


@pytest.mark.parametrize("case", CASES)
def test_streamed_layers_change_no_bit_of_a_completion_or_a_gradient(case, route, tmp_path):
    family, config, changes = CASES[case]
    name = save_tiny(tmp_path / "model", family, num_hidden_layers=5, **config)
    changes = changes | LORA | {"model.name": name}
    some = {"offload.resident_layers": len(case) % 3}
    expected = results_of(make_trainer(tmp_path, changes))
    streamed = make_trainer(tmp_path, changes | LAYERS | some)
    assert all(map(torch.equal, results_of(streamed), expected))
    assert streamed.policy.origin.store.streamed_bytes > 0


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("options", [BNB_NF4, {"load_in_8bit": True}], ids=["nf4", "int8"])
def test_a_quantised_checkpoint_is_streamed_and_none_of_it_stays(options, route, tmp_path):
    changes = LORA | {"model.name": save_quantized(tmp_path, options)[0]}
    expected = results_of(make_trainer(tmp_path, changes))
    streamed = make_trainer(tmp_path, changes | LAYERS)
    assert all(map(torch.equal, results_of(streamed), expected))
    assert all(getattr(weight, "CB", None) is None for weight in streamed.policy.parameters())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("options", [{"init_lora_weights": "pissa"}, {"modules_to_save": ["mlp"]}])
def test_weights_that_a_starting_adapter_replaces_are_streamed_too(options, tmp_path):
    base, config = (
        save_tiny(tmp_path / "base"),
        LoraConfig(r=2, target_modules=["q_proj"], **options),
    )
    expected = save_adapter(tmp_path / "adapter", plain_model(base), config)
    trainer = make_trainer(tmp_path, LORA | LAYERS | {"model.name": str(tmp_path / "adapter")})
    assert relative(scores(trainer), expected) < 1e-5
    layers = trainer.policy.model.model.layers
    frozen = [w for w in layers.parameters() if w.ndim == 2 and not w.requires_grad]
    assert [*map(trainer.policy.origin.store.is_in_file, frozen)] == [True] * 14


@pytest.mark.parametrize("experts", [True, False])
def test_quantising_reserves_no_room_on_a_gpu_for_the_whole_model(experts, tmp_path, monkeypatch):
    def warm_up(model, places, quantizer):
        reserved.extend(modeling_utils.get_total_byte_count(model, places, quantizer).values())

    reserved = []
    monkeypatch.setattr(modeling_utils, "caching_allocator_warmup", warm_up)
    monkeypatch.setattr(nf4, "takes_experts", lambda spec: experts)
    make_trainer(tmp_path, LORA | NF4 | LAYERS)
    assert reserved == [0]


def test_4_bit_layers_that_wait_on_the_host_compute_in_the_devices_type(tmp_path, monkeypatch):
    monkeypatch.setattr(quantized, "needs_widening", lambda tensor: tensor.is_cpu)
    changes = LORA | NF4 | LAYERS | {"model.dtype": "bfloat16"}
    model = make_trainer(tmp_path, changes).policy.origin.whole
    layer = model.model.layers[0].mlp.up_proj.base_layer
    assert layer.compute_dtype == torch.float32
    layer.compute_dtype = torch.bfloat16
    quantized.prepare_layers(model, "tiny", torch.device("meta"))
    assert layer.compute_dtype == torch.bfloat16


def test_an_offloaded_reference_is_streamed_where_it_does_not_fit(route, tmp_path):
    changes = {"model.name": save_tiny(tmp_path / "model", num_hidden_layers=4), "algo.beta": 0.1}
    offloaded = changes | {"offload.reference": True}
    whole = make_trainer(tmp_path, offloaded)
    tight = make_trainer(tmp_path, offloaded, free_bytes=lambda *_: 0)
    assert (whole.streams, tight.streams) == (False, True)
    expected = results_of(make_trainer(tmp_path, changes))
    assert all(all(map(torch.equal, results_of(each), expected)) for each in (whole, tight))


def test_an_offloaded_reference_does_not_slow_a_gpus_sampler(tmp_path):
    def as_on_a_gpu(*given):
        policy = load_policy(*given)
        policy.on_cuda = True
        return policy

    changes = {"algo.beta": 0.1, "offload.reference": True, "rollout.max_new_tokens": 32}
    trainer = make_trainer(tmp_path, changes, policy=as_on_a_gpu)
    mlp = trainer.policy.model.model.layers[0].mlp
    assert mlp.gate_proj.weight.data_ptr() + mlp.gate_proj.weight.nbytes == (
        mlp.up_proj.weight.data_ptr()
    )
    assert trainer.collector.sampler.steps_ahead > 0


WIDE = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 16, "vocab_size": 2048}
LAYER_MIB, HEAD_MIB = 6.19, 4


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    name = save_tiny(tmp_path_factory.mktemp("wide"), initializer_range=0.02, **WIDE)
    return {"model.name": name, "lora.rank": 1, "lora.targets": ["q_proj"], "probe.every": 0}


def test_no_phase_holds_more_than_a_few_layers(wide, tmp_path, monkeypatch):
    def watch(*_):
        maps = psutil.Process().memory_maps(grouped=False)
        seen.append(sum(each.rss for each in maps if each.path.startswith(str(tmp_path))) / 2**20)

    seen, made, write = [], [], modeling_utils.safe_save_file
    loading = tensor_peak(lambda: made.append(make_trainer(tmp_path, wide | LAYERS)))
    assert loading / 2**20 < 3 * LAYER_MIB
    trainer, store = made[0], made[0].policy.origin.store
    part = list(layers_of(trainer.policy.model))[5].mlp
    part.register_forward_hook(watch)
    part.register_full_backward_hook(watch)
    before = store.streamed_bytes
    accumulate(trainer, fixed_rollouts(rewards=range(12)))
    assert len(seen) == 2
    # The last two layers are still there for the backward pass.
    assert (store.streamed_bytes - before) / 2**20 / LAYER_MIB == pytest.approx(16 + 14, abs=0.1)

    monkeypatch.setattr(saving, "SHARD_BYTES", 2**23)
    monkeypatch.setattr(modeling_utils, "safe_save_file", lambda *a, **k: (write(*a, **k), watch()))
    with trainer.policy.placement.weights():
        saving.save_model(trainer.policy, trainer.source, trainer.spec, tmp_path / "model")
    assert len(seen) > 10
    assert LAYER_MIB / 2 < min(seen) <= max(seen) < HEAD_MIB + 5 * LAYER_MIB  # pages come in 2 MiB


def test_experts_are_saved_without_a_copy_of_them_all(tmp_path, monkeypatch):
    sizes = EXPERTS | {"num_hidden_layers": 8, "moe_intermediate_size": 512}
    name, stack_bytes = save_tiny(tmp_path / "model", "qwen3_moe", **sizes), 4 * 1024 * 32 * 4
    trainer = make_trainer(tmp_path, LORA | LAYERS | {"model.name": name})
    train_once(trainer)
    monkeypatch.setattr(saving, "SHARD_BYTES", stack_bytes)
    with trainer.policy.placement.weights():
        assert tensor_peak(lambda: save(trainer, tmp_path / "saved")) < 3 * stack_bytes
    assert_scores(plain_model(tmp_path / "saved"), scores(trainer))


def test_as_many_layers_stay_as_the_free_memory_holds(wide, tmp_path):
    def resident(mib):
        changes = wide | {"offload.stream_layers": True, "head.chunk_tokens": 64} | CHECKPOINTING
        make_trainer(tmp_path, changes, free_bytes=lambda *_: int(mib * 2**20))
        return RunFolder(tmp_path).effective()["offload.resident_layers"]

    assert 0 < resident(60) == resident(60 + 3 * LAYER_MIB) - 3 < 11


@pytest.mark.parametrize("more", [{}, NF4 | {"model.dtype": "bfloat16"}], ids=["merged", "nf4"])
def test_a_streamed_run_saves_and_exports_the_resident_ones_model(more, tmp_path):
    name = save_tiny(tmp_path / "model", num_hidden_layers=3, head_dim=16, intermediate_size=64)
    changes = more | {"model.name": name, "lora.rank": 4, "train.save_model": True}
    whole, streamed = run(tmp_path / "a", changes), run(tmp_path / "b", changes | LAYERS)
    assert min(curve(streamed, "offload/streamed_mib")) > 0 < min(curve(streamed, "offload/wait_s"))
    saved = []
    for folder in (whole, streamed):
        export(folder, folder.model_dir, folder.path / "plain", "float32")
        files = sorted(folder.path.rglob("*.safetensors"))
        saved.append({(f.relative_to(folder.path), f.read_bytes()) for f in files})
    assert len(saved[0]) >= 3
    assert saved[0] == saved[1]


def test_weights_that_change_during_a_run_end_it_with_a_checkpoint(tmp_path):
    name = save_tiny(tmp_path / "model")
    reward = tmp_path / "reward.py"
    reward.write_text(
        "import os\n"
        "def spoil(completions, trainer_state, **_):\n"
        "    if trainer_state.global_step:\n"
        f"        os.truncate({name + '/model.safetensors'!r}, 0)\n"
        "    return [float(len(c)) for c in completions]\n"
    )
    task = {
        "task.name": "arithmetic",
        "task.max_prompt_tokens": 64,
        "task.rewards": [f"{reward}:spoil"],
    }
    changes = {"model.name": name, "lora.rank": 4, "probe.every": 0, "train.save_model": True}
    folder = run(tmp_path / "run", changes | task | LAYERS, status="crashed")
    assert "model.safetensors has changed or vanished" in folder.result().message
    assert [path.name for path in folder.checkpoints_dir.iterdir()] == ["step-1"]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"lora.rank": 0}, "Add lora=r16"),
        ({"train.processes": 2}, "one process"),
        ({"sampler.name": "vllm"}, "whole model on the device"),
    ],
)
def test_what_cannot_stream_is_refused_before_loading(changes, cause):
    with pytest.raises(BadInput, match=cause):
        quick_spec(LORA | LAYERS | changes)
