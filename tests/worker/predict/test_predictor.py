"""The trace against the real trainer's tensors, and against figures measured on an A100."""

import gc

import psutil
import pytest
import torch

from benchmarks import a100
from grpo_frontier.lab.predict.client import Predictor as FreshPredictor
from grpo_frontier.records import RunFolder
from grpo_frontier.spec.cards import find_card
from grpo_frontier.spec.prediction import (
    CACHE,
    GRADIENTS,
    GRAPHS,
    HOST_PEAK,
    PEAK,
    RUNTIME,
    SLACK,
    STATE,
    WEIGHTS,
)
from grpo_frontier.worker.measure.meters import Meters
from grpo_frontier.worker.model import shapes, varlen
from grpo_frontier.worker.model.attention import attend
from grpo_frontier.worker.predict.fake_tensors import GPU, FakeTensors
from grpo_frontier.worker.predict.predictor import Predictor
from grpo_frontier.worker.predict.trace import Kind, Trace
from grpo_frontier.worker.runtime.run_logger import RunLogger
from grpo_frontier.worker.runtime.world import World
from grpo_frontier.worker.train import Run
from tests.models import plain_model, quick_spec, save_tiny
from tests.tensors import tensor_peak

SIZES = {"task.max_prompt_tokens": 96, "train.prompts": 2, "probe.every": 0, "train.steps": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    shape = {"hidden_size": 256, "intermediate_size": 1024, "head_dim": 64, "vocab_size": 8192}
    return save_tiny(tmp_path_factory.mktemp("model"), initializer_range=0.02, **shape)


@pytest.fixture(autouse=True)
def without_full_collections(monkeypatch):
    """They are most of a tiny run's time."""
    monkeypatch.setattr(gc, "collect", lambda: None)
    monkeypatch.setattr(gc, "freeze", lambda: None)


@pytest.fixture(scope="module")
def on_cpu(model):
    return Predictor(quick_spec(SIZES | {"model.name": model}), None)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"optimizer.name": "sgd", "head.name": "full", "algo.beta": 0.1},
        {"lora.rank": 16, "train.activation_checkpointing": True, "train.share_prefixes": False},
        {"train.micro_batch_tokens": 32, "offload.activations": True, "lora.rank": 16},
    ],
    ids=["default", "reference", "fallback", "split"],
)
def test_the_trace_holds_what_the_trainer_does(on_cpu, model, tmp_path, changes):
    assert_traced(on_cpu, quick_spec(SIZES | {"model.name": model} | changes), tmp_path)


def test_small_tensors_that_come_back_from_a_file_hold_no_stray_values():
    changes = {"train.micro_batch_tokens": 24, "offload.activations": True, "head.name": "full"}
    spec = quick_spec(changes)
    assert Predictor(spec, None).predict(spec).host_by_phase["update"] > 0


def test_the_trace_of_a_split_pass_holds_it_too_without_the_middle_layers(tmp_path):
    shape = {"hidden_size": 128, "intermediate_size": 512, "head_dim": 32, "num_hidden_layers": 7}
    changes = {"model.name": save_tiny(tmp_path / "model", **shape), "lora.rank": 16}
    spec = quick_spec(SIZES | changes | {"train.micro_batch_tokens": 48, "train.prompts": 1})
    assert_traced(Predictor(spec, None), spec, tmp_path / "run")


@pytest.mark.parametrize(("card", "streams"), [(None, False), (None, True), ("L4", True)])
def test_merging_an_adapter_on_the_host_is_predicted_without_writing_the_weights(
    model, card, streams
):
    changes = {"model.name": model, "device": "auto", "lora.rank": 2, "train.save_model": True}
    spec = quick_spec(SIZES | changes | {"offload.stream_layers": streams})
    predictor, written = Predictor(spec, card and find_card(card)), psutil.Process().io_counters
    before = written().write_chars
    assert predictor.predict(spec).host_by_phase["save"] > 0
    assert written().write_chars - before < 2**21  # the adapted weights have 7.5 MiB


def test_a_tied_heads_gradient_is_copied_as_often_as_the_trainer_copies_it(tmp_path):
    shape = {"hidden_size": 256, "vocab_size": 16384, "tie_word_embeddings": True}
    small = {"model.name": save_tiny(tmp_path / "model", **shape), "rollout.max_new_tokens": 2}
    spec = quick_spec(SIZES | small | {"optimizer.name": "sgd", "model.init": "random"})
    predictor, narrow = (
        Predictor(spec, None),
        {"model.dtype": "bfloat16", "model.master_weights": False},
    )
    for number, changes in enumerate(({"head.name": "full"}, narrow)):
        assert_traced(predictor, spec.with_values(changes), tmp_path / str(number))


def assert_traced(predictor, spec, tmp_path):
    prediction, cpu = predictor.predict(spec), torch.device("cpu")
    folder = RunFolder(tmp_path)
    folder.write_spec(spec)
    parts = (spec, World(cpu), RunLogger(folder, writes=True), Meters(cpu, lambda _: None))
    tensors = prediction.summary[PEAK] - prediction.parts[RUNTIME] - prediction.parts[SLACK]
    assert tensors == pytest.approx(tensor_peak(lambda: Run(*parts).run()) / 2**20, rel=0.02)


def test_a_gpus_parts_are_those_that_arithmetic_gives(model):
    """A float32 trace comes first, and must leave nothing behind."""
    gpu = {"model.dtype": "auto", "cuda_graph.name": "linear", "device": "auto"}
    spec = quick_spec(SIZES | {"model.name": model} | gpu)
    predictor = Predictor(spec, find_card("T4"))
    predictor.predict(quick_spec(SIZES | {"model.name": model, "device": "auto"}))
    prediction = predictor.predict(spec)
    mega = plain_model(model).num_parameters() / 2**20
    parts = prediction.parts_by_phase["optimizer"]
    cache = (8 * 7 + 2 * 96) * 2 * 2 * (2 * 64) * 2 / 2**20  # tokens, layers, K and V, width, bytes
    assert prediction.effective["model.dtype"] == "float16"
    assert (parts[WEIGHTS], parts[GRADIENTS]) == pytest.approx((2 * mega, 4 * mega), rel=0.01)
    assert (parts[STATE] >= 12 * mega, parts[GRAPHS] > 0) == (True, True)
    assert parts[CACHE] == pytest.approx(cache, rel=0.15)
    assert sum(prediction.parts.values()) == pytest.approx(prediction.summary[PEAK])
    assert prediction.summary[PEAK] > prediction.summary["memory/allocated_peak_mib"]


def test_attention_of_variable_length_is_traced_only_if_torch_has_its_arguments(model, monkeypatch):
    spec = quick_spec(SIZES | {"model.name": model, "model.dtype": "auto", "device": "auto"})

    def as_in_torch_2_11(*tensors, return_aux=None, scale=None, window_size=(-1, -1)):
        raise AssertionError("a real run would not call it")

    monkeypatch.setattr(varlen, "kernel", lambda: as_in_torch_2_11)
    prediction = Predictor(spec, find_card("L4")).predict(spec)
    assert prediction.effective["model.dtype"] == "bfloat16"
    assert prediction.summary[PEAK] > 0


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("is_varlen", [False, True])
def test_attentions_backward_pass_takes_the_scratch_that_flash_does(is_varlen, deterministic):
    fakes, options = FakeTensors(Trace()), {"device": GPU, "dtype": torch.bfloat16}
    fakes.deterministic = deterministic
    with fakes:
        states = [torch.empty(1000, n, 80, **options).requires_grad_() for n in (16, 4, 4)]
        if is_varlen:
            offsets = torch.empty(3, dtype=torch.int32, device=GPU)
            output = varlen.kernel()(*states, offsets, offsets, 500, 500, enable_gqa=True)
        else:
            output = attend(*(x.transpose(0, 1)[None] for x in states), None, None)
        output.backward(torch.empty_like(output))
    sizes = [block.nbytes for kind, block in fakes.trace.events if kind is Kind.ALLOCATE]
    rows, copies = (1000 + 2 * 128, 6) if is_varlen else (1024, 12)
    sums = [4 * rows * 16, 4 * rows * 16 * 96 * (copies if deterministic else 1)]
    assert sizes[sizes.index(sums[1]) - 1 :][:4] == [*sums, *[2 * 1000 * 16 * 80] * 2]


def test_a_reference_is_on_the_gpu_or_on_the_host_and_only_a_local_host_is_a_limit(model):
    spec = quick_spec(SIZES | {"model.name": model, "device": "auto", "algo.beta": 0.1})
    predictor = Predictor(spec, find_card("L4"), is_here=True)
    resident, away = (
        predictor.predict(spec.with_values({"offload.reference": x})) for x in (False, True)
    )
    mib = 4 * plain_model(model).num_parameters() / 2**20
    weights = [prediction.parts_by_phase["update"][WEIGHTS] for prediction in (resident, away)]
    assert weights == pytest.approx([2 * mib, mib], rel=0.01)
    assert away.limits[HOST_PEAK] == pytest.approx(psutil.virtual_memory().total / 2**20)


@pytest.mark.parametrize("recomputes", [False, True])
def test_offloaded_activations_are_sized_for_the_host_too(model, recomputes):
    changes = {"model.name": model, "device": "auto", "train.micro_batch_tokens": 0}
    changes |= {"offload.activations": True, "train.activation_checkpointing": recomputes}
    spec = quick_spec(SIZES | changes | {"rollout.max_new_tokens": 256, "train.save_model": False})
    predictor = Predictor(spec, find_card("L4"))
    unbounded = predictor.predict(spec)
    load, update = (unbounded.host_by_phase[phase] for phase in ("optimizer", "update"))
    bounded = predictor.predict(
        spec.with_values({"budget.host_gib": (load + update) / 2048 - 1 / 32})
    )
    key = "train.micro_batch_tokens"
    assert 64 < bounded.effective[key] < unbounded.effective[key] / 4
    assert bounded.host_by_phase["update"] - load < (update - load) / 4


def test_experts_are_predicted_in_4_bits_at_a_width_that_does_not_narrow_evenly(tmp_path):
    shape = {"hidden_size": 360, "num_attention_heads": 8, "intermediate_size": 256}  # 45 a head
    name = save_tiny(tmp_path / "model", "gpt_oss", num_local_experts=4, **shape)
    qlora = {"model.name": name, "lora.rank": 2, "model.quantize": "nf4"}
    spec = quick_spec(SIZES | qlora | {"rollout.max_new_tokens": 2})
    assert_traced(Predictor(spec, None), spec, tmp_path / "run")


@pytest.mark.parametrize(("case", "size", "measured"), a100.MEASURED)
def test_the_tracer_gives_the_peaks_measured_on_an_a100(case, size, measured):
    assert a100.allocated_peak_mib(case, size) == pytest.approx(measured, abs=0.01)


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("Qwen/Qwen3-4B", 4_022_468_096),
        ("Qwen/Qwen3-8B", 8_190_735_360),
        ("Qwen/Qwen3-14B", 14_768_307_200),
        ("Qwen/Qwen3-32B", 32_762_123_264),
        ("Qwen/Qwen3-30B-A3B", 30_532_122_624),
    ],
)
def test_built_in_shapes_have_the_published_number_of_parameters(name, published):
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        built = AutoModelForCausalLM.from_config(shapes.built_in_config(name))
    assert built.num_parameters() == published


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{"train.processes": 2}, {"offload.zero_stage": 3}])
def test_a_run_under_deepspeed_peaks_where_it_is_predicted_to(tmp_path, changes):
    from benchmarks.harness import run_worker

    shape = {"hidden_size": 1024, "intermediate_size": 4096, "head_dim": 64, "vocab_size": 16384}
    name = save_tiny(tmp_path / "model", initializer_range=0.02, **shape)
    spec = quick_spec(SIZES | {"model.name": name, "train.steps": 3} | changes)
    with FreshPredictor() as predict:
        predicted = predict(spec).summary[PEAK]
    measured = run_worker(spec, tmp_path / "run").result().summary[PEAK]
    assert 0.97 < predicted / measured < 1.08
