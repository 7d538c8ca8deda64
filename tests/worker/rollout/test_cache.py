import inspect
import random

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.attention.varlen import varlen_attn

from grpo_frontier.spec import RolloutIsSpec, sizing
from grpo_frontier.worker.model import tree_layout, varlen
from grpo_frontier.worker.model.attention import Call
from grpo_frontier.worker.rollout.samplers.native import kernels
from grpo_frontier.worker.rollout.samplers.native.cache import CachePartition, KVCache
from grpo_frontier.worker.types import Prompt
from grpo_frontier.worker.update.weights import sampler_mismatch
from tests.attention import assert_kernel_is_exact, needs_grouped_varlen, varlen_by_definition
from tests.models import accumulate, make_trainer, plain_logps, plain_model, quick_spec, save_tiny
from tests.sampling import ENDS, GRAPHS, UNEVEN
from tests.worker.model.checks import assert_same_as_plain, notices_of


def cache_bytes(trainer):
    return sum(
        pool.nbytes for layer in trainer.collector.sampler._step.cache.layers for pool in layer
    )


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
    folder = tmp_path_factory.mktemp("windowed")
    return save_tiny(folder, "qwen3", eos_token_id=ENDS, use_sliding_window=True, **layers)


@pytest.fixture
def fresh_choices():
    choices = kernels.kernel_for, tree_layout.varlen_works
    for choice in choices:
        choice.cache_clear()
    yield
    for choice in choices:
        choice.cache_clear()


@pytest.fixture
def varlen_calls(monkeypatch, fresh_choices):
    """A CPU takes CUDA's routes. Each call must also fit the real function's signature."""
    calls = []

    def kernel(*arguments, **options):
        inspect.signature(varlen_attn).bind(*arguments, **options)
        calls.append(options)
        return varlen_by_definition(*arguments, **options)

    monkeypatch.setattr(varlen, "kernel", lambda: kernel)
    monkeypatch.setitem(kernels.CANDIDATES, "cpu", (kernels.flash,))
    monkeypatch.setattr(tree_layout, "VARLEN_DEVICES", {"cpu"})
    return calls


def test_a_group_holds_its_prompt_once(tmp_path):
    sizes = {"task.max_prompt_tokens": 256, "rollout.max_new_tokens": 256, "train.group_size": 8}
    trainer = make_trainer(tmp_path, sizes | {"train.prompts": 2, "rollout.keep_cache": True})
    trainer.collector.sampler._stopping.is_finished = lambda *_: True
    trainer.collector.next_batch(1)
    config = trainer.policy.model.config
    per_token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 4
    assert 0.56 < cache_bytes(trainer) / (16 * 512 * per_token) < 0.57


def test_every_division_fits_the_pool_and_training_gets_all_its_slots():
    stream = random.Random(0)
    for _ in range(300):
        size, prompts, longest, new = (stream.randint(2, top) for top in (9, 9, 300, 300))
        changes = {
            "train.group_size": size,
            "train.prompts": prompts,
            "rollout.max_new_tokens": new,
        }
        spec = quick_spec(changes | {"rollout.max_sequences": stream.randint(size, 90)})
        tokens = sizing.cache_tokens(spec.train, spec.rollout, longest)
        slots = sizing.slots(spec.train, spec.rollout)
        for group_size in range(1, size + 1):
            partition = CachePartition.of(tokens, slots, group_size, new - 1, longest)
            assert partition.of_prompt(partition.prompts - 1, longest).stop <= tokens
            assert group_size <= partition.rows <= partition.prompts * group_size
        assert partition.rows == slots


@pytest.mark.parametrize("setting", ["none", "exponential"])
def test_any_mix_of_prompts_and_groups_gets_the_models_own_log_probs(setting, windowed, tmp_path):
    changes = UNEVEN | GRAPHS[setting] | {"model.name": windowed, "rollout.keep_cache": True}
    trainer, model = make_trainer(tmp_path, changes), plain_model(windowed)
    stream = random.Random(0)
    for size in (4, 1, 3, 2):
        ids = ([stream.randint(1, 2) for _ in range(stream.randint(1, 12))] for _ in range(7))
        prompts = [Prompt(one, "", {"answer": "0"}) for one in ids]
        rollouts, _ = trainer.collector.collect(prompts, size, str(size), temperature=None)
        with torch.no_grad():
            expected = torch.cat([logp for logp, _ in plain_logps(model, rollouts)])
        torch.testing.assert_close(rollouts.sampler_logp, expected.float(), atol=1e-4, rtol=0)


def test_a_narrower_cache_saves_its_share_and_its_cost_shows_in_the_ratios(tmp_path):
    sizes, gaps, name = [], [], save_tiny(tmp_path / "model")
    for dtype in ("same", "bfloat16", "float8"):
        changes = {"model.name": name, "rollout.cache_dtype": dtype, "rollout.keep_cache": True}
        trainer = make_trainer(tmp_path, changes)
        batch = accumulate(trainer, trainer.collector.next_batch(1)[0])[0].batch
        ratios = sampler_mismatch(RolloutIsSpec(), batch).metrics
        sizes.append(cache_bytes(trainer))
        gaps.append(ratios["max"] - ratios["min"])
        assert ("rollout.cache_dtype" in trainer.spec.lossy()) == (dtype != "same")
    assert sizes[0] == 2 * sizes[1] == 4 * sizes[2]
    assert gaps[0] < 1e-4 < gaps[1] < 0.1
    assert 4 * gaps[1] < gaps[2] < 1


def test_float8_holds_an_outlier_as_its_largest_value():
    states = torch.tensor([1e4, -1e4, 0.5]).view(1, 1, 1, 3)
    call = Call(states, states, states, None, None, None)
    keys, _ = KVCache(2, "float8").write(0, torch.tensor([1]), call)
    assert keys[1, 0].float().tolist() == [448, -448, 0.5]


def test_a_cache_type_that_the_fallback_cannot_use_is_named(tmp_path):
    make_trainer(tmp_path, {"rollout.cache_dtype": "float8", "train.share_prefixes": False})
    assert "no effect" in notices_of(tmp_path)
    assert "rollout.cache_dtype=float8" in notices_of(tmp_path)


@pytest.mark.parametrize("window", [None, 9])
@pytest.mark.parametrize("kernel", [kernels.plain, kernels.flash_on_cpu])
def test_the_cpus_kernels_are_exact(kernel, window):
    assert_kernel_is_exact(kernel, torch.float32, "cpu", 1e-5, window)


def test_cudas_masked_kernel_is_called_as_torchs_own_shape_rules_allow():
    with FakeTensorMode():
        query, key = torch.empty(3, 5, 2, 3, 64), torch.empty(3, 50, 2, 64)[:, :37]
        reach = kernels.Reach(37, torch.ones(3, dtype=torch.long))
        output, lse = kernels.memory_efficient(query, key, key, reach, 0.1)
        assert reach.mask(query.dtype).stride(0) % 16 == 0
    assert (output.shape, lse.shape) == (query.shape, query.shape[:-1])


def test_a_kernel_that_is_missing_or_wrong_is_passed_over(monkeypatch, fresh_choices):
    def in_base_2(*arguments):
        output, lse = kernels.plain(*arguments)
        return output, lse * 1.4427

    candidates = kernels.flash, kernels.memory_efficient, in_base_2, kernels.flash_on_cpu
    monkeypatch.setitem(kernels.CANDIDATES, "cpu", candidates)
    cpu = torch.device("cpu")
    assert kernels.kernel_for(cpu, torch.float32, (2, 3, 16), 16, False) is kernels.flash_on_cpu
    assert kernels.kernel_for(cpu, torch.float32, (2, 3, 16), 8, False) is kernels.plain
    assert not tree_layout.varlen_works(cpu, torch.float32, (4, 2, 16, 16))


@needs_grouped_varlen
def test_variable_length_attention_gives_the_models_own_results(varlen_calls, windowed, tmp_path):
    assert_kernel_is_exact(kernels.flash, torch.float32, "cpu", 1e-5)
    changes = {"model.name": windowed, "train.activation_checkpointing": True}
    trainer = make_trainer(tmp_path, changes)
    varlen_calls.clear()
    assert_same_as_plain(trainer, plain_model(windowed))
    assert {call.get("window_size") for call in varlen_calls} == {None, (-1, 0), (5, 0)}
