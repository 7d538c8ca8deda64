"""The sampler on the real vLLM, against transformers' own forward pass."""

from dataclasses import replace

import pytest
import torch

from grpo_frontier.worker.rollout.samplers import Request
from grpo_frontier.worker.rollout.samplers.vllm import weights
from grpo_frontier.worker.rollout.samplers.vllm.sampler import StaleWeights
from tests.models import END, make_trainer, plain_model

SETTINGS = {
    "sampler.name": "vllm",
    "task.name": "arithmetic",
    "task.max_prompt_tokens": 64,
    "rollout.max_new_tokens": 24,
    "rollout.temperature": 0.7,
    "rollout.top_p": 0.9,
    "rollout.top_k": 100,
    "rollout.stop": ["a", "e", "7", "Q"],
    "rollout.max_sequences": 8,
}
REQUESTS = [Request([5 + n // 4, 6, 7], f"seed {n}", 24, n // 4) for n in range(40)]


@pytest.fixture(scope="module")
def trainer(tied, tmp_path_factory):
    return make_trainer(tmp_path_factory.mktemp("run"), SETTINGS | {"model.name": tied})


@pytest.fixture
def sampler(trainer):
    trainer.collector.sampler.sync_weights()
    return trainer.collector.sampler


def distributions(model, request, completion, temperature):
    ids = torch.tensor([request.prompt + completion.ids])
    return (model(ids).logits[0, len(request.prompt) - 1 : -1].double() / temperature).softmax(1)


def test_log_probs_have_the_temperature_and_not_the_truncation(sampler, tied):
    model, completions, kept = plain_model(tied), sampler.generate(REQUESTS), []
    for request, completion in zip(REQUESTS, completions, strict=True):
        probs = distributions(model, request, completion, 0.7)
        taken = probs.gather(1, torch.tensor(completion.ids)[:, None])
        assert completion.logps == pytest.approx(taken[:, 0].log().tolist(), abs=1e-4)
        top = probs.topk(100).values
        top = top * (top.cumsum(1) - top < 0.9 * top.sum(1, keepdim=True))
        assert (taken[:, 0] >= top.where(top > 0, 1).amin(1) * 0.999).all()
        kept += top.sum(1).tolist()
    assert sum(c.kept_mass for c in completions) == pytest.approx(sum(kept), rel=1e-3)


def test_a_completion_ends_at_its_first_stop_string_or_end_token(sampler):
    completions = sampler.generate(REQUESTS)
    ends = {END} | {sampler._stopping.tokenizer.encode(text)[0] for text in "ae7Q"}
    assert {completion.truncated for completion in completions} == {True, False}
    for completion in completions:
        assert not ends & set(completion.ids[:-1])
        assert completion.truncated == (completion.ids[-1] not in ends)
        assert len(completion.ids) == 24 or not completion.truncated


def test_each_completion_follows_from_its_own_seed(sampler):
    together = [completion.ids for completion in sampler.generate(REQUESTS)]
    assert [c.ids for c in sampler.generate(REQUESTS[::-3])] == together[::-3]
    assert len({tuple(ids) for ids in together}) > 35


def test_a_request_may_be_greedy_beside_others(sampler, tied):
    greedy = replace(REQUESTS[0], temperature=0.0)
    _, completion = sampler.generate([REQUESTS[4], greedy])
    expected = distributions(plain_model(tied), greedy, completion, 1).argmax(1)
    assert completion.ids == expected.tolist()


@pytest.mark.parametrize("skipped", ["", "layers.1.mlp.up_proj", "model.norm"])
def test_a_skipped_sync_is_caught_though_one_weight_moved_by_one_bit(
    trainer, sampler, skipped, monkeypatch
):
    weight = next(w for name, w in trainer.policy.model.named_parameters() if skipped in name)
    load = sampler._engine.load
    with monkeypatch.context() as patch:
        if skipped:  # its old value goes in place of the new one
            old = weight.detach().clone()
            stale = lambda sent: load((n, old if skipped in n else w) for n, w in sent)  # noqa: E731
        patch.setattr(sampler._engine, "load", stale if skipped else lambda sent: None)
        weight.data.view(torch.int32).view(-1)[3] += 1
        with pytest.raises(StaleWeights, match="checksum"):
            sampler.sync_weights()
    sampler.sync_weights()
    weight.data.view(torch.int32).view(-1)[3] -= 1


def test_weights_in_each_others_place_are_caught_by_their_log_probs(sampler, monkeypatch):
    plain = weights.plain_weights
    swap = {"gate_proj": "up_proj", "up_proj": "gate_proj"}

    def swapped(model):
        for name, weight in plain(model):
            yield ".".join(swap.get(part, part) for part in name.split(".")), weight

    monkeypatch.setattr(weights, "plain_weights", swapped)
    with pytest.raises(StaleWeights, match="log-probs"):
        sampler.sync_weights()
