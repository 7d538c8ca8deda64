"""The work that a trace counts, against that of a whole real step. No test here reads a clock."""

import gc
import math
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from grpo_frontier.records import RunFolder
from grpo_frontier.spec.cards import Card, Rates, find_card, timed_as
from grpo_frontier.worker.measure.meters import Meters
from grpo_frontier.worker.predict import abridged_layers, card_time, cpu_time, work
from grpo_frontier.worker.predict.predictor import Predictor
from grpo_frontier.worker.predict.trace import Trace
from grpo_frontier.worker.predict.work import Operation
from grpo_frontier.worker.runtime.run_logger import RunLogger
from grpo_frontier.worker.runtime.world import World
from grpo_frontier.worker.train import Run
from tests.models import quick_spec, save_tiny

SIZES = {"task.max_prompt_tokens": 40, "rollout.max_new_tokens": 24, "train.prompts": 3}
SIZES |= {"probe.every": 0, "train.steps": 1, "train.micro_batch_tokens": 100}


class Flops(TorchDispatchMode):
    """Of every product that really runs, by phase."""

    def __init__(self):
        super().__init__()
        self.phase, self.by_phase = "", Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if name in ("matmul", "linear"):  # inference mode leaves these whole
            with self:
                return func.decompose(*args, **kwargs or {})
        output = func(*args, **kwargs or {})
        if name.rstrip("_") in ("mm", "bmm", "addmm", "_linear_pointwise"):
            inner = args["add" in name].shape[-1]
            self.by_phase[self.phase] += 2 * output.numel() * inner
        return output


@pytest.fixture(scope="module")
def predictor():
    found = Predictor(quick_spec(SIZES), None)
    found._time = lambda operations: [
        sum(2 * n * math.prod(x.sizes) for x, n in operations.items() if x.family == work.PRODUCT)
        + 1e-9
    ]
    return found


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"algo.beta": 0.1, "train.mini_batches": 3, "train.updates_per_batch": 2},
        {"train.micro_batch_tokens": 12, "rollout.max_sequences": 4},
        {"train.share_prefixes": False, "train.activation_checkpointing": True},
        {"rollout.max_new_tokens": 130, "rollout.cache_tokens": 400, "train.prompts": 2},
    ],
    ids=["default", "updates", "split", "fallback", "paused"],
)
def test_the_few_passes_that_are_traced_stand_for_a_whole_step(
    predictor, changes, tmp_path, monkeypatch
):
    monkeypatch.setattr(gc, "collect", lambda: None)
    monkeypatch.setattr(gc, "freeze", lambda: None)
    spec, cpu, flops = quick_spec(SIZES | changes), torch.device("cpu"), Flops()
    (folder := RunFolder(tmp_path)).write_spec(spec)
    meters = Meters(cpu, lambda phase: setattr(flops, "phase", phase))
    run = Run(spec, World(cpu), RunLogger(folder, writes=True), meters)
    with flops:
        run.step(1)
    summary = predictor.predict(spec).summary
    traced = {phase: summary[f"time/{phase}_s"] for phase in flops.by_phase}
    assert traced == pytest.approx(dict(flops.by_phase), rel=0.1)


@pytest.mark.parametrize(
    "changes",
    [
        {"algo.beta": 0.1, "cuda_graph.name": "linear", "train.micro_batch_tokens": 100},
        {"lora.rank": 4, "offload.stream_layers": True, "offload.resident_layers": 2},
    ],
    ids=["full", "streamed"],
)
def test_leaving_out_the_middle_layers_changes_no_peak_and_no_time(changes, tmp_path, monkeypatch):
    model = {"model.name": save_tiny(tmp_path, num_hidden_layers=7), "device": "cuda"}
    spec = quick_spec(SIZES | model | {"train.micro_batch_tokens": 24} | changes)
    predictor = Predictor(spec, find_card("L4"))
    predictor._time = lambda operations: [
        sum(n * math.prod(x.sizes) for x, n in operations.items() if x.family == kind) + 1
        for kind in (work.PRODUCT, work.ATTENTION)
    ]
    few = predictor.predict(spec)
    monkeypatch.setattr(abridged_layers, "_AT_EACH_END", 7)
    every = predictor.predict(spec)
    assert few.summary == pytest.approx(every.summary, rel=0.005)
    activations = [x.parts_by_phase["update"]["activations"] for x in (few, every)]
    assert activations[0] == pytest.approx(activations[1], rel=0.005)


def test_a_phase_takes_new_pages_as_it_grows_and_maps_each_large_tensor_again():
    trace, mib = Trace(), Counter()
    for nbytes in (2**20, 2**20, 2**26, 2**26, 2**21):
        trace.free(trace.allocate(nbytes, on_gpu=False))
    for operation, count in trace.work.by_phase[""].items():
        mib[operation.kernel] += count * operation.sizes[0] / 2**20
    assert mib == {"new": 64, "": 128}
    trace.work.phase = "optimizer"  # whose state a later step finds in place
    trace.allocate(2**24, on_gpu=False)
    assert not trace.work.by_phase["optimizer"]


def test_decoding_on_a_card_is_bound_by_reading_the_weights_and_an_update_by_arithmetic():
    card = Card(24, rates=Rates(half_tflops=100, float32_tflops=10, memory_gb_s=1000))

    def seconds(rows):
        product = Operation(work.PRODUCT, "nt", torch.bfloat16, (rows, 10**4, 10**4), True)
        return card_time.on_card(card, {product: 1000})

    assert seconds(1) == pytest.approx([0.2 / 0.9, 0.2 / 0.5], rel=1e-3)
    assert seconds(10**4) == pytest.approx([20 / 0.8, 20 / 0.4])
    assert timed_as(find_card("24GB")).name == "RTX 4090"


def test_on_a_card_graphs_save_the_hosts_time_and_offload_costs_some():
    spec = quick_spec(SIZES | {"device": "auto", "model.dtype": "auto"})
    predictor = Predictor(spec, find_card("L4"))
    plain, graphed, away = (
        predictor.predict(spec.with_values(changes)).time_ranges
        for changes in ({}, {"cuda_graph.name": "linear"}, {"offload.moments_to_host": True})
    )
    assert graphed["time/rollout_s"][1] < plain["time/rollout_s"][1] / 2
    assert away["time/optimizer_s"][1] > plain["time/optimizer_s"][1]
    assert all(fast < slow for fast, slow in plain.values())


@pytest.mark.parametrize("sizes", [(3, 700, 33), (32, 1, 960), (100, 5000, 2000)])
def test_a_kernels_time_between_the_measured_sizes_is_linear_in_each(sizes):
    def seconds(m, n, k):
        return m * n * k + 7 * n * k

    corners = cpu_time._corners(Operation(work.PRODUCT, "nt", torch.float32, sizes))
    assert sum(share * seconds(*x.sizes) for x, share in corners) == pytest.approx(seconds(*sizes))


def test_rates_are_measured_once_and_a_damaged_file_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(cpu_time, "cached_assets_path", lambda name: tmp_path)
    operations = {Operation(work.PASS, sizes=(2**10,)): 3}
    first = cpu_time.CpuRates(1).seconds(operations)
    assert cpu_time.CpuRates(1).seconds(operations) == first
    (file,) = tmp_path.iterdir()
    file.write_text("{")
    assert cpu_time.CpuRates(1).seconds(operations)[0] > 0
    assert file.read_text().endswith("}")
