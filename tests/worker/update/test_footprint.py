"""What an update costs a GPU: waits for the host, and the size of its micro-batches."""

import pytest
import torch

from grpo_frontier.ops import objective
from grpo_frontier.records import RunFolder
from grpo_frontier.spec import TrainSpec, sizing
from grpo_frontier.worker.model import policy, tree_layout
from grpo_frontier.worker.update import footprint
from grpo_frontier.worker.update.footprint import Footprint, free_bytes
from tests.models import (
    accumulate,
    batch_of,
    fixed_rollouts,
    gradient_of,
    make_trainer,
    plain_logps,
    plain_model,
    quick_spec,
    save_tiny,
)
from tests.operators import Syncs
from tests.tensors import relative, tensor_peak

AUTO = {"train.micro_batch_tokens": 0}


@pytest.fixture(scope="module")
def padded(tmp_path_factory):
    def nonzero_padding(model):
        model.lm_head.weight[6].normal_(std=0.2)

    folder = tmp_path_factory.mktemp("padded")
    return save_tiny(folder, edit=nonzero_padding, tie_word_embeddings=True, pad_token_id=6)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"model.dtype": "bfloat16", "lora.rank": 2},
        {"algo.ratio": "sequence"},
        {"algo.top_entropy_quantile": 0.5, "algo.entropy_coef": 0.1, "entropy.name": "topk_tail"},
        {"head.name": "sparse", "head.k": 8},
        {"head.name": "chunked", "train.activation_checkpointing": True},
        {"optimizer.in_backward": True, "optimizer.name": "sgd"},
    ],
    ids=str,
)
def test_an_update_waits_for_the_device_once(changes, padded, tmp_path, monkeypatch):
    small = {"model.name": padded, "train.micro_batch_tokens": 16, "head.chunk_tokens": 4}
    trainer = make_trainer(tmp_path, small | changes)
    batch = batch_of(trainer, fixed_rollouts())
    weights, syncs = trainer.updater.build_objective(batch), Syncs(trainer.policy.parameters())
    for module in (policy, tree_layout, objective):
        monkeypatch.setattr(module, "send", lambda tensor, _: syncs.place(tensor))
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: syncs.fetch(tensor))
    with syncs:
        trainer.updater.backward(batch, weights, 1e-3)
    assert syncs.found == ["cpu"]


def test_the_count_of_waits_sees_only_values_from_the_device():
    weight, host = torch.ones(3), torch.ones(3)
    with Syncs([weight]) as syncs:
        float(host.sum()), float((host * weight).sum()), host[weight > 0]
    assert len(syncs.found) == 2


def test_the_padding_tokens_embedding_gets_the_gradient_that_torch_gives_it(padded, tmp_path):
    rollouts, model = fixed_rollouts(), plain_model(padded)
    outcome, gradient = accumulate(make_trainer(tmp_path, {"model.name": padded}), rollouts)
    logp = torch.cat([logp for logp, _ in plain_logps(model, rollouts)])
    (-outcome.objective.advantage * logp).sum().backward()
    assert relative(gradient, gradient_of(model)) < 1e-5


def test_automatic_sizes_are_coarse_capped_and_kept_on_resuming():
    def size(fitting, longest=512, on_cuda=True, earlier=None):
        return sizing.micro_batch_tokens(TrainSpec(), longest, fitting, on_cuda, earlier)

    assert [size(n) for n in (0, 100, 2047, 2048, 3000, 10**6)] == [64, 96, 1536, 2048, 2048, 16384]
    assert (size(10**6, on_cuda=False), size(10**6, longest=10)) == (2048, 320)
    assert [size(n, earlier=2048) for n in (1000, 1900, 9000)] == [768, 2048, 2048]


@pytest.mark.parametrize(
    "changes",
    [{}, {"train.activation_checkpointing": True}, {"head.name": "full"}, {"lora.rank": 4}],
    ids=str,
)
def test_an_automatic_micro_batch_uses_much_of_the_free_memory_and_no_more(changes, tmp_path):
    free = 4 * 2**20
    work = {"train.prompts": 8, "train.group_size": 8, "rollout.max_new_tokens": 24}
    name = save_tiny(tmp_path / "model", num_hidden_layers=4)
    trainer = make_trainer(
        tmp_path, AUTO | work | {"model.name": name} | changes, free_bytes=lambda *_: free
    )
    chosen = RunFolder(tmp_path).result().effective["train.micro_batch_tokens"]
    batch, outcomes = batch_of(trainer, trainer.collector.next_batch(1)[0]), []
    weights = trainer.updater.build_objective(batch)
    peak = tensor_peak(lambda: outcomes.append(trainer.updater.backward(batch, weights, 0.0)))
    assert chosen - 48 < outcomes[0].largest_micro_batch <= chosen
    assert 0.3 * free < peak < free


@pytest.mark.parametrize("key", ["budget.host_gib", "budget.device_gib"])
def test_on_a_cpu_the_smaller_budget_bounds_the_free_memory(key):
    cpu, wide = torch.device("cpu"), {"budget.host_gib": 999.0, "budget.device_gib": 999.0}
    free = [free_bytes(cpu, quick_spec(wide | {key: gib})) for gib in (0.01, 0.26)]
    assert free[0] < 0
    assert free[1] - free[0] == pytest.approx(2**28, rel=0.05)


def test_a_kept_cache_takes_from_the_free_memory(tmp_path):
    trainer = make_trainer(tmp_path)
    held = Footprint.measure(trainer.policy, trainer.spec, 24)
    kept = quick_spec({"rollout.keep_cache": True})
    assert 0 < held.tokens_in(2**23, kept, 24) < held.tokens_in(2**23, trainer.spec, 24)


@pytest.mark.parametrize(
    ("family", "config", "changes"),
    [
        ("qwen3_moe", {"num_experts": 32, "moe_intermediate_size": 64}, {"lora.rank": 2}),
        ("bloom", {}, {}),  # its attention keeps every score
    ],
)
def test_activations_are_right_at_full_length_beside_fixed_and_quadratic_parts(
    family, config, changes, tmp_path
):
    name = save_tiny(tmp_path / "model", family, **config)
    trainer = make_trainer(tmp_path, {"model.name": name} | changes)
    per_token = Footprint.measure(trainer.policy, trainer.spec, 248).activations
    one, whole = (footprint._saved(trainer.policy, tokens)[0] for tokens in (2, 256))
    assert per_token == pytest.approx((whole - one) / 254, rel=0.05)


def test_a_run_in_which_free_memory_decides_the_number_of_updates_says_so(tmp_path):
    make_trainer(tmp_path, AUTO | {"optimizer.in_backward": True})
    assert "each micro-batch is an update" in RunFolder(tmp_path).result().notices[-1]
