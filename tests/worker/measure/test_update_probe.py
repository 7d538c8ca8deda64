import pytest
import torch

from grpo_frontier.worker.measure import update_probe
from grpo_frontier.worker.measure.advice import Advisor
from tests import runs
from tests.models import accumulate, fixed_rollouts, make_trainer, quick_spec, save_tiny, weights_of

NO_MASTERS = {"model.dtype": "bfloat16", "model.master_weights": False}


def beside_adamw(trainer, lr, reference_lr):
    """The probe's metrics, and the same from every weight and torch's own AdamW."""
    start = weights_of(trainer)
    reference = torch.nn.Parameter(start.clone())
    optimizer = torch.optim.AdamW([reference], lr=reference_lr, weight_decay=0.0)
    for rewards in (range(12), [1, 0, 0] * 4, [0, 0, 0, 5] * 3):
        accumulate(trainer, fixed_rollouts(rewards))
        gradients = [p.grad.flatten().float() for p in trainer.policy.parameters()]
        reference.grad = torch.cat(gradients)
        torch.nn.utils.clip_grad_norm_([reference], trainer.spec.train.max_grad_norm)
        optimizer.step()
        trainer.update_probe.follow(1.0, trainer.engine.step(lr))
    made, meant = (weights_of(trainer) - start).double(), (reference.detach() - start).double()
    expected = {
        "update/error": float((made - meant).norm() / meant.norm()),
        "update/kept": float(made @ meant / meant.norm() ** 2),
        "update/cosine": float(torch.cosine_similarity(made, meant, 0)),
    }
    return trainer.update_probe.compare(lambda p: trainer.engine.get_state(p, "weight")), expected


@pytest.mark.parametrize(
    ("changes", "lr", "reference_lr"),
    [
        ({}, 1e-3, 1e-3),
        ({"optimizer.name": "adamw_8bit"}, 1e-3, 1e-3),
        ({"optimizer.name": "sgd"}, 0.03, 1e-5),
        (NO_MASTERS, 1e-4, 1e-4),
    ],
)
def test_the_metrics_are_those_of_their_definitions(tmp_path, changes, lr, reference_lr):
    name = save_tiny(tmp_path / "model")  # so small that the sample is all of it
    changes = changes | {"model.name": name, "train.lr": lr, "train.max_grad_norm": 0.1}
    got, expected = beside_adamw(make_trainer(tmp_path, changes), lr, reference_lr)
    assert got == pytest.approx(expected, rel=1e-3, abs=1e-4)


def test_a_sample_stands_for_all_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(update_probe, "_SAMPLE", 6000)
    trainer = make_trainer(tmp_path, {"optimizer.name": "adafactor", "train.lr": 1e-5})
    assert len(trainer.update_probe.sample.counts) < len(weights_of(trainer)) / 5
    got, expected = beside_adamw(trainer, 1e-5, 1e-5)
    assert got == pytest.approx(expected, rel=0.05)


def test_nothing_is_reported_before_the_reference_has_moved_or_without_its_state(tmp_path):
    trainer = make_trainer(tmp_path)
    probe, weights = trainer.update_probe, lambda p: trainer.engine.get_state(p, "weight")
    assert probe.compare(weights) == {}
    assert beside_adamw(trainer, 1e-3, 1e-3)[0]
    probe.restore({})
    assert probe.compare(weights) == probe.state() == {}


@pytest.mark.parametrize(("rounding", "warns"), [("nearest", True), ("stochastic", False)])
def test_a_run_says_when_its_updates_are_rounded_away(tmp_path, rounding, warns):
    changes = {"optimizer.rounding": rounding, "train.lr": 1e-6, "train.steps": 3}
    folder = runs.run(tmp_path, NO_MASTERS | changes)
    notices = folder.result().notices
    assert any("optimizer.rounding=stochastic" in notice for notice in notices) == warns
    kept = folder.result().summary["update/kept"]
    assert kept == folder.curves()[3]["update/kept"]
    assert kept < 0.1 if warns else 0.8 < kept < 1.2


@pytest.mark.parametrize(
    ("name", "lr", "said"),
    [("sgd", 1e-5, "low"), ("adamw", 0.03, "high"), ("sgd", 0.03, None), ("adafactor", 1e-3, None)],
)
def test_a_run_says_when_its_rate_is_another_optimizers(name, lr, said):
    notices = []
    Advisor(quick_spec({"optimizer.name": name, "train.lr": lr}), notices.append)
    assert [f"too {said} for {name}" in notice for notice in notices] == ([True] if said else [])
