"""model.quantize=nf4 on bitsandbytes' CUDA kernels."""

import pytest

from tests.gpu.host import DEVICE, GPU, ON_DEVICE, needs, run
from tests.models import accumulate, fixed_rollouts, make_trainer, plain_model, save_tiny
from tests.runs import curve
from tests.sampling import GRAPHS, UNEVEN, ids_of, save_uneven
from tests.tensors import relative

pytestmark = [pytest.mark.rehearsed, needs("bitsandbytes"), needs("peft")]

QLORA = {"model.quantize": "nf4", "lora.rank": 2}


def test_a_4_bit_base_gives_the_cpus_gradient(tmp_path):
    changes = QLORA | {"model.name": save_tiny(tmp_path / "model", hidden_size=64)}
    on_cpu, on_device = make_trainer(tmp_path, changes), make_trainer(tmp_path, changes | ON_DEVICE)
    for name in on_cpu.engine.layout:  # each device draws other adapters from the seed
        weight = on_cpu.engine.get_state(name, "weight")
        on_device.engine.set_state(name, "weight", weight.to(DEVICE))
    got, expected = (accumulate(t, fixed_rollouts())[1].cpu() for t in (on_device, on_cpu))
    assert relative(got, expected) < 0.02


def test_graphs_sample_from_a_4_bit_base_what_eager_steps_do(tmp_path):
    changes = ON_DEVICE | QLORA | UNEVEN | {"model.name": save_uneven(tmp_path / "model")}
    changes |= {"rollout.top_k": 1}
    eager, graphed = (make_trainer(tmp_path, changes | GRAPHS[name]) for name in ("none", "linear"))
    assert ids_of(graphed) == ids_of(eager)


def test_a_qlora_run_trains_measures_its_rounding_and_saves(tmp_path):
    changes = GPU | QLORA | {"model.name": save_tiny(tmp_path / "model"), "train.save_model": True}
    folder = run(tmp_path / "run", changes)
    assert min(curve(folder, "grad_norm")) > 0
    assert folder.result().summary["quantize/kl"] > 0
    assert all(weight.isfinite().all() for weight in plain_model(folder.model_dir).parameters())
