import itertools
import random
from types import SimpleNamespace

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from grpo_frontier.records import RunFolder
from grpo_frontier.spec import CudaGraphSpec, RolloutIsSpec
from grpo_frontier.worker.measure.meters import Meters
from grpo_frontier.worker.rollout.samplers.native import graphs
from grpo_frontier.worker.rollout.samplers.native.buckets import Bucket, plan_buckets, spaced
from grpo_frontier.worker.rollout.samplers.sampling import choose
from grpo_frontier.worker.runtime.run_logger import RunLogger
from grpo_frontier.worker.runtime.world import World
from grpo_frontier.worker.train import Run
from grpo_frontier.worker.update.weights import sampler_mismatch
from tests.models import (
    END,
    accumulate,
    make_trainer,
    plain_logps,
    plain_model,
    quick_spec,
    save_tiny,
)
from tests.operators import NoHostSync
from tests.sampling import (
    GRAPHS,
    PROMPTS,
    UNEVEN,
    Tracer,
    assert_greedy_equals_generate,
    ids_of,
    sample,
    save_uneven,
)
from tests.tensors import tensor_peak


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    return save_uneven(tmp_path_factory.mktemp("uneven"))


@pytest.fixture
def trainer_for(uneven, tmp_path):
    return lambda changes=None: make_trainer(
        tmp_path, {"model.name": uneven} | UNEVEN | (changes or {})
    )


def test_sizes_follow_megatrons_rules():
    assert spaced("linear", 512, 4) == [128, 256, 384, 512]
    assert spaced("linear", 30, 4) == [8, 16, 24, 30]
    assert spaced("linear", 3, 8) == [2, 3]
    assert spaced("exponential", 512, 4) == [1, 128, 256, 512]
    assert spaced("exponential", 20, 16) == [1, 2, 4, 10, 20]
    assert spaced("exponential", 512, 1) == spaced("linear", 512, 1) == [512]
    assert spaced("exponential", 1, 4) == spaced("linear", 1, 4) == [1]

    def plan(name, **more):
        return [tuple(vars(s).values()) for s in plan_buckets(CudaGraphSpec(name, 2, **more), 4)]

    assert plan("none") == []
    assert plan("linear", max_tokens=8, mixed_prefill_count=3) == [
        (2, 0, 2),
        (4, 0, 4),
        (4, 3, 1),
        (8, 3, 1),
    ]
    assert plan("exponential", max_tokens=8) == [
        (1, 0, 1),
        (1, 1, 0),
        (4, 0, 4),
        (8, 1, 3),
        (8, 2, 2),
        (8, 4, 0),
    ]
    assert plan("linear", sizes=[3, 9], mixed_prefill_count=0) == [(3, 0, 3), (4, 0, 4)]
    assert not Bucket(8, 2, 2).holds(Bucket(6, 1, 3))


@pytest.mark.parametrize("setting", [*GRAPHS, "plain"])
def test_greedy_output_equals_generates(setting, trainer_for, uneven):
    changes = GRAPHS.get(setting, {"train.share_prefixes": False}) | {"rollout.top_k": 1}
    assert_greedy_equals_generate(trainer_for(changes), plain_model(uneven))


def test_samples_do_not_depend_on_sizes_slots_or_route(trainer_for):
    expected = ids_of(trainer_for())
    assert len({len(ids) for ids in expected}) > 4
    for changes in (
        *GRAPHS.values(),
        {"train.share_prefixes": False},
        {"rollout.max_sequences": 4},
    ):
        assert ids_of(trainer_for(changes)) == expected
    assert ids_of(trainer_for({"seed": 1})) != expected


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("settings", [{"rollout.temperature": 0.5}, {"rollout.top_p": 0.8}])
def test_sampler_and_trainer_agree_and_truncation_is_reported(settings, share, trainer_for):
    trainer = trainer_for(settings | {"train.share_prefixes": share})
    rollouts, metrics = sample(trainer)
    gap = sampler_mismatch(RolloutIsSpec(), accumulate(trainer, rollouts)[0].batch).metrics
    assert (gap["min"], gap["max"]) == pytest.approx((1, 1), abs=1e-4)
    assert metrics["rollout/kept_mass"] == pytest.approx(settings.get("rollout.top_p", 1), abs=0.02)


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (5, 1.0), (0, 0.7), (6, 0.8), (99, 1.0)])
def test_tokens_are_drawn_from_the_distribution_that_transformers_defines(top_k, top_p):
    logits = torch.randn(1, 20, generator=torch.Generator().manual_seed(0)) * 2
    logits[0, [0, 19]] = -torch.inf
    warped = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 20)(None, logits))
    noise = torch.linspace(0, 2**24 - 1, 20_000).long()  # an even sweep, both ends included
    chosen = choose(logits, noise[None], top_k, top_p)[0]
    shares = torch.bincount(chosen[:, 0].long(), minlength=20) / len(noise)
    torch.testing.assert_close(shares, warped.softmax(1)[0], atol=2e-4, rtol=0)
    assert not shares[warped[0].isinf()].any()


@pytest.mark.parametrize("share", [True, False])
def test_the_runs_settings_and_all_end_ids_win_over_the_saved_generation_config(share, tmp_path):
    def stubborn(model):
        model.generation_config.update(
            do_sample=True, top_k=1, repetition_penalty=5.0, eos_token_id=list(range(40))
        )
        model.lm_head.weight[END] *= 3

    name = save_tiny(tmp_path / "model", edit=stubborn)
    trainer = make_trainer(tmp_path, UNEVEN | {"model.name": name, "train.share_prefixes": share})
    rollouts, _ = sample(trainer, group_size=4)
    ends = {*range(40), END}
    assert len({tuple(c.ids) for c in rollouts.completions[:4]}) == 4
    assert {c.ids[-1] == END for c in rollouts.completions if not c.truncated} == {True, False}
    for completion in rollouts.completions:
        assert not ends & set(completion.ids[:-1])
        assert completion.truncated == (completion.ids[-1] not in ends)
    assert any(token > END for c in rollouts.completions for token in c.ids)  # past the tokenizer
    expected = torch.cat([logp for logp, _ in plain_logps(plain_model(name), rollouts)])
    torch.testing.assert_close(rollouts.sampler_logp, expected.float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("share", [True, False])
def test_a_stop_string_across_tokens_ends_the_completion(share, trainer_for):
    trainer = trainer_for()
    decode, whole = trainer.source.tokenizer.decode, ids_of(trainer)
    row, at = next(
        (row, i)
        for row, ids in enumerate(whole)
        for i in range(1, len(ids) - 3)
        if len(text := decode(ids[i : i + 2])) == 2 and text.isascii()
    )
    stop = decode(whole[row][at : at + 2])
    stopped = sample(trainer_for({"rollout.stop": [stop], "train.share_prefixes": share}))[0]
    assert stopped.completions[row].ids == whole[row][: at + 2]
    assert not stopped.completions[row].truncated


def test_each_shared_token_is_computed_once_and_finished_rows_leave(trainer_for):
    trainer, seen = trainer_for({"rollout.top_k": 3}), []  # so that some completions start alike
    embeddings = trainer.policy.model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].numel()))
    rollouts, metrics = sample(trainer)
    prefixes = {tuple(p.ids[: i + 1]) for p in PROMPTS for i in range(len(p.ids))}
    extended = {
        (row // 3, *c.ids[:i])
        for row, c in enumerate(rollouts.completions)
        for i in range(1, len(c.ids))
    }
    assert sum(seen) == len(prefixes) + len(extended) < len(prefixes) + (rollouts.lengths - 1).sum()
    assert metrics["rollout/padding_share"] == 0


def test_metrics_count_steps_and_padding_and_claim_no_graph_on_a_cpu(tmp_path):
    graphs = {
        "cuda_graph.name": "linear",
        "cuda_graph.sizes": [4, 12],
        "cuda_graph.mixed_prefill_count": 0,
    }
    trainer = make_trainer(tmp_path, graphs)
    _, metrics = trainer.collector.collect(trainer.task.prompts(0, 2), 4, "")
    # Two prompts of 24 tokens run eagerly, then 8 rows take 7 steps in the size that holds 12.
    assert (metrics["cuda_graph/steps/d4"], metrics["cuda_graph/steps/d12"]) == (0, 7)
    assert (metrics["cuda_graph/eager_fallbacks"], metrics["cuda_graph/captured"]) == (1, 0)
    assert metrics["rollout/padding_share"] == 7 * 4 / (48 + 7 * 12)
    assert not {"cuda_graph/replays", "cuda_graph/pool_mib", "cuda_graph/capture_s"} & set(metrics)


def test_a_cap_bounds_memory_whatever_the_batch_and_the_cache_is_kept_only_if_asked(tmp_path):
    def peak(prompts, cap, keep=False):
        changes = {
            "train.prompts": prompts,
            "rollout.max_sequences": cap,
            "rollout.keep_cache": keep,
        }
        trainer = make_trainer(tmp_path, changes)
        batch = trainer.task.prompts(0, prompts)
        trainer.collector.collect(batch, 4, "")
        return tensor_peak(lambda: trainer.collector.collect(batch, 4, ""))

    assert peak(16, 8) == pytest.approx(peak(4, 8), rel=0.02)
    assert peak(16, 8) < 0.4 * peak(16, 0)
    assert peak(4, 8, keep=True) < 0.6 * peak(4, 8)


def traced(trainer):
    tracer = Tracer()
    trainer.collector.sampler.new_capture = lambda: tracer
    return tracer


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.extended)])
def test_frozen_traces_give_eagers_tokens_before_and_after_an_update(dtype, trainer_for):
    sizes = {"cuda_graph.count": 2, "cuda_graph.mixed_prefill_count": 1}
    changes = GRAPHS["linear"] | sizes | {"model.dtype": dtype}
    eager, frozen = trainer_for(changes), trainer_for(changes)
    tracer = traced(frozen)
    before = ids_of(frozen)
    assert before == ids_of(eager)
    addresses, captured = tracer.addresses(), len(tracer.graphs)

    rollouts, _ = sample(eager)
    rollouts.scores.total[:] = [random.Random(i).random() for i in range(len(rollouts.lengths))]
    for trainer in (eager, frozen):
        accumulate(trainer, rollouts)
        trainer.engine.step(0.05)
    after, metrics = sample(frozen)
    assert [c.ids for c in after.completions] == ids_of(eager) != before
    steps = {n.split("/")[-1]: x for n, x in metrics.items() if x and "cuda_graph/steps/" in n}
    assert metrics["cuda_graph/replays"] == sum(steps.values()) > after.lengths.max()
    assert {name[0] for name in steps} == {"d", "t"}  # decoding alone, and with new prompts
    assert metrics["cuda_graph/captured"] == len(tracer.graphs) == captured
    assert tracer.addresses() == addresses


def test_graphs_are_captured_again_when_the_weights_move(trainer_for):
    trainer = trainer_for(GRAPHS["explicit"])
    tracer = traced(trainer)
    sample(trainer)
    captured = len(tracer.graphs)
    weight = next(trainer.policy.parameters())
    weight.data = weight.data.clone()
    sample(trainer)
    assert len(tracer.graphs) == 2 * captured > 0


@pytest.mark.parametrize(("keep", "captures"), [(True, 2), (False, 3)])
def test_graphs_that_an_evaluation_captures_count_in_the_capture_time(
    keep, captures, tmp_path, monkeypatch
):
    """An evaluation's groups have another size, and so a graph of their own."""
    ticks = SimpleNamespace(perf_counter=itertools.count().__next__)  # a second for each capture
    monkeypatch.setattr(graphs, "time", ticks)
    changes = {"cuda_graph.name": "linear", "cuda_graph.sizes": [2], "rollout.keep_cache": keep}
    changes |= {"train.steps": 1, "train.prompts": 1, "train.group_size": 2, "probe.every": 0}
    changes |= {
        "task.eval_size": 1,
        "rollout.max_new_tokens": 2,
        "cuda_graph.mixed_prefill_count": 0,
    }
    spec, folder, cpu = quick_spec(changes), RunFolder(tmp_path), torch.device("cpu")
    folder.write_spec(spec)
    run = Run(spec, World(cpu), RunLogger(folder, writes=True), Meters(cpu, lambda phase: None))
    run.trainer.collector.sampler.new_capture = Tracer if keep else lambda: lambda step: step
    run.run()
    assert folder.result().summary["cuda_graph/capture_s"] == captures


def test_a_graph_that_replays_wrongly_is_dropped_with_a_notice(trainer_for, tmp_path):
    expected, trainer = ids_of(trainer_for()), trainer_for(GRAPHS["linear"])
    trainer.collector.sampler.new_capture = lambda: lambda run: lambda: None
    rollouts, metrics = sample(trainer)
    assert [completion.ids for completion in rollouts.completions] == expected
    assert metrics["cuda_graph/captured"] == 0
    assert "differed from the eager step" in RunFolder(tmp_path).result().notices[-1]


def test_a_capture_that_fails_gives_a_notice_and_eager_steps(trainer_for, tmp_path):
    def failing(run):
        raise RuntimeError("operation not permitted when stream is capturing\nSearch for it.")

    expected, trainer = ids_of(trainer_for()), trainer_for(GRAPHS["linear"])
    trainer.collector.sampler.new_capture = lambda: failing
    assert ids_of(trainer) == expected
    assert "captured (operation not permitted" in RunFolder(tmp_path).result().notices[-1]


def test_a_draw_that_a_replay_rounds_differently_does_not_drop_the_graphs(trainer_for, tmp_path):
    trainer = trainer_for(GRAPHS["explicit"])
    sampler = trainer.collector.sampler

    def flipping(run):
        return lambda: (run(), sampler._step.outputs[0, 0, 0].fill_(7))

    sampler.new_capture = lambda: flipping
    assert sample(trainer)[1]["cuda_graph/replays"] > 10
    assert not any("No CUDA graphs" in notice for notice in RunFolder(tmp_path).result().notices)


def test_graphs_are_captured_on_first_use_and_read_only_as_far_as_sequences_reach(tmp_path):
    changes = {"cuda_graph.name": "linear", "train.prompts": 1, "rollout.max_new_tokens": 140}
    trainer, shapes = make_trainer(tmp_path, changes | {"cuda_graph.mixed_prefill_count": 0}), []

    def capture(run):
        shapes.append(run.args[0])
        return run

    trainer.collector.sampler.new_capture = lambda: capture
    rollouts, metrics = trainer.collector.next_batch(1)
    assert [(str(s.bucket), s.row_span) for s in shapes] == [("d4", 64), ("d4", 128), ("d4", 139)]
    assert (metrics["cuda_graph/planned"], metrics["cuda_graph/captured"]) == (2, 3)
    scored = trainer.updater.reference_logp(trainer.policy, rollouts)
    torch.testing.assert_close(rollouts.sampler_logp, scored, atol=1e-4, rtol=0)


@pytest.mark.parametrize("spread", [8.0, 3.0, 0.1])  # 256 tokens hold the mass, 4,096 do, or none
def test_top_p_keeps_the_same_tokens_however_few_it_sorts(spread):
    logits = torch.randn(3, 9000, generator=torch.Generator().manual_seed(0)) * spread
    noise = torch.randint(2**24, (3, 50), generator=torch.Generator().manual_seed(1))
    warped = TopPLogitsWarper(0.9)(None, logits)
    chosen = choose(logits, noise, 0, 0.9)
    assert torch.equal(chosen[..., 0], choose(warped, noise, 0, 1.0)[..., 0])


def test_the_sync_check_catches_a_sync():
    for sync in (torch.Tensor.item, torch.nonzero, lambda x: x[x > 0]):
        with pytest.raises(AssertionError), NoHostSync():
            sync(torch.ones(1))


def test_the_fallback_makes_no_copy_of_a_frozen_16_bit_head_for_each_row(tmp_path):
    name = save_tiny(tmp_path / "model", vocab_size=4096, hidden_size=256)
    changes = {"model.name": name, "model.dtype": "bfloat16", "lora.rank": 2}
    changes |= {"train.share_prefixes": False, "rollout.max_new_tokens": 2}
    collector = make_trainer(tmp_path / "run", changes).collector
    assert tensor_peak(lambda: collector.next_batch(1)) < 3 * 4096 * 256 * 2
