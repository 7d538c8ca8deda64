"""16-bit training: loss scaling, the choice of type, and what each setting holds."""

import math

import pytest
import torch

from grpo_frontier.errors import BadInput
from grpo_frontier.records import RunFolder
from grpo_frontier.spec import ModelSpec, RunSpec
from grpo_frontier.spec.cards import Card
from grpo_frontier.spec.defaults import resolve
from grpo_frontier.worker.engines import checkpoint
from grpo_frontier.worker.measure.meters import Meters
from grpo_frontier.worker.model import mixers
from grpo_frontier.worker.model.precision import highest_precision
from grpo_frontier.worker.runtime.run_logger import RunLogger
from grpo_frontier.worker.runtime.world import World
from grpo_frontier.worker.train import Run
from tests.models import (
    accumulate,
    batch_of,
    fixed_rollouts,
    make_trainer,
    quick_spec,
    save_tiny,
    weights_of,
)
from tests.tensors import relative

PLAIN_SGD = {"optimizer.name": "sgd", "train.max_grad_norm": 0, "algo.scale_rewards": "none"}
FP16 = {"model.dtype": "float16"}
NO_MASTERS = {"model.dtype": "bfloat16", "model.master_weights": False}
EARLY = {"optimizer.in_backward": True}


def sgd_step(trainer, size, scale=None):
    """On rewards of that size, at a rate that makes up for it."""
    if scale:
        trainer.engine.set_scalars({"loss_scale": scale, "quiet_updates": 0})
    before, lr = weights_of(trainer), 0.01 / size
    update, _ = accumulate(trainer, fixed_rollouts([size * (n % 3) for n in range(12)]), lr=lr)
    norm = trainer.engine.step(lr)
    return weights_of(trainer) - before, norm, update.loss


@pytest.fixture(scope="module")
def sgd(tmp_path_factory):
    """On saved weights, since torch 2.11 draws other random ones in each type."""
    return PLAIN_SGD | {"model.name": save_tiny(tmp_path_factory.mktemp("model"))}


def test_loss_scaling_keeps_gradients_that_float16_would_flush(sgd, tmp_path):
    exact, norm, loss = sgd_step(make_trainer(tmp_path, sgd), 1e-5)
    scaled = sgd_step(make_trainer(tmp_path, sgd | FP16), 1e-5)
    unscaled = sgd_step(make_trainer(tmp_path, sgd | FP16), 1e-5, scale=1.0)
    assert relative(scaled[0], exact) < 0.01 < 0.1 < relative(unscaled[0], exact)
    assert scaled[1:] == pytest.approx((norm, loss), rel=0.01)


def test_after_an_overflow_the_update_is_taken_again_at_a_lower_scale(sgd, tmp_path):
    exact, *_ = sgd_step(make_trainer(tmp_path, sgd), 1000)
    trainer = make_trainer(tmp_path, sgd | FP16)
    assert relative(sgd_step(trainer, 1000)[0], exact) < 0.01
    metrics = trainer.engine.take_metrics()
    assert metrics["update/overflows"] > 0
    assert metrics["update/loss_scale"] == 4096 / 2 ** metrics["update/overflows"]


def test_in_the_backward_pass_an_overflow_drops_the_rest_of_the_update(tmp_path):
    trainer = make_trainer(tmp_path, PLAIN_SGD | FP16 | EARLY)
    moved, norm, _ = sgd_step(trainer, 1000)
    assert math.isfinite(norm)
    assert moved.isfinite().all()
    assert trainer.engine.take_metrics()["update/loss_scale"] == 2048


def test_the_update_probe_gets_no_gradient_that_an_overflow_dropped(tmp_path):
    trainer = make_trainer(tmp_path, PLAIN_SGD | FP16 | EARLY | {"model.name": save_tiny(tmp_path)})
    _, applied, _ = sgd_step(trainer, 1000)
    assert trainer.engine.take_metrics()["update/overflows"] == 1
    assert float(trainer.engine.sample.take_gradient().norm()) == pytest.approx(applied, rel=1e-3)


def test_the_gradient_is_probed_at_the_runs_loss_scale(tmp_path):
    spec = quick_spec(PLAIN_SGD | FP16)
    world, logger = World(torch.device("cpu")), RunLogger(RunFolder(tmp_path), writes=True)
    run = Run(spec, world, logger, Meters(world.device, lambda phase: None))
    batch = batch_of(run.trainer, fixed_rollouts([1e-4 * (n % 3) for n in range(12)]))
    assert run.probe(1, batch)["gradient/error"] < 1e-3
    run.trainer.engine.set_scalars({"loss_scale": 2.0**50, "quiet_updates": 0})
    assert "gradient/error" not in run.probe(1, batch)


def test_float16_does_not_resume_at_the_scale_of_a_type_that_has_none(tmp_path):
    engine = make_trainer(tmp_path, FP16 | EARLY).engine
    engine.set_scalars(make_trainer(tmp_path, EARLY).engine.get_scalars())
    assert engine.get_scalars()["loss_scale"] == 4096


def test_a_gradient_that_overflows_at_any_scale_is_not_applied(tmp_path):
    moved, norm, _ = sgd_step(make_trainer(tmp_path, PLAIN_SGD | FP16), 1e9, scale=4.0)
    assert not math.isfinite(norm)
    assert not moved.any()


def test_the_scale_doubles_after_fifty_quiet_updates(tmp_path):
    trainer = make_trainer(tmp_path, FP16)
    trainer.engine.set_scalars({"loss_scale": 8.0, "quiet_updates": 48})
    scales = [(trainer.engine.step(0.0), trainer.engine.take_metrics())[1] for _ in range(3)]
    assert [metrics["update/loss_scale"] for metrics in scales] == [8, 16, 16]


@pytest.mark.parametrize(
    ("capability", "masters", "dtype"),
    [
        (None, True, "float32"),
        (None, False, "bfloat16"),
        ((7, 5), True, "float16"),
        ((7, 5), False, "float16"),
        ((8, 0), True, "bfloat16"),
        ((12, 0), False, "bfloat16"),
    ],
)
def test_auto_goes_by_the_devices_capability(capability, masters, dtype):
    spec = RunSpec(ModelSpec(dtype="auto", master_weights=masters))
    assert resolve(spec, capability and Card(16, capability)).model.dtype == dtype


def test_bfloat16_on_a_t4_is_refused_naming_float16():
    with pytest.raises(BadInput, match=r"has 7\.5\. Use model\.dtype=float16"):
        resolve(RunSpec(ModelSpec(dtype="bfloat16")), Card(16, (7, 5)))


@pytest.mark.parametrize(
    ("changes", "for_each_weight", "for_the_head"),
    [
        ({}, 16, 0),
        ({"model.dtype": "bfloat16"}, 18, 0),
        ({"optimizer.name": "adamw_8bit"}, 10.125, 0),
        ({"optimizer.name": "sgd"}, 8, 0),
        ({"optimizer.name": "sgd"} | NO_MASTERS, 4, 2),
        # The head's float32 sum lies beside one other gradient, which is 0.08 of it here.
        ({"optimizer.name": "sgd"} | NO_MASTERS | EARLY, 2, 4.32),
    ],
)
def test_bytes_a_parameter_are_what_arithmetic_says(
    tmp_path, changes, for_each_weight, for_the_head
):
    name = save_tiny(tmp_path / "model", tie_word_embeddings=True)
    trainer = make_trainer(tmp_path, changes | {"model.name": name})
    accumulate(trainer, fixed_rollouts())
    trainer.engine.step(0.0)
    head_share = 300 * 32 / len(weights_of(trainer))
    assert trainer.engine.take_metrics()["memory/state_bytes_per_parameter"] == pytest.approx(
        for_each_weight + for_the_head * head_share, rel=0.002
    )


def test_a_4_bit_base_is_counted_with_its_scales(tmp_path):
    trainer = make_trainer(tmp_path, {"lora.rank": 2, "model.quantize": "nf4"})
    trainer.engine.step(0.0)
    whole = make_trainer(tmp_path).policy.model
    packed = sum(p.numel() for name, p in whole.named_parameters() if "proj" in name)
    others, adapter = whole.num_parameters() - packed, len(weights_of(trainer))
    expected = (0.5625 * packed + 4 * others + 16 * adapter) / (packed + others + adapter)
    got = trainer.engine.take_metrics()["memory/state_bytes_per_parameter"]
    assert got == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    "changes",
    [
        {"optimizer.name": "adamw_8bit", "offload.moments_to_host": True},
        {"optimizer.name": "adafactor", "offload.moments_to_disk": True} | NO_MASTERS,
        {"optimizer.name": "sgd", "train.max_grad_norm": 0.01} | NO_MASTERS | EARLY,
        {"lora.rank": 2} | NO_MASTERS | FP16,
        {"lora.rank": 2, "model.quantize": "nf4", "optimizer.name": "adamw_8bit"} | EARLY,
    ],
)
def test_a_checkpoint_holds_all_that_the_next_update_depends_on(tmp_path, changes):
    def update(trainer, rewards):
        accumulate(trainer, fixed_rollouts(rewards), lr=0.01)
        trainer.update_probe.follow(1, trainer.engine.step(0.01))
        errors = trainer.update_probe.compare(lambda p: trainer.engine.get_state(p, "weight"))
        return weights_of(trainer).tolist(), trainer.engine.get_scalars(), errors

    unbroken = make_trainer(tmp_path, changes)
    update(unbroken, range(12))
    progress, probe_state = unbroken.progress(1), unbroken.update_probe.state()
    checkpoint.save(tmp_path / "checkpoints", progress, unbroken.engine, True, probe_state)
    resumed = make_trainer(tmp_path, changes | {"resume": str(tmp_path)})
    assert update(resumed, [1, 0, 0] * 4) == update(unbroken, [1, 0, 0] * 4)


@pytest.mark.parametrize("cause", [{"train.processes": 2}, {"offload.zero_stage": 3}])
@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"optimizer.name": "adamw_8bit"}, "optimizer=adamw_8bit"),
        ({"optimizer.name": "adafactor"}, "optimizer=adafactor"),
        (EARLY, "optimizer.in_backward=true"),
        (NO_MASTERS, "model.master_weights=false"),
        (FP16, "model.dtype=float16"),
        ({"offload.moments_to_host": True}, "host"),
    ],
)
def test_what_deepspeed_cannot_do_is_refused_by_the_pairs_names(cause, changes, named):
    with pytest.raises(BadInput, match=f"{named}.*{next(iter(cause))}"):
        quick_spec(changes | cause)


@pytest.mark.parametrize(
    ("family", "more", "packed"),
    [("llama", {}, True), ("lfm2", {"layer_types": ["conv", "full_attention"]}, False)],
)
def test_large_logits_in_float16_are_not_taken_for_mixed_tokens(
    tmp_path, family, more, packed, monkeypatch
):
    monkeypatch.setattr(mixers, "install", lambda model: None)  # so that a convolution leaks
    name = save_tiny(tmp_path / "model", family, lambda m: m.lm_head.weight.mul_(100), **more)
    assert make_trainer(tmp_path, FP16 | {"model.name": name}).policy.packed == packed


@pytest.mark.parametrize(
    "allow",
    [
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    ],
    ids=["overall", "allow_tf32", "per backend"],
)
def test_highest_precision_turns_tf32_off_and_back_on_however_it_was_allowed(allow):
    def precisions():
        return [b.matmul.fp32_precision for b in (torch.backends.cuda, torch.backends.mkldnn)]

    usual = precisions()
    with highest_precision():  # which also undoes `allow`
        allow()
        allowed = precisions()
        with highest_precision():
            assert precisions() == ["ieee", "ieee"]
            assert not torch.backends.cuda.matmul.allow_tf32
        assert precisions() == allowed
        assert allowed[0] == "tf32"
    assert precisions() == usual
