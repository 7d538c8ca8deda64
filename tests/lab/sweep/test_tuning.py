"""Tuned keys and named settings. The scripted worker's reward is best at a rate of 1e-4."""

import math
import random
import statistics

import pytest

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.composer import Composer, plain_data
from grpo_frontier.lab.config.unused import check_overrides
from grpo_frontier.lab.report import sources
from grpo_frontier.lab.sweep import introduction, ladder, tuning
from grpo_frontier.lab.sweep.ladder import Outcome
from grpo_frontier.lab.sweep.naming import first_record
from grpo_frontier.lab.sweep.planning import make_plan
from grpo_frontier.lab.sweep.settings import SweepSettings
from grpo_frontier.records import RunFolder
from tests.lab.harness import wait_for

TUNED = ("-m", "train.steps=8", "hydra.sweeper.tune=[train.lr]")
NAMED = """
defaults: [config, _self_]
train: {steps: 8}
hydra:
  mode: MULTIRUN
  sweeper:
    compare:
      full weights: [train.lr=1e-4]
      LoRA: lora=r16 train.lr=3e-4
    tune: [train.lr]
    tune_seeds: 1
    maximize: [reward/eval_after]
"""


def walk(outcome_at, most=8):
    tried = {}
    while len(tried) < most and (rung := ladder.next_rung(tried)) is not None:
        assert rung not in tried
        tried[rung] = outcome_at(rung)
    return tried


def planned(*overrides, **sweeper):
    return make_plan(Composer.open(), SweepSettings.from_dict(sweeper), overrides)


def notices(plan):
    return list(introduction.in_named_settings(plan))


def test_the_ladder_holds_round_values_about_three_times_apart():
    def values(start):
        return [ladder.value_at(start, rung) for rung in range(-2, 4)]

    assert values(1e-5) == [1e-6, 3e-6, 1e-5, 3e-5, 1e-4, 3e-4]
    assert values(0.03) == [0.003, 0.01, 0.03, 0.1, 0.3, 1]
    assert values(16) == [2, 5, 16, 48, 160, 480]


@pytest.mark.parametrize("peak", range(-4, 5))
@pytest.mark.parametrize("wrecked", [Outcome("ok", 0.0, 0.01), Outcome("diverged")])
def test_the_walk_brackets_a_peak_with_flat_scores_on_both_sides(peak, wrecked):
    scores = {peak - 1: 0.4, peak: 0.7, peak + 1: 0.5}
    tried = walk(
        lambda rung: wrecked if rung > peak + 1 else Outcome("ok", scores.get(rung, 0.2), 0.01),
        most=8 if peak > -3 else 12,
    )
    assert ladder.best(tried) == peak
    assert min(tried) < peak < max(tried)


@pytest.mark.parametrize(
    ("scores", "rung"),
    [((0.3, 0.409, 0.411, 0.1), 0), ((0.3, 0.38, 0.411, 0.1), 1), ((0.4, 0.3, 0.41, 0.1), -1)],
)
def test_a_value_must_beat_one_nearer_to_the_default_by_more_than_its_noise(scores, rung):
    tried = {n: ladder.Outcome("ok", score, 0.02) for n, score in enumerate(scores, -1)}
    assert ladder.chosen(tried | {3: ladder.Outcome("diverged")}) == rung


def test_a_default_that_is_best_costs_three_runs():
    assert list(walk(lambda rung: Outcome("ok", 0.7 - 0.2 * abs(rung), 0.01))) == [0, 1, -1]


def test_noise_among_rates_that_teach_nothing_seldom_ends_the_walk():
    rng, climbs = random.Random(0), {3: 0.2, 4: 0.6, 5: 0.1}

    def run(rung):  # the same seed gives every rate the same prompts, and so most of its luck
        curve = [
            0.2 + climbs.get(rung, 0) * step / 20 + luck[step] + rng.gauss(0, 0.06)
            for step in range(20)
        ]
        return Outcome("ok", statistics.fmean(curve), ladder.standard_error(curve))

    found = 0
    for _ in range(200):
        luck = [rng.gauss(0, 0.08) for _ in range(20)]
        found += ladder.best(walk(run)) == 4
    assert found >= 194


def test_a_setting_that_cannot_run_is_given_up_after_two_values():
    assert list(walk(lambda _: Outcome("oom"))) == [0, -1]


@pytest.mark.parametrize(
    ("overrides", "sweeper", "message"),
    [
        ([], {"tune": ["train.lrr"]}, "not a key. Did you mean train.lr"),
        ([], {"tune": ["optimizer"]}, "not a key"),
        (["train.lr=1e-5,1e-4"], {"tune": ["train.lr"]}, "also swept"),
        (["train.lr=0"], {"tune": ["train.lr"]}, "train.lr=0.0 is not a positive number"),
        ([], {"tune": ["train.schedule"]}, "not a positive number"),
        ([], {"tune": ["train.share_prefixes"]}, "not a positive number"),
        ([], {"tune": ["lora.alpha"]}, "has no effect without LoRA"),
        (["seed=3"], {"tune": ["seed"]}, "no setting of the training"),
        ([], {"tune": ["train.lr", "train.lr"]}, "twice"),
        (["eval.only=true"], {"tune": ["rollout.temperature"]}, "does not train"),
        ([], {"tune": "train.lr"}, "must be a list"),
        ([], {"tune": ["train.lr"], "sampler": "fit"}, "tune does not work with .*fit"),
        ([], {"compare": {"a": []}, "sampler": "fit"}, "compare does not work with .*fit"),
        ([], {"compare": ["lora=r16"]}, "must map names to overrides"),
        ([], {"compare": {"a": [{"lora": "r16"}]}}, "a list of overrides"),
        ([], {"compare": {"a": ["lora.rnk=4"]}}, "compare.a: Unknown key lora.rnk"),
        ([], {"compare": {"a": ["lora.rank=4,8"]}}, "several values"),
        ([], {"compare": {"a": ["seed=4"]}}, "same for every setting"),
        (["lora.rank=2,4"], {"compare": {"a": ["lora.rank=8"]}}, "also swept"),
        ([], {"compare": {"a": [], "b": ["lora.rank=-1"]}}, "setting=b: lora.rank=-1"),
    ],
)
def test_what_cannot_be_tuned_or_compared_is_refused(overrides, sweeper, message):
    with pytest.raises(BadInput, match=message):
        planned(*overrides, **sweeper)


def test_named_settings_cross_the_space_and_say_what_they_ignore():
    compare = {"a": None, "b": {"lora": {"rank": 4}, "head.k": 8}, "c": "", 7: ["head=sparse"]}
    plan = planned("lora.rank=2", "entropy=exact,topk", compare=compare)
    trials = [plan.described(0, point) for point in plan.grid.values()]
    assert [trial.name for trial in trials[::2]] == [f"{name} entropy=exact" for name in "ab7"]
    assert trials[3].point == {"lora.rank": 4, "head.k": 8, "entropy": "topk"}
    assert [plan.spec(plan.point_of(trial)).lora.rank for trial in trials] == [2, 2, 4, 4, 2, 2]
    assert notices(plan) == [
        "In b, lora.rank=2 has no effect, because lora.rank=4 comes after it.",
        "In b, head.k=8 has no effect without head=sparse.",
        "c is left out, since it is the same as an earlier setting.",
    ]


def test_a_key_of_the_whole_sweep_that_undoes_a_settings_option_is_named():
    compare = {"a": "lora=none", "b": "preset=minimal", "c": "preset=minimal model.dtype=auto"}
    assert notices(planned("lora.rank=8", "model.dtype=float32", compare=compare)) == [
        "In a, lora.rank=8 holds over the lora.rank=0 of lora=none.",
        "In b, model.dtype=float32 holds over the model.dtype=auto of preset=minimal.",
        "In c, model.dtype=float32 has no effect, because model.dtype=auto comes after it.",
    ]


def test_a_files_key_that_undoes_a_typed_option_is_named(capsys):
    check_overrides(Composer.open("state"), ["preset=minimal", "lora=none,r16"], is_sweep=True)
    said = "".join(capsys.readouterr())
    assert said == "Note: model.dtype=float32 holds over the model.dtype=auto of preset=minimal.\n"


@pytest.mark.parametrize("name", ["accuracy", "state", "length"])
def test_a_shipped_sweep_runs_each_named_setting_as_it_stands(name):
    composer = Composer.open(name)
    settings = SweepSettings.from_dict(plain_data(composer.config([]).hydra.sweeper))
    assert not notices(make_plan(composer, settings, []))


def test_tuning_or_editing_a_named_setting_makes_another_sweep():
    asked = [
        {"compare": {"a": ["lora.rank=4"]}},
        {"compare": {"a": ["lora.rank=8"]}},
        {"tune": ["train.lr"]},
        {"tune": ["train.lr"], "tune_runs": 4},
        {"tune": ["train.lr"], "tune_seeds": 1},
        {"compare": {"a": ["lora.rank=4"]}, "tune": ["train.lr"]},
        {"compare": {"a": ["lora.rank=4"]}, "tune": ["train.lr"], "untuned": ["a"]},
        {},
    ]
    assert len({first_record(planned("model=tiny", **sweeper)).name for sweeper in asked}) == len(
        asked
    )


@pytest.mark.parametrize(
    ("task", "held_out"),
    [("task=digits", 0), ("task.eval_size=64", 0), ("task.eval_size=65", 65), ("task=gsm8k", 64)],
)
def test_a_tuning_run_only_trains_and_never_on_a_reported_seed_or_held_out_prompt(task, held_out):
    plan = planned(task, "train.checkpoint_every=2", tune=["train.lr"], seeds=[10_000, 10_001])
    spec = plan.composer.spec(tuning.overrides(plan, {}, {"train.lr": 1e-5}, 10_002))
    assert tuning.seeds(plan) == [10_002, 10_003]
    assert (spec.seed, spec.task.eval_size, spec.probe.every) == (10_002, held_out, 0)
    assert (spec.train.save_model, spec.train.checkpoint_every) == (False, 0)


def test_the_accuracy_sweep_compares_lossy_settings_with_an_exact_baseline_and_two_controls():
    composer = Composer.open("accuracy")
    settings = SweepSettings.from_dict(plain_data(composer.config([]).hydra.sweeper))
    plan = make_plan(composer, settings, [])
    specs = [plan.spec(point) for point in plan.grid.values()]
    assert [bool(spec.lossy()) for spec in specs] == [False] * 2 + [True] * 4 + [False] * 2
    assert len({str(spec.lossy()) for spec in specs}) == 5
    assert (settings.control, settings.untuned) == (True, ["low-rate"])
    assert {(spec.task.name, spec.rollout.max_new_tokens) for spec in specs} == {("numbers", 3)}


@pytest.mark.extended
def test_a_killed_search_goes_on_tuning_and_reports_only_the_best_rate(make_lab):
    lab = make_lab(reports=False)
    (lab.path / "mine.yaml").write_text(NAMED)
    sweep = ("-cn", "mine.yaml", "hydra.sweeper.sampler=tpe")
    child = lab.spawn(*sweep, SCRIPTED_HANG_AT="2")
    wait_for(lambda: lab.steps_recorded() == 9, "the second tuning run")
    child.kill()
    child.wait()

    assert lab.run(*sweep).code == 0
    hashes = [start["hash"] for start in lab.starts()]
    assert (len(hashes) - len(set(hashes)), hashes[1]) == (1, hashes[2])
    record = lab.sweep()
    trials = {trial.name: trial for trial in record.trials}
    assert {name: (t.point, t.tuned, t.at_edge) for name, t in trials.items()} == {
        "full weights": ({}, {"train.lr": 1e-4}, []),
        "LoRA": ({"lora": "r16"}, {"train.lr": 1e-4}, []),
    }
    assert Composer.open().spec(trials["LoRA"].overrides).train.lr == 1e-4
    assert trials["LoRA"].summary["reward/eval_after"] == 1

    folder = lab.outputs / "sweeps" / record.name
    reported = [(run.spec.seed, run.spec.train.lr) for run in sources.read([folder]).runs]
    assert reported == [(0, 1e-4)] * 2
    runs = [run for run in lab.mlflow_runs() if "sweep" in run.data.tags]
    assert len(runs) == len(set(hashes))
    assert {run.info.run_name for run in runs if "tuning" not in run.data.tags} == set(trials)
    assert "RUNNING" not in {run.info.status for run in runs}
    (folder / "sweep.json").write_text("{")
    assert len(sources.read([folder]).runs) == 2


def test_keys_are_tuned_in_turn_where_they_have_an_effect_and_an_edge_is_named(bare_lab):
    keys = "hydra.sweeper.tune=[train.lr,train.adam_beta1]"
    options = (
        "hydra.sweeper.tune_runs=2",
        "hydra.sweeper.parallel=2",
        "hydra.sweeper.tune_seeds=1",
    )
    done = bare_lab.run(*TUNED[:2], keys, *options, "optimizer=adamw,sgd")
    adam, sgd = bare_lab.sweep().trials
    assert [(*entry["values"].values(), entry["status"]) for entry in adam.tuning] == [
        (1e-5, 0.9, "ok"),
        (3e-5, 0.9, "ok"),
        (3e-5, 3.0, "invalid"),
        (3e-5, 0.3, "ok"),
    ]
    gain = adam.tuning[1]["score"] - adam.tuning[0]["score"]
    assert gain == pytest.approx((math.exp(-(math.log10(0.3) ** 2)) - math.exp(-1)) * 4.5 / 8)
    assert (adam.tuned, adam.at_edge) == ({"train.lr": 3e-5, "train.adam_beta1": 0.9}, ["train.lr"])
    assert sgd.tuned == {"train.lr": 0.015}
    assert "optimizer=adamw: the best train.lr, 3e-05, is at the edge" in done.out
    (name,) = adam.runs
    folder = RunFolder(bare_lab.outputs / "sweeps" / bare_lab.sweep().name / name)
    assert folder.read_spec().train.lr == 3e-5


def test_a_sweep_that_tuned_on_one_seed_goes_on_unless_its_command_says_otherwise(bare_lab):
    sweep = ("-m", "train.steps=2", *TUNED[2:], "hydra.sweeper.tune_runs=2")
    sweep += ('+hydra.sweeper.compare.a="head=fused"',)
    bare_lab.run(*sweep, "hydra.sweeper.tune_seeds=1")
    assert (bare_lab.run(*sweep).code, len(bare_lab.starts())) == (0, 3)
    out = bare_lab.run(*sweep, "hydra.sweeper.tune_seeds=2", "hydra.sweeper.untuned=[a]").out
    assert ("tune_seeds: 1 became 2" in out, "untuned: [] became ['a']" in out) == (True, True)


def test_a_setting_whose_tuning_runs_all_fail_fails_as_it_would_untuned(bare_lab):
    done = bare_lab.run(*TUNED, "budget.host_gib=1")
    (trial,) = bare_lab.sweep().trials
    assert (done.code, trial.status, len(trial.runs)) == (1, "oom", 1)
    assert [entry["status"] for entry in trial.tuning] == ["oom", "oom"]
    assert "no tuning run gave a reward/area, so it stays at train.lr=1e-05" in done.out
