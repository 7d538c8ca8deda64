"""Held-out evaluation: its metrics, that it leaves training alone, and repeating it."""

import itertools
import json
import statistics
from pathlib import Path

import pytest
import torch
from scipy import stats

from grpo_frontier.errors import BadInput
from grpo_frontier.records import RunFolder
from grpo_frontier.worker import build, train
from grpo_frontier.worker.evaluation import scores
from grpo_frontier.worker.evaluation.alone import evaluate_alone
from grpo_frontier.worker.measure.meters import Meters
from grpo_frontier.worker.runtime.run_logger import RunLogger
from grpo_frontier.worker.runtime.world import World
from tests import runs
from tests.models import make_trainer, plain_model, quick_spec, save_tiny
from tests.sampling import GRAPHS, PROMPTS, UNEVEN, Tracer, save_uneven

CPU = torch.device("cpu")
# Any other token changes this reward, so equal rewards mean equal completions.
SUMS = {
    "task.name": "arithmetic",
    "task.max_prompt_tokens": 64,
    "task.eval_size": 6,
    "task.rewards": ["tests.worker.engines.checksum_reward:checksum"],
    "train.prompts": 2,
    "train.lr": 1e-2,
    "rollout.max_new_tokens": 3,
    "probe.every": 0,
}
BEST = {"eval.every": 1, "eval.keep_best": True}


@pytest.fixture
def work(tmp_path, monkeypatch):
    monkeypatch.setattr(build.gc, "collect", lambda: None)  # most of a tiny run's time

    def work(name, changes):
        spec, folder = quick_spec(SUMS | changes), RunFolder(tmp_path / name)
        folder.write_spec(spec)
        folder.emit("start")
        parts = spec, World(CPU), RunLogger(folder, writes=True), Meters(CPU, lambda _: None)
        evaluate_alone(*parts) if spec.eval.only else train.Run(*parts).run()
        return folder

    return work


def score(work, model, changes):
    saved = {"model.name": str(model), "model.init": "pretrained", "eval.only": True}
    return work(f"eval-{model.name}", changes | saved).result().summary


def test_pass_at_k_is_the_share_of_all_draws_of_k_that_hold_a_pass():
    passed = [0, 1, 1, 3, 5]
    tallies = [scores.Tally(count / 2, 5, count) for count in passed]
    metrics = scores.held_out_metrics([*tallies, scores.Tally()], 5)
    for name, k in {"/1": 1, "/2": 2, "/4": 4, "_k": 5}.items():
        draws = [min(d) < count for count in passed for d in itertools.combinations(range(5), k)]
        assert metrics[f"eval/pass_at{name}"] == pytest.approx(statistics.fmean(draws))
    assert metrics["eval/reward_se"] == pytest.approx(stats.sem([count / 10 for count in passed]))
    assert (metrics["eval/reward"], metrics["eval/prompts"]) == (pytest.approx(0.2), 5)
    assert "eval/reward_se" not in scores.held_out_metrics(tallies[:1], 5)
    assert scores.held_out_metrics([scores.Tally()], 1) == {"eval/prompts": 0}


@pytest.mark.parametrize("sampler", [GRAPHS["explicit"], {"train.share_prefixes": False}])
def test_a_requests_temperature_acts_as_the_runs_would_and_0_is_greedy(sampler, tmp_path):
    changes = UNEVEN | sampler | {"model.name": save_uneven(tmp_path / "model")}

    def sampled(more, *temperatures):
        collect = make_trainer(tmp_path, changes | more).collector.collect
        parts = (collect(PROMPTS[:3], 2, "", temperature=x)[0] for x in temperatures)
        return [[completion.ids for completion in part.completions] for part in parts]

    cool, greedy, usual = sampled({"rollout.temperature": 2.0}, 0.5, 0, None)
    assert sampled({"rollout.temperature": 0.5}, None, 2.0) == [cool, usual]
    assert sampled({"rollout.top_k": 1}, None) == [greedy]
    assert greedy != cool != usual


@pytest.mark.parametrize("sampler", ["graphs", "long prompts", "fallback"])
def test_the_top_p_of_evaluation_acts_as_the_runs_would_and_leaves_training_alone(
    sampler, tmp_path
):
    changes = UNEVEN | {"model.name": save_uneven(tmp_path / "model"), "rollout.max_new_tokens": 3}
    changes |= GRAPHS["explicit"] | {"train.share_prefixes": sampler != "fallback"}

    def sampled(top_p, *of_requests):
        collector = make_trainer(tmp_path, changes | {"rollout.top_p": top_p}).collector
        if sampler == "graphs" and of_requests[1:]:
            collector.sampler.new_capture = Tracer
        collector.sampler._chunk_tokens = 2 if sampler == "long prompts" else 99
        parts = (collector.collect(PROMPTS[:1], 4, "", top_p=x)[0] for x in of_requests)
        return [[completion.ids for completion in part.completions] for part in parts]

    (narrow,), (whole,) = sampled(0.3, None), sampled(0.3, 1.0)
    assert sampled(1.0, None, 0.3, None) == [whole, narrow, whole]
    assert narrow != whole


def test_each_reward_function_has_its_own_held_out_score_and_column(work):
    two = {"task.rewards": [*SUMS["task.rewards"], "length_penalty"], "task.free_tokens": 1}
    two |= {"task.reward_weights": [2.0, 0.5], "eval.samples": 2, "eval.only": True}
    folder = work("two", two | {"eval.top_p": 0.2})
    summary = folder.result().summary
    rows = [json.loads(line) for line in folder.samples_file.read_text().splitlines()]
    for name in ("checksum", "length_penalty"):
        mean = statistics.fmean(row[f"reward/{name}"] for row in rows)
        assert summary[f"eval/by_function/{name}"] == pytest.approx(mean)
    for row in rows:
        assert row["reward"] == 2 * row["reward/checksum"] + 0.5 * row["reward/length_penalty"]
    same = work("same", two | {"rollout.top_p": 0.2}).result().summary
    assert same["eval/reward"] == summary["eval/reward"]


def test_epochs_train_as_their_steps_do_and_a_resume_can_add_some(work, tmp_path):
    (tmp_path / "rows.csv").write_text("prompt\n" + "\n".join("a" * n for n in range(1, 8)))
    (tmp_path / "state.py").write_text(
        "def of(completion_ids, trainer_state, **_):\n"
        "    return [sum(ids) / trainer_state.max_steps for ids in completion_ids]\n"
    )
    rows = {"task.name": "file", "task.path": str(tmp_path / "rows.csv"), "task.eval_size": 2}
    rows |= {"task.rewards": [f"{tmp_path}/state.py:of"], "train.schedule": "linear"}
    rows |= {"train.keep_checkpoint": True}
    by_epochs = work("epochs", rows | {"train.epochs": 1.0})  # five rows, two for each step
    by_steps = work("steps", rows | {"train.steps": 3})
    assert by_epochs.result().effective["train.steps"] == by_epochs.result().steps == 3
    for name in ("lr", "reward/mean", "grad_norm"):
        assert runs.curve(by_epochs, name) == runs.curve(by_steps, name)
    assert work("epochs", rows | {"train.epochs": 1.6, "resume": "epochs"}).result().steps == 4
    longer = work("epochs", rows | {"train.steps": 5, "resume": "epochs"})
    assert longer.result().effective["train.steps"] == 5
    with pytest.raises(BadInput, match="task=synthetic has none"):
        quick_spec({"train.epochs": 1})


def test_many_samples_come_in_small_parts_and_score_as_one_large_group_would(work, tmp_path):
    many = {"eval.samples": 7, "train.group_size": 3, "eval.only": True}
    folder = work("parts", many)
    trainer = make_trainer(tmp_path / "whole", SUMS | {"train.group_size": 7})
    rollouts, _ = trainer.collector.collect(trainer.task.held_out, 7, "held out")
    summary = folder.result().summary
    assert summary["eval/reward"] == pytest.approx(float(rollouts.rewards.mean()))
    assert summary["eval/reward_se"] == pytest.approx(stats.sem(rollouts.rewards.mean(1)))
    assert len(folder.samples_file.read_text().splitlines()) == 6 * 7
    parts = scores._parts(quick_spec(SUMS | many | {"eval.samples": 1000}), 6)
    assert max(len(prompts) * len(members) for prompts, members in parts) == 6


def as_adapter(work, tmp_path):
    start = {"model.name": save_tiny(tmp_path / "base"), "lora.rank": 2, "train.save_model": True}
    return {"model.name": str(work("first", start).model_dir / "adapter")}


BF16_LORA = {"lora.rank": 2, "model.dtype": "bfloat16"}
KINDS = {
    "full": lambda *_: {"seed": 3, "eval.samples": 2, "eval.temperature": 0.7},
    "bf16": lambda *_: {"model.dtype": "bfloat16"},
    "lora on random weights": lambda *_: BF16_LORA | {"model.init": "random", "seed": 1},
    "lora": lambda _, path: BF16_LORA | {"model.name": save_tiny(path / "base")},
    "nf4 on random weights": lambda *_: {"lora.rank": 2, "model.quantize": "nf4"},
    "lora on an adapter": lambda *given: BF16_LORA | as_adapter(*given),
}


@pytest.mark.parametrize("kind", KINDS)
def test_saved_models_repeat_their_scores_and_evaluating_changes_no_weight(kind, work, tmp_path):
    changes = KINDS[kind](work, tmp_path) | {"train.checkpoint_every": 2}
    folder = work("run", changes | BEST | {"train.save_model": True})
    unevaluated = work("plain", changes | {"task.eval_size": 0})
    assert (runs.stored(folder, "weight") == runs.stored(unevaluated, "weight")).all()

    summary = folder.result().summary
    curve = [metrics["eval/reward"] for metrics in folder.evaluations().values()]
    assert len(set(curve)) == 3
    assert (summary["reward/eval_before"], summary["reward/eval_after"]) == (curve[0], curve[2])
    assert folder.best_score() == (summary["eval/best_step"], max(curve))
    again = score(work, folder.model_dir, changes)
    assert (again["eval/reward"], again["eval/reward_se"]) == (curve[2], summary["eval/reward_se"])
    assert score(work, folder.best_model_dir, changes)["eval/reward"] == max(curve)
    assert plain_model(folder.best_model_dir).config.model_type == "llama"


def test_a_checkpoint_that_is_stored_in_4_bits_is_scored_without_an_adapter(work):
    changes = {"lora.rank": 2, "model.quantize": "nf4", "train.steps": 1, "train.save_model": True}
    run = work("run", changes)
    base = work("base", {"model.name": str(run.model_dir / "base"), "eval.only": True}).result()
    assert base.summary["eval/reward"] == run.result().summary["reward/eval_before"]
    with pytest.raises(BadInput, match="is a run folder"):
        score(work, run.path, {})


@pytest.mark.parametrize(("own_file", "seen"), [(False, 4), (True, 0)])
def test_scoring_a_run_on_rows_that_it_trained_on_is_named(own_file, seen, work, tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.csv").write_text(
            "prompt\n" + "\n".join(name * n for n in range(1, 15))
        )
    rows = {"task.name": "file", "task.path": str(tmp_path / "a.csv"), "train.steps": 1}
    rows["task.eval_path"] = str(tmp_path / "b.csv") if own_file else None
    run = work("run", rows | {"task.eval_size": 2, "train.save_model": True})
    again = work("again", rows | {"model.name": str(run.model_dir), "eval.only": True}).result()
    named = [text.partition(" prompts")[0] for text in again.notices if "training rows" in text]
    assert named == ([f"{seen} of these 6"] if seen else [])


class Killed(BaseException):
    pass


@pytest.mark.parametrize("renames", [1, 2])
def test_a_stop_while_the_best_model_is_replaced_loses_nothing(
    renames, work, tmp_path, monkeypatch
):
    (tmp_path / "peak.py").write_text(
        "def at_2(completion_ids, trainer_state, **_):\n"
        "    return [sum(i) / 1e4 - abs(trainer_state.global_step - 2) for i in completion_ids]\n"
    )
    changes = {"task.rewards": [f"{tmp_path}/peak.py:at_2"], "train.checkpoint_every": 1}
    changes |= BEST | {"eval.every": 2, "train.steps": 3}
    whole, rename, done = work("whole", changes), Path.rename, []

    def dying(path, target):
        done.extend([path] if "best_model" in path.name else [])
        if len(done) > renames:  # and so does all clearing up, as after SIGKILL
            patch.setattr("shutil.rmtree", lambda *_, **__: None)
            raise Killed
        return rename(path, target)

    with monkeypatch.context() as patch, pytest.raises(Killed):  # noqa: PT012
        patch.setattr(Path, "rename", dying)
        work("hurt", changes)
    hurt = work("hurt", changes | {"resume": "hurt"})
    assert hurt.evaluations() == whole.evaluations()
    assert hurt.best_score() == whole.best_score() == (2, whole.evaluations()[2]["eval/reward"])
    weights = [(run.best_model_dir / "model.safetensors").read_bytes() for run in (hurt, whole)]
    assert weights[0] == weights[1]
    assert not list(hurt.path.glob(".best*"))
    area = statistics.fmean(runs.curve(whole, "reward/mean"))
    assert hurt.result().summary["reward/area"] == whole.result().summary["reward/area"] == area
    hurt.emit("start")
    assert not {"eval/reward", "reward/area"} & hurt.result().summary.keys()


@pytest.mark.slow
@pytest.mark.parametrize(
    "more", [{}, {"offload.zero_stage": 3}, {"offload.zero_stage": 3} | BF16_LORA]
)
def test_two_processes_under_deepspeed_evaluate_as_one_does(more, tmp_path):
    changes = SUMS | more | {"eval.samples": 5, "train.checkpoint_every": 2}
    folder = runs.run_two_ranks(tmp_path / "run", changes | BEST | {"train.save_model": True})
    unevaluated = runs.run_two_ranks(tmp_path / "plain", changes | {"task.eval_size": 0})
    assert (runs.stored(folder, "weight") == runs.stored(unevaluated, "weight")).all()
    expected = {"model": "eval/reward", "best_model": "eval/best_reward"}
    for name, metric in expected.items():
        saved = {"model.name": str(folder.path / name), "eval.only": True, "offload.zero_stage": 0}
        again = runs.run_two_ranks(tmp_path / name, changes | saved)
        assert again.result().summary["eval/reward"] == folder.result().summary[metric]
    assert json.loads(folder.best_score_file.read_text())["step"] in (0, 1, 2)
