"""offload=layers, where layers are copied on a stream of their own while others compute."""

import pytest
import torch

from grpo_frontier.worker.model import slots
from grpo_frontier.worker.model.split import layers_of
from tests.gpu.host import ON_DEVICE, needs, run
from tests.models import make_trainer, plain_model, save_tiny
from tests.runs import curve
from tests.tensors import relative
from tests.worker.model.test_streaming import CHECKPOINTING, LAYERS, LORA, NF4, results_of

_CYCLES = 20_000_000  # about 10 ms, which is far longer than a tiny layer or its copy takes


@pytest.mark.rehearsed
@pytest.mark.parametrize("late", ["neither", "compute", "copy"])
@pytest.mark.parametrize(
    "more",
    [{}, pytest.param(NF4 | CHECKPOINTING, marks=needs("bitsandbytes"))],
    ids=["lora", "nf4"],
)
def test_whichever_stream_is_late_the_results_are_the_resident_models(
    late, more, tmp_path, monkeypatch
):
    """Without waits, a copy would overwrite a layer in use, or a layer would be read too soon."""
    name = save_tiny(tmp_path / "model", "qwen3", num_hidden_layers=5, head_dim=64)
    changes = ON_DEVICE | LORA | more | {"model.name": name}
    expected = results_of(make_trainer(tmp_path, changes))
    monkeypatch.setattr(slots, "_PINNED_BYTES", 4096)  # so that the pinned buffers are reused too
    trainer, pieces = make_trainer(tmp_path, changes | LAYERS), slots.Slots._pieces

    def stall(*_):
        """The current stream, which in the fetching thread is that of the copies."""
        if trainer.policy.on_cuda:
            torch.cuda._sleep(_CYCLES)

    if late == "compute":
        for layer in layers_of(trainer.policy.model):
            layer.mlp.register_forward_pre_hook(stall)
            layer.mlp.register_full_backward_pre_hook(stall)
    elif late == "copy":
        monkeypatch.setattr(slots.Slots, "_pieces", lambda *given: stall() or pieces(*given))
    got = results_of(trainer)
    assert max(relative(a.cpu(), b.cpu()) for a, b in zip(got, expected, strict=True)) < 1e-4


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 32}
    name = save_tiny(tmp_path_factory.mktemp("deep"), head_dim=64, initializer_range=0.02, **sizes)
    mib = sum(weight.nbytes for weight in plain_model(name).parameters()) / 2**20
    return {"model.name": name, "train.save_model": True} | CHECKPOINTING, mib


_PARAMS = {"offload.zero_stage": 3, "offload.optimizer_to_cpu": True, "offload.params_to_cpu": True}


@pytest.mark.parametrize(
    ("trained", "lever"),
    [
        ({"lora.rank": 4}, {"offload.stream_layers": True, "cuda_graph.name": "linear"}),
        pytest.param({}, _PARAMS | {"offload.gather_bucket_mib": 8}, marks=needs("deepspeed")),
    ],
    ids=["layers", "params"],
)
def test_a_model_trains_and_is_saved_in_half_of_its_size(trained, lever, deep, tmp_path):
    changes, mib = deep
    whole = run(tmp_path / "whole", changes | trained)
    got = run(tmp_path / "streamed", changes | trained | lever | {"budget.device_gib": mib / 2048})
    assert 0 < got.result().effective["offload.resident_layers"] < 16
    assert curve(got, "grad_norm") == pytest.approx(curve(whole, "grad_norm"), rel=1e-3)
