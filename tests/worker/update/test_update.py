import itertools
import math
import random
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from grpo_frontier.records import RunFolder
from grpo_frontier.worker.measure.meters import Meters
from grpo_frontier.worker.measure.step_metrics import policy_metrics, reward_metrics
from grpo_frontier.worker.model.policy import Policy
from grpo_frontier.worker.model.prefix_tree import PrefixTree
from grpo_frontier.worker.runtime.run_logger import RunLogger
from grpo_frontier.worker.runtime.world import World
from grpo_frontier.worker.train import Run
from grpo_frontier.worker.update.activations import saved_by, saved_on_host
from grpo_frontier.worker.update.batching import micro_batches
from tests.models import (
    accumulate,
    fixed_rollouts,
    gradient_of,
    make_trainer,
    plain_logps,
    plain_model,
    quick_spec,
    save_tiny,
)
from tests.tensors import relative, tensor_peak

ALGOS = {
    "dapo": {},
    "grpo": {"algo.normalize": "sequence"},
    "dr_grpo": {"algo.normalize": "constant", "algo.scale_rewards": "none"},
    "gspo": {"algo.normalize": "sequence", "algo.ratio": "sequence"},
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny(
        tmp_path_factory.mktemp("llama"), tie_word_embeddings=True, attention_dropout=0.3
    )


def test_the_default_update_is_the_textbook_policy_gradient(llama, tmp_path):
    rollouts, model = fixed_rollouts(), plain_model(llama)
    scored = plain_logps(model, rollouts, temperature=0.5)
    loss = 0
    for i, (logp, _) in enumerate(scored):
        group = [r for r in rollouts.scores.total[i // 4 * 4 :][:4] if r is not None]
        if (reward := rollouts.scores.total[i]) is not None:
            mean, deviation = sum(group) / len(group), torch.tensor(group).double().std()
            loss -= (reward - mean) / (deviation + 1e-4) * logp.sum() / rollouts.lengths.sum()
    loss.backward()

    for share in (True, False):
        changes = {"model.name": llama, "rollout.temperature": 0.5, "train.share_prefixes": share}
        trainer = make_trainer(tmp_path, changes)
        outcome, gradient = accumulate(trainer, rollouts)
        assert trainer.policy.packed == share
        assert relative(gradient, gradient_of(model)) < 1e-5
        # The flat group and the unscored sequence get no backward pass, yet stay in the metrics.
        assert outcome.trained.tolist() == [True] * 4 + [False] * 4 + [True, False, True, True]
        logp, entropy = map(torch.cat, zip(*scored, strict=True))
        assert (
            max(
                relative(outcome.batch.old.logp, logp), relative(outcome.batch.old.entropy, entropy)
            )
            < 1e-5
        )


QUICK = {"dapo": "exact", "grpo": "topk", "dr_grpo": "topk_tail", "gspo": "exact"}


@pytest.mark.parametrize(
    ("algo", "entropy"),
    [
        pytest.param(algo, entropy, marks=() if QUICK[algo] == entropy else pytest.mark.extended)
        for algo in ALGOS
        for entropy in ("exact", "topk", "topk_tail")
    ],
)
def test_no_memory_setting_changes_the_gradient(algo, entropy, tmp_path):
    rollouts = fixed_rollouts()
    changes = ALGOS[algo] | {
        "algo.beta": 0.1,
        "algo.entropy_coef": 0.05,
        "algo.top_entropy_quantile": 0.6,
        "entropy.name": entropy,
        "entropy.k": 16,
        "head.chunk_tokens": 5,
        "head.k": 20,
    }
    noise = torch.randn(2, int(rollouts.lengths.sum()), generator=torch.Generator().manual_seed(0))
    logp = accumulate(make_trainer(tmp_path, changes), rollouts)[0].batch.old.logp
    expected = {}
    for head, tokens in itertools.product(["full", "chunked", "fused", "sparse"], [1000, 24, 9]):
        levers = {
            "train.micro_batch_tokens": tokens,
            "train.activation_checkpointing": tokens == 24,
        }
        trainer = make_trainer(tmp_path, changes | levers | {"head.name": head})
        _, gradient = accumulate(trainer, rollouts, *(logp + 0.3 * noise))
        assert relative(gradient, expected.setdefault(head == "sparse", gradient)) < 1e-5
    assert 1e-3 < relative(expected[True], expected[False]) < 1


def test_dropout_is_off_so_kl_is_0_before_the_first_update(llama, tmp_path):
    changes = {"model.name": llama, "algo.beta": 0.1, "train.activation_checkpointing": True}
    trainer, rollouts = make_trainer(tmp_path, changes), fixed_rollouts()

    def kl():
        ref_logp = trainer.updater.reference_logp(trainer.reference, rollouts)
        batch = accumulate(trainer, rollouts, ref_logp)[0].batch
        return policy_metrics(trainer.updater.spec, batch)["kl"]

    assert kl() < 1e-10
    trainer.engine.step(1e-2)
    assert kl() > 1e-2


def test_the_reference_pass_takes_no_entropy(tmp_path):
    trainer = make_trainer(
        tmp_path, {"algo.beta": 0.1, "entropy.name": "topk", "head.name": "full"}
    )
    with torch.profiler.profile() as recorded:
        trainer.updater.reference_logp(trainer.reference, fixed_rollouts())
    operations = {event.name for event in recorded.events()}
    assert "aten::log_softmax" in operations
    assert "aten::exp" not in operations


def test_flat_rewards_give_a_gradient_only_with_an_entropy_bonus(tmp_path):
    rollouts = fixed_rollouts([0.35] * 12)
    outcome, gradient = accumulate(make_trainer(tmp_path), rollouts)
    assert not gradient.any()
    assert not outcome.trained.any()
    outcome, gradient = accumulate(make_trainer(tmp_path, {"algo.entropy_coef": 0.1}), rollouts)
    assert gradient.norm() > 1e-3
    assert outcome.loss == pytest.approx(-0.1 * float(outcome.batch.old.entropy.mean()), rel=1e-5)
    assert not outcome.batch.old.entropy.requires_grad


@pytest.mark.parametrize("ratio", ["token", "sequence"])
@pytest.mark.parametrize("head", ["fused", "full", "chunked", "sparse"])
def test_entropy_that_is_only_logged_changes_no_bit_of_the_gradient(head, ratio, tmp_path):
    changes = {"head.name": head, "head.k": 16, "entropy.k": 32, "algo.ratio": ratio}
    gradients = [
        accumulate(make_trainer(tmp_path, changes | {"entropy.name": name}), fixed_rollouts())[1]
        for name in ("exact", "topk", "topk_tail", "none")
    ]
    assert all(torch.equal(gradient, gradients[0]) for gradient in gradients)


@pytest.mark.parametrize("algo", ALGOS)
@pytest.mark.parametrize("gap", [200.0, -200.0])
def test_a_huge_log_prob_gap_gives_a_finite_gradient(algo, gap, tmp_path):
    trainer, rollouts = make_trainer(tmp_path, ALGOS[algo] | {"algo.beta": 0.1}), fixed_rollouts()
    other = accumulate(trainer, rollouts)[0].batch.old.logp.clone()
    other[::7] += gap
    accumulate(trainer, rollouts, other, other)
    assert 0 < trainer.engine.step(1e-3) < math.inf


@pytest.mark.parametrize("level", ["token", "sequence", "geometric"])
def test_importance_weights_scale_the_gradient_and_the_veto_drops_sequences(level, tmp_path):
    rollouts = fixed_rollouts()
    outcome, plain = accumulate(make_trainer(tmp_path), rollouts)

    def corrected(gap, **more):
        shifted = fixed_rollouts()
        for completion, logp in zip(
            shifted.completions,
            outcome.batch.old.logp.split(rollouts.lengths.tolist()),
            strict=True,
        ):
            completion.logps[:] = (
                logp - (gap / len(logp) if level == "sequence" else gap)
            ).tolist()
        return accumulate(make_trainer(tmp_path, {"rollout_is.level": level} | more), shifted)[1]

    assert relative(corrected(math.log(1.5)), 1.5 * plain) < 1e-5
    assert relative(corrected(math.log(5)), 2 * plain) < 1e-5
    assert not corrected(math.log(5), **{"rollout_is.mode": "mask"}).any()
    assert not corrected(-100).any()


def test_checkpointing_and_small_micro_batches_each_hold_less(tmp_path):
    name = save_tiny(tmp_path / "model", num_hidden_layers=8)

    def peak(changes):
        trainer = make_trainer(tmp_path, {"model.name": name, "head.chunk_tokens": 8} | changes)
        rollouts, _ = trainer.collector.collect(trainer.task.prompts(0, 3), 4, "")
        return tensor_peak(lambda: accumulate(trainer, rollouts))

    whole = peak({})
    assert peak({"train.activation_checkpointing": True}) < 0.5 * whole
    assert peak({"train.micro_batch_tokens": 40}) < 0.5 * whole


def test_offloading_activations_keeps_the_gradient_and_moves_no_weight_or_broadcast():
    weight, x = torch.nn.Parameter(torch.randn(3, 3)), torch.randn(2, 3, requires_grad=True)
    mask = torch.randn(1, 3).expand(2, 3)
    with saved_on_host(pin_memory=False):
        product = x @ weight
        masked = product * mask
    assert product.grad_fn._saved_self.data_ptr() != x.data_ptr()
    assert product.grad_fn._saved_mat2.data_ptr() == weight.data_ptr()
    assert masked.grad_fn._saved_other.stride() == mask.stride()
    masked.sum().backward()
    assert relative(weight.grad, x.T @ mask) < 1e-6


def test_values_that_are_saved_twice_move_once_each_way_unless_they_changed():
    moved, weight = [], torch.nn.Parameter(torch.randn(4, 4))

    def put_away(flat):
        copy = flat.clone()
        moved.append(len(copy))
        return lambda: moved.append(-len(copy)) or copy

    def gradient(hooks, copy):
        x = torch.arange(32.0).view(2, 4, 4)
        with hooks:
            views = x, x.view(8, 4), x.view(8, 4).T.T, x[:, :2], x[:, :2], x[:, 2:], x[1], x[1].T
            total = sum(n * (copy(view)[..., None] * weight).sum() for n, view in enumerate(views))
            total += (x.add_(1) * weight).sum()
        return torch.autograd.grad(total, weight)[0]

    assert torch.equal(
        gradient(saved_by(put_away), lambda x: x), gradient(nullcontext(), torch.clone)
    )
    assert moved == [32, 16, 16, 16, 32, -32, -16, -16, -16, -32]


def test_micro_batches_hold_every_token_once_and_keep_their_budget():
    rollouts = fixed_rollouts()
    kinds = [(True, True), (True, False), (False, False)]
    for budget, (packed, can_split) in itertools.product(range(1, 70, 3), kinds):
        batches = micro_batches(quick_spec(), rollouts, range(12), budget, packed, can_split)
        assert sorted(torch.cat([b.tokens for b in batches]).tolist()) == list(
            range(rollouts.lengths.sum())
        )
        for batch in batches:
            padded = len(batch.inputs) * max(map(len, batch.inputs))
            computed = len(PrefixTree.of(batch.inputs).tokens) if packed else padded
            tokens = max(computed, len(batch.tokens))
            assert batch.is_split == (can_split and tokens > budget)
            assert batch.size == (budget if batch.is_split else tokens)
            assert batch.size <= budget or (len(batch.inputs) == 1 and not can_split)
            assert tokens <= max(budget, 2 * max(map(len, batch.inputs)))


@pytest.mark.parametrize("share", [True, False])
def test_masked_tokens_are_attended_to_and_left_out_of_the_loss_and_metrics(share, llama, tmp_path):
    whole, stream = fixed_rollouts(range(12)), random.Random(0)
    masks = [[True] + [stream.random() < 0.5 for _ in c.ids[1:]] for c in whole.completions]
    turns = [replace(c, loss_mask=mask) for c, mask in zip(whole.completions, masks, strict=True)]
    rollouts, kept = replace(whole, completions=turns), torch.tensor([*itertools.chain(*masks)])
    assert {mask[-1] for mask in masks} == {True, False}

    model = plain_model(llama)
    logp, entropy = map(torch.cat, zip(*plain_logps(model, whole), strict=True))
    advantage = torch.tensor([-1.5, -0.5, 0.5, 1.5] * 3).repeat_interleave(whole.lengths)
    (-(advantage * logp + 0.1 * entropy)[kept].mean()).backward()

    changes = {"model.name": llama, "train.share_prefixes": share, "train.micro_batch_tokens": 30}
    trainer = make_trainer(
        tmp_path, changes | {"algo.scale_rewards": "none", "algo.entropy_coef": 0.1}
    )
    update, gradient = accumulate(trainer, rollouts)
    assert relative(gradient, gradient_of(model)) < 1e-5
    metrics = policy_metrics(trainer.updater.spec, update.batch) | reward_metrics(rollouts)
    assert metrics["entropy/mean"] == pytest.approx(entropy[kept].mean().item(), rel=1e-5)
    assert metrics["rollout_is/kl"] == pytest.approx(-5 - logp[kept].mean().item(), rel=1e-4)
    assert metrics["completion/length_mean"] == pytest.approx(kept.sum() / 12)


@pytest.mark.parametrize(
    ("changes", "passes"),
    [
        ({}, 12),  # 7 sequences with a gradient, and 5 that are only scored
        ({"train.updates_per_batch": 3}, 12 + 7 + 7),
        ({"train.mini_batches": 3}, 12 + 3),  # the first one's 4 need no scoring beforehand
        ({"algo.beta": 0.1}, 12 + 12),  # the reference's, and then every sequence has a gradient
        (
            {"rollout_is.level": "token", "rollout_is.veto": 0, "train.updates_per_batch": 2},
            12 + 7 + 7,
        ),
    ],
)
def test_a_step_runs_no_sequence_more_often_than_its_settings_need(
    changes, passes, tmp_path, monkeypatch
):
    spec = quick_spec(changes | {"probe.every": 0})
    meters = Meters(torch.device("cpu"), lambda phase: None)
    run = Run(spec, World(torch.device("cpu")), RunLogger(RunFolder(tmp_path), True), meters)
    run.trainer.collector.next_batch = lambda step: (fixed_rollouts(), {})
    seen, features = [], Policy.features
    monkeypatch.setattr(Policy, "features", lambda p, b: seen.extend(b.inputs) or features(p, b))
    metrics = run.step(1)
    assert len(seen) == passes
    assert all(map(math.isfinite, metrics.values()))  # no old log-prob is left unknown


def test_after_two_steps_only_a_probe_or_a_larger_micro_batch_empties_cudas_cache(tmp_path):
    spec = quick_spec({"train.steps": 7, "probe.every": 5, "train.save_model": False})
    cpu, emptied = torch.device("cpu"), {"rollout": [], "optimizer": []}
    meters = Meters(cpu, lambda phase: emptied.get(phase, []).append(not meters.keeps_cache))
    run = Run(spec, World(cpu), RunLogger(RunFolder(tmp_path), True), meters)
    few, many = fixed_rollouts(), fixed_rollouts(range(12))  # no group is flat in the second
    run.trainer.collector.next_batch = lambda step: (many if step in (4, 5) else few, {})
    run.run()
    steps = {name: [n for n, x in enumerate(each, 1) if x] for name, each in emptied.items()}
    assert steps == {"rollout": [1, 2, 6], "optimizer": [1, 2, 4, 6]}
    assert not meters.keeps_cache


@pytest.mark.parametrize(
    ("changes", "taken"),
    [
        ({}, ("sdpa", "flash_on_cpu")),
        ({"train.micro_batch_tokens": 16}, ("chunks", "flash_on_cpu")),
        ({"train.share_prefixes": False}, ("sdpa", "sdpa")),
    ],
)
def test_a_run_records_the_attention_kernels_that_it_took(changes, taken, tmp_path):
    spec = quick_spec(changes | {"train.steps": 1, "probe.every": 0, "train.save_model": False})
    cpu, folder = torch.device("cpu"), RunFolder(tmp_path)
    Run(spec, World(cpu), RunLogger(folder, True), Meters(cpu, lambda phase: None)).run()
    effective = folder.effective()
    assert (effective["update.attention"], effective["rollout.attention"]) == taken
