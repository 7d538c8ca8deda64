"""The update on the GPU against the CPU's, under each optimizer and precision."""

import pytest
import torch

from grpo_frontier.worker.optim import make_optimizer
from grpo_frontier.worker.optim.rounding import Stochastic
from grpo_frontier.worker.optim.storage import MemoryStorage, OnHost, StreamedStorage
from grpo_frontier.worker.optim.types import Gradients
from tests.gpu.host import DEVICE, ON_DEVICE, REHEARSING, needs_bfloat16
from tests.models import accumulate, fixed_rollouts, make_trainer, quick_spec, save_tiny, weights_of
from tests.tensors import relative

pytestmark = pytest.mark.rehearsed


def first_moments(trainer):
    """After one update, a multiple of the gradient that the engine summed in float32."""
    accumulate(trainer, fixed_rollouts())
    trainer.engine.step(lr=0.0)
    moments = (trainer.engine.get_state(p, "exp_avg") for p in trainer.engine.layout)
    return torch.cat([moment.flatten().cpu() for moment in moments])


@pytest.mark.parametrize(
    ("dtype", "rounding"), [("float32", 1e-4), pytest.param("bfloat16", 0.1, marks=needs_bfloat16)]
)
def test_the_packed_update_equals_the_cpus(dtype, rounding, tmp_path, monkeypatch):
    monkeypatch.setattr("grpo_frontier.worker.model.tree_layout.BLOCK_TOKENS", 7)
    model = {"model.name": save_tiny(tmp_path / "model"), "model.dtype": dtype}
    cuda = make_trainer(tmp_path, ON_DEVICE | model | {"offload.activations": True})
    assert cuda.policy.packed
    got, expected = (first_moments(trainer) for trainer in (cuda, make_trainer(tmp_path, model)))
    assert relative(got, expected) < rounding


def weights_change(trainer, lr):
    before = weights_of(trainer)
    for rewards in (range(12), [1, 0, 0] * 4):
        accumulate(trainer, fixed_rollouts(rewards), lr=lr)
        trainer.engine.step(lr)
    return (weights_of(trainer) - before).cpu()


@pytest.mark.parametrize("rule", ["adamw", "adamw_8bit", "adafactor", "sgd"])
@pytest.mark.parametrize(
    ("changes", "rounding"),
    [
        ({}, 0.02),
        ({"offload.moments_to_host": True, "optimizer.in_backward": True}, 0.02),
        ({"offload.moments_to_disk": True}, 0.02),
        pytest.param({"model.dtype": "bfloat16"}, 0.5, marks=needs_bfloat16),
        ({"model.dtype": "float16"}, 0.2),
        ({"model.dtype": "float16", "model.master_weights": False}, 0.3),
    ],
    ids=["float32", "host-in-backward", "disk", "bfloat16", "float16", "float16-no-masters"],
)
def test_each_rule_makes_the_cpus_update(rule, changes, rounding, tmp_path):
    changes = changes | {"model.name": save_tiny(tmp_path / "model"), "optimizer.name": rule}
    lr = 0.3 if rule == "sgd" else 1e-3
    got, expected = (
        weights_change(make_trainer(tmp_path, changes | on), lr) for on in (ON_DEVICE, {})
    )
    assert relative(got, expected) < rounding


@pytest.mark.parametrize("rule", ["adamw", "adamw_8bit"])
@pytest.mark.parametrize("pins", [True, False])
def test_state_on_the_host_gives_resident_states_bits_though_the_device_lags(rule, pins):
    def trained(place):
        weights = torch.zeros(2**22, device=DEVICE)
        optimizer = make_optimizer(quick_spec({"optimizer.name": rule}))
        optimizer.attach({"w": weights}, lambda layout: place(layout, optimizer.granule))
        update = optimizer.update

        def late(*given):
            if not REHEARSING:
                torch.cuda._sleep(10**6)
            update(*given)

        optimizer.update = late
        for step in (1, 2, 3):
            gradient = (step * torch.arange(2.0**22, device=DEVICE)).sin()
            optimizer.step(Gradients({"w": gradient}, 2.0), 0.01)
        return weights

    device = torch.device(DEVICE)
    on_host = trained(lambda layout, size: StreamedStorage(layout, device, OnHost, 2, size, pins))
    assert torch.equal(on_host, trained(lambda layout, _: MemoryStorage(layout, device)))


@pytest.mark.skipif(REHEARSING, reason="needs a GPU")
def test_8bit_adam_takes_its_kernel(tmp_path):
    trainer = make_trainer(tmp_path, ON_DEVICE | {"optimizer.name": "adamw_8bit"})
    assert trainer.engine.effective["optimizer.kernel"] == "triton"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_stochastic_rounding_gives_the_cpus_weights_and_is_right_on_average(dtype):
    values = 0.02 * torch.randn(10**6, generator=torch.Generator().manual_seed(0))
    values[::2] = 1.0001

    def rounded(device):
        weights = torch.empty_like(values, dtype=dtype, device=device)
        Stochastic(0, dtype).store(weights, values.to(device, copy=True), 3, 0)
        return weights.cpu()

    assert torch.equal(rounded(DEVICE), rounded("cpu"))
    assert float(rounded(DEVICE)[::2].double().mean()) == pytest.approx(1.0001, abs=2e-5)


def test_after_a_float16_overflow_the_update_is_taken_again_at_a_lower_scale(tmp_path):
    changes = {"optimizer.name": "sgd", "train.max_grad_norm": 0, "algo.scale_rewards": "none"}
    moved = []
    for more in ({}, ON_DEVICE | {"model.dtype": "float16"}):
        trainer = make_trainer(tmp_path, changes | more | {"model.name": save_tiny(tmp_path / "m")})
        before = weights_of(trainer)
        accumulate(trainer, fixed_rollouts([1000 * (n % 3) for n in range(12)]), lr=1e-5)
        trainer.engine.step(1e-5)
        moved.append((weights_of(trainer) - before).cpu())
    assert trainer.engine.take_metrics()["update/overflows"] > 0
    assert relative(moved[1], moved[0]) < 0.05
