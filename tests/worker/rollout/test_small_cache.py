"""A cache that is smaller than the batch at full length, and one that keeps only a window."""

import random

import pytest
import torch

from grpo_frontier.errors import BadInput
from grpo_frontier.spec import sizing
from grpo_frontier.worker.types import Prompt
from tests.models import END, make_trainer, plain_logps, plain_model, quick_spec, save_tiny
from tests.sampling import GRAPHS, Tracer
from tests.tensors import tensor_peak

NEW, LONGEST_PROMPT = 30, 12
SIZES = {"task.max_prompt_tokens": LONGEST_PROMPT, "rollout.max_new_tokens": NEW}
LEAST = LONGEST_PROMPT + NEW - 1


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    """So that short sequences outgrow their slots, and are prefilled in several chunks."""
    monkeypatch.setattr(sizing, "SHORTEST_SLOT", 2)
    monkeypatch.setattr(sizing, "prefill_chunk", lambda on_cuda: 7)
    monkeypatch.setattr(sizing, "prefill_tokens", lambda *_: 7)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """One of its layers has a sliding window, and a completion ends after about 14 tokens."""
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
    folder, ends = tmp_path_factory.mktemp("model"), [*range(100, 120), END]
    return save_tiny(folder, "qwen3", eos_token_id=ends, use_sliding_window=True, **layers)


@pytest.fixture
def collector_for(model, tmp_path):
    def make(changes):
        collector = make_trainer(tmp_path, SIZES | {"model.name": model} | changes).collector
        collector.sampler._stopping._fixed_length = False
        return collector

    return make


def sample(collector, group_size=4, seed=0):
    stream = random.Random(seed)
    lengths = [LONGEST_PROMPT, *(stream.randint(1, LONGEST_PROMPT) for _ in range(4))]
    prompts = [Prompt([stream.randint(1, 3) for _ in range(n)], "", {"draw": 0}) for n in lengths]
    return collector.collect(prompts, group_size, str(seed))


def ids_of(rollouts):
    return [completion.ids for completion in rollouts.completions]


@pytest.mark.parametrize("seed", range(6))
def test_completions_are_the_models_own_whatever_the_caches_size(seed, collector_for, model):
    stream = random.Random(seed)
    base = {"rollout.top_k": 2} if seed % 2 else {}  # then requests share a row for a while
    size = [4, 4, 1, 3, 2, 4][seed]
    changes = GRAPHS[stream.choice(list(GRAPHS))] | {
        "rollout.cache_tokens": LEAST + [0, 70, 40, 10, 25, 5][seed],
        "rollout.max_sequences": [0, 0, 0, 2, 5, 3][seed],
    }
    collector = collector_for(base | changes)
    collector.sampler.steps_ahead = [3, 3, 0][seed % 3]  # as on a GPU, or on a CPU
    rollouts, metrics = sample(collector, size, seed)
    assert ids_of(rollouts) == ids_of(sample(collector_for(base), size, seed)[0])
    with torch.no_grad():
        expected = torch.cat([logp for logp, _ in plain_logps(plain_model(model), rollouts)])
    torch.testing.assert_close(rollouts.sampler_logp, expected.float(), atol=1e-4, rtol=0)
    assert metrics["rollout/recomputed_tokens"] > 0


@pytest.mark.parametrize(
    "lossy", [{"rollout.cache_dtype": "float8"}, {"rollout.window": 9}], ids=str
)
def test_a_lossy_cache_loses_the_same_whatever_its_size(lossy, collector_for):
    whole, _ = sample(collector_for(lossy))
    collector = collector_for(lossy | {"rollout.cache_tokens": LEAST + 5})
    collector.sampler.steps_ahead = 3
    small, metrics = sample(collector)
    assert metrics["rollout/recomputed_tokens"] > 0
    assert ids_of(small) == ids_of(whole) != ids_of(sample(collector_for({}))[0])


def test_frozen_graphs_follow_rows_that_are_paused_and_moved(collector_for):
    graphs = {"cuda_graph.name": "linear", "cuda_graph.sizes": [12], "cuda_graph.count": 1}
    collector, tracer = collector_for(graphs | {"rollout.cache_tokens": 2 * LEAST}), Tracer()
    collector.sampler.new_capture = lambda: tracer
    rollouts, metrics = sample(collector)
    assert ids_of(rollouts) == ids_of(sample(collector_for({}))[0])
    assert min(metrics["rollout/recomputed_tokens"], metrics["cuda_graph/replays"]) > 20


def test_with_steps_ahead_the_host_waits_for_every_fourth(collector_for):
    collector, waits = collector_for({}), []
    sampler, take_draws = collector.sampler, collector.sampler.take_draws
    sampler._stopping._fixed_length, sampler.steps_ahead = True, 3
    sampler.take_draws = lambda outputs, rows: (
        waits.append(len(outputs)) or take_draws(outputs, rows)
    )
    collector.collect([Prompt([1, 2], "", {"draw": 0})], 1, "")
    assert (sum(waits), max(waits)) == (NEW, 4)
    assert len(waits) <= NEW // 3  # it also waits when the row outgrows its slot


def test_one_sequence_at_a_time_computes_a_groups_prompt_once(collector_for):
    collector, seen = collector_for({"rollout.max_sequences": 1}), []
    embeddings = collector.sampler._policy.model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].numel()))
    rollouts, _ = sample(collector)
    prompts = sum(len(prompt.ids) for prompt in rollouts.prompts[::4])
    assert (sum(seen), max(seen)) == (prompts + (rollouts.lengths - 1).sum(), 7)


def test_the_fallback_samples_as_many_at_once_as_the_cache_holds(collector_for):
    plain, seen = {"train.share_prefixes": False}, []
    collector = collector_for(plain | {"rollout.cache_tokens": 2 * (LEAST + 1)})
    embeddings = collector.sampler._policy.model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    assert ids_of(sample(collector)[0]) == ids_of(sample(collector_for({}))[0])
    assert max(seen) == 2


@pytest.mark.parametrize(("window", "setting"), [(1, "none"), (4, "exponential"), (9, "none")])
def test_a_window_hides_all_but_the_prompt_and_the_latest_tokens(
    window, setting, collector_for, model
):
    """The model's own window of 6 lies between these."""
    rollouts, _ = sample(collector_for(GRAPHS[setting] | {"rollout.window": window}))
    plain, expected = plain_model(model), []
    for prompt, completion in zip(rollouts.prompts, rollouts.completions, strict=True):
        ids, start = torch.tensor([prompt.ids + completion.ids]), len(prompt.ids)
        keys = torch.arange(ids.shape[1])
        back = keys[:, None] - keys
        kept = (back >= 0) & ((keys < start) | (back < window))
        visible = {"full_attention": kept, "sliding_attention": kept & (back < 6)}
        masks = {kind: mask.float().log()[None, None] for kind, mask in visible.items()}
        with torch.no_grad():
            logits = plain(input_ids=ids, attention_mask=masks).logits[0, start - 1 : -1]
        expected.append(logits.log_softmax(1).gather(1, ids[0, start:, None])[:, 0])
    assert rollouts.lengths.max() > 2 * window
    torch.testing.assert_close(rollouts.sampler_logp, torch.cat(expected), atol=1e-4, rtol=0)


def test_memory_follows_the_caches_size_and_the_window(tmp_path):
    name = save_tiny(tmp_path / "model", head_dim=128, num_hidden_layers=4)

    def peak(changes):
        collector = make_trainer(tmp_path, SIZES | {"model.name": name} | changes).collector
        return tensor_peak(lambda: collector.next_batch(1))

    whole = peak({})
    assert peak({"rollout.cache_tokens": 96}) < 0.4 * whole  # a quarter of the 384
    assert peak({"rollout.window": 5}) < 0.4 * whole


def test_what_cannot_work_is_refused_by_name(tmp_path):
    with pytest.raises(BadInput, match=f"cache_tokens={LEAST - 1} cannot hold.*least {LEAST}"):
        make_trainer(tmp_path, SIZES | {"rollout.cache_tokens": LEAST - 1})
    for other, cause in (({"rollout.max_turns": 2}, "tools"), ({"sampler.name": "vllm"}, "vllm")):
        with pytest.raises(BadInput, match=rf"rollout\.window.*{cause}"):
            quick_spec({"rollout.window": 4} | other)
