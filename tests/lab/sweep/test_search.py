"""Searches over the scripted worker, whose best settings are known."""

import json
import math
import random

import pytest
from optuna.samplers import RandomSampler
from optuna.trial import TrialState
from scipy import stats

from grpo_frontier.lab.config.composer import Composer, config_root, plain_data
from grpo_frontier.lab.config.space import split
from grpo_frontier.lab.results.sweep import Trial
from grpo_frontier.lab.sweep.planning import make_plan
from grpo_frontier.lab.sweep.search import Search, current
from grpo_frontier.lab.sweep.settings import SweepSettings
from grpo_frontier.lab.tracking.store import sqlite_url
from grpo_frontier.records import RunFolder, RunResult
from tests.lab.harness import faults, open_study, printed_commands

MEMORY_AND_TIME = "hydra.sweeper.minimize=[memory/peak_mib,time/step_s]"


def sweeper(**settings):
    return ["-m", "train.steps=2", *(f"hydra.sweeper.{k}={v}" for k, v in settings.items())]


def as_in_a_sweep(words):
    assert "keep_checkpoint" not in " ".join(words)
    return Composer.open().spec([*words, "train.keep_checkpoint=false"])


def plan_of(name, *overrides):
    composer = Composer.open(name)
    settings = SweepSettings.from_dict(plain_data(composer.config([]).hydra.sweeper))
    return make_plan(composer, settings, overrides)


@pytest.mark.parametrize(
    ("sweep", "values"),
    [
        ("seed=choice(3,1)", [3, 1]),
        ("seed=range(0,10,4)", [0, 4, 8]),
        ("seed=range(3,0,-1)", [3, 2, 1]),
        ("seed=int(interval(1,3))", [1, 2, 3]),
        ("algo.beta=range(0,0.4,0.1)", [0, 0.1, 0.2, 0.3]),
        ("head=glob(*,exclude=f*)", ["chunked", "sparse"]),
        ("rollout.stop=[a],['b, c']", ["[a]", "['b, c']"]),
        ("budget.host_gib=null,2.5", [None, 2.5]),
    ],
)
def test_hydras_grammar_gives_the_values_that_hydra_documents(sweep, values):
    _, (dimension,) = split([sweep], Composer.open().loader)
    assert list(dimension.values) == values


def test_a_log_interval_is_drawn_evenly_in_its_logarithm():
    _, (dimension,) = split(["train.lr=tag(log,interval(1e-6,1e-2))"], Composer.open().loader)
    rng = random.Random(0)
    exponents = [math.log10(dimension.draw(rng)) for _ in range(500)]
    assert dimension.distribution.log
    assert stats.kstest(exponents, stats.uniform(-6, 4).cdf).pvalue > 0.01


def test_a_grid_drops_runs_that_differ_only_in_an_inert_key():
    grid = plan_of("config", "entropy=exact,topk", "entropy.k=16,64,256").grid
    topk = [{"entropy": "topk", "entropy.k": k} for k in (16, 64, 256)]
    assert list(grid.values()) == [{"entropy": "exact"}, *topk]


@pytest.mark.parametrize("name", sorted(file.stem for file in (config_root() / "sweeps").iterdir()))
def test_every_shipped_sweep_takes_another_model_and_task(name):
    task = "digits" if name == "accuracy" else "synthetic"  # a resolution needs one that learns
    plan = plan_of(name, "model=tiny", f"task={task}")
    point = next(iter(plan.grid.values()), None) or plan.random_point(random.Random(0))
    spec = plan.spec(point)
    assert (spec.model.name, spec.task.name) == ("tiny", task)
    assert spec.task.max_prompt_tokens == 256  # the task's own: no sweep leaves its prompts out
    assert plan.dimensions
    assert plan.settings.objectives


def test_one_value_on_the_command_line_takes_a_key_out_of_the_space():
    plan = plan_of("reward", "entropy=topk", "entropy.k=8,32", "seed=5")
    runs = [plan.composer.spec(run) for point in plan.grid.values() for run in plan.runs(point)]
    assert [(spec.entropy.k, spec.seed) for spec in runs] == [(8, 5), (32, 5)]


@pytest.mark.parametrize("sampler", ["tpe", "nsga2", "random"])
def test_a_sampler_spends_no_worker_on_an_inert_repeated_or_invalid_setting(bare_lab, sampler):
    space = ["entropy=exact,topk,none", "entropy.k=16,64", "algo.entropy_coef=0,0.1"]
    done = bare_lab.run(*sweeper(sampler=sampler, n_trials=50), MEMORY_AND_TIME, *space)
    assert done.code == 0
    # (exact, top 16, top 64) × 2 coefficients, and none without a bonus
    assert len(bare_lab.starts()) == len({start["hash"] for start in bare_lab.starts()}) == 7
    for trial in bare_lab.study().trials:
        assert ("entropy.k" in trial.params) == (trial.params["entropy"] == "topk")


@pytest.mark.parametrize(("space", "total"), [("1,2,3", 3), ("range(1,99)", 20)])
def test_a_search_counts_on_no_more_trials_than_its_space_holds(space, total):
    aims = SweepSettings(sampler="tpe", minimize=["time/step_s"])
    assert make_plan(Composer.open(), aims, [f"train.prompts={space}"]).total == total


@pytest.mark.parametrize("moment", ["note", "trials"], ids=["before it writes", "before it reads"])
def test_of_two_processes_that_choose_a_setting_at_once_only_one_runs_it(tmp_path, moment):
    plan, url = plan_of("config", "head=fused,full"), sqlite_url(tmp_path / "study.db")
    slow, fast = (open_study(tmp_path, plan.settings, url) for _ in range(2))
    search, usual, claims = Search(plan, slow), getattr(slow, moment), []

    def overtaken(*arguments):
        if slow.mine and not claims:  # it has chosen a setting, and opened a trial for it
            claims.append(Search(plan, fast).next())
        return usual(*arguments)

    setattr(slow, moment, overtaken)
    claims.append(search.next())
    assert sorted(point["head"] for _, point in claims) == ["full", "fused"]
    assert (search.next(), search.is_waiting) == (None, True)


def late_failures(folder, sampler, seed):
    """Of the last 20 of 40 trials. Larger is faster, and only the smallest fifth fits."""
    aims = SweepSettings(sampler=sampler, sampler_seed=seed, n_trials=40, minimize=["time/step_s"])
    idle = [f"{key}=interval(0,1)" for key in ("train.lr", "train.weight_decay", "algo.clip_low")]
    plan = make_plan(Composer.open(), aims, ["train.micro_batch_tokens=range(1,5000)", *idle])
    study = open_study(folder, aims)
    search = Search(plan, study)
    while claim := search.next():
        trial, point = claim
        tokens = point["train.micro_batch_tokens"]
        result = RunResult("ok" if tokens <= 1000 else "oom", {}, {"time/step_s": 1 / tokens})
        study.tell(plan.judged(trial, [result]), {})
    assert len(current(study.trials())) == 40
    return sum(trial.status == "oom" for trial in current(study.trials())[20:])


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
@pytest.mark.parametrize(
    ("sampler", "searches"), [("tpe", 1), pytest.param("nsga2", 5, marks=pytest.mark.slow)]
)
def test_running_out_of_memory_steers_the_sampler(tmp_path, sampler, searches):
    failures = sum(late_failures(tmp_path, sampler, seed) for seed in range(searches))
    assert stats.binom.cdf(failures, 20 * searches, 0.8) < 0.01  # fewer than chance gives


def test_a_run_whose_reward_lags_is_pruned_and_is_not_run_again(make_lab):
    lab = make_lab(reports=False)
    sweep = [*sweeper(maximize="[reward/eval_after]", prune="true"), "train.steps=9"]
    sweep.append("train.lr=3e-5,2e-5,4e-5,1e-8,1e-4")
    assert lab.run(*sweep, SCRIPTED_HANG_AT="4", SCRIPTED_HANG_STEP="3").code == 0
    trials = lab.sweep().trials
    assert [trial.status for trial in trials] == ["ok", "ok", "ok", "pruned", "ok"]
    assert [trial.number for trial in trials if trial.frontier] == [4]
    assert lab.study().trials[3].state == TrialState.PRUNED
    assert len(lab.folders()[3].curves()) == 3
    tagged = [run.data.tags["trial"] for run in lab.mlflow_runs() if "pruned" in run.data.tags]
    assert tagged == ["3"]
    assert not lab.folders()[3].last_checkpoint()
    assert (lab.run(*sweep).code, len(lab.starts())) == (0, 5)

    sweep.remove("hydra.sweeper.prune=true")  # as in a grid that an earlier version pruned
    assert (lab.run(*sweep).code, len(lab.starts())) == (0, 6)
    assert [trial.status for trial in lab.sweep().trials] == ["ok"] * 5


def test_a_grid_finds_the_setting_that_learns_late(bare_lab):
    sweep = [*sweeper(maximize="[reward/eval_after]"), "train.steps=6"]
    bare_lab.run(
        *sweep, "train.lr=3e-5,2e-5,4e-5,1e-8", SCRIPTED_LATE="1e-8", SCRIPTED_STEP_S="0.05"
    )
    trials = bare_lab.sweep().trials
    assert [(t.status, t.frontier) for t in trials] == [("ok", False)] * 3 + [("ok", True)]


@pytest.mark.parametrize(
    ("sampler", "prune", "prunes"),
    [("grid", None, False), ("grid", True, True), ("tpe", None, True), ("tpe", False, False)],
)
def test_a_search_prunes_unless_told_not_to_and_a_grid_only_when_asked(sampler, prune, prunes):
    assert SweepSettings(sampler=sampler, prune=prune, maximize=["reward/area"]).prunes == prunes


def test_only_feasible_trials_set_the_median_that_prunes(tmp_path):
    study = open_study(tmp_path, SweepSettings(maximize=["reward/eval_after"]))

    def finish(reward, status="ok", broken=()):
        number, summary = study.ask(RandomSampler()).number, {"reward/eval_after": reward}
        trial = Trial(number, status=status, summary=summary, broken=broken)
        study.report(trial, 5, reward)
        study.tell(trial, {})
        return study.median_at(5)

    failed = [finish(0.9, status) for status in ("diverged", "oom", "timeout", "crashed")]
    assert [*failed, finish(0.9, broken=["a <= 1"]), finish(0.1), finish(0.4)] == [-math.inf] * 7
    assert finish(0.2) == 0.2


@pytest.fixture(scope="module")
def swept(make_lab):
    lab = make_lab(reports=False)
    space = [
        "offload=none,disk",
        "train.activation_checkpointing=false,true",
        "head=fused,sparse",
    ]
    limits = ["budget.host_gib=2.7", 'hydra.sweeper.constraints=["gradient/error <= 0.01"]']
    return lab, lab.run(*sweeper(), MEMORY_AND_TIME, *space, *limits)


def test_the_frontier_is_the_feasible_undominated_settings_and_optuna_agrees(swept):
    lab, _ = swept
    frontier = [trial for trial in lab.sweep().trials if trial.frontier]
    assert [tuple(trial.point.values()) for trial in frontier] == [
        ("disk", False, "fused"),
        ("disk", True, "fused"),
    ]
    assert [t.number for t in frontier] == [t.number for t in lab.study().best_trials]
    tagged = {run.data.tags["trial"] for run in lab.mlflow_runs() if "frontier" in run.data.tags}
    assert tagged == {str(trial.number) for trial in frontier}


def test_out_of_memory_is_an_infeasible_result_with_its_phase(swept):
    lab, done = swept
    first, as_optuna = lab.sweep().trials[0], lab.study().trials[0]
    assert (first.status, first.phase) == ("oom", "update")
    assert as_optuna.state == TrialState.COMPLETE
    assert max(as_optuna.constraints.values()) > 0
    assert "oom in update" in done.out


def test_each_printed_command_gives_the_spec_that_was_measured(swept):
    lab, done = swept
    record = lab.sweep()
    folders = [
        lab.outputs / "sweeps" / record.name / name
        for t in record.trials
        if t.frontier
        for name in t.runs
    ]
    printed = [as_in_a_sweep(words) for words in printed_commands(done.out)]
    assert len(printed) == 2
    assert printed == [RunFolder(path).read_spec() for path in folders]


def test_seeds_are_averaged_and_a_difference_inside_the_noise_is_called_none(bare_lab):
    aim = sweeper(maximize="[reward/eval_after]")
    done = bare_lab.run(*aim, "seed=0,1,5", "train.lr=1e-4", "head=fused,full")
    trials = bare_lab.sweep().trials
    assert [len(trial.runs) for trial in trials] == [3, 3]
    assert trials[0].by_seed["reward/eval_after"] == pytest.approx([1, 1.01, 1.05])
    assert bare_lab.study().trials[0].value == pytest.approx(1.02)
    assert "+0.000 ± 0.039, not known to differ" in done.out
    assert "Not known to differ from it: #1 head=full. A loss of up to 0.039" in done.out


def test_a_plain_grid_marks_the_reports_frontier_on_every_seed_and_in_mlflow(make_lab):
    lab = make_lab(reports=False)
    lab.run(*sweeper(), "head=full,fused", "seed=0,1")
    on = {trial.name for trial in lab.sweep().trials if trial.frontier}
    assert on == {"head=fused seed=0", "head=fused seed=1"}
    tagged = {run.data.tags["trial"] for run in lab.mlflow_runs() if "frontier" in run.data.tags}
    assert {lab.sweep().trials[int(number)].name for number in tagged} == on


def test_a_mistyped_objective_stops_after_one_run_which_the_corrected_sweep_keeps(bare_lab):
    done = bare_lab.run(*sweeper(minimize="[memory/peak_mb]"), "head=fused,full")
    assert (done.code, len(bare_lab.starts())) == (2, 1)
    assert "Did you mean memory/peak_mib?" in done.err
    assert bare_lab.run(*sweeper(minimize="[memory/peak_mib]"), "head=fused,full").code == 0
    assert len(bare_lab.starts()) == 2


def test_a_setting_that_does_not_measure_an_objective_is_not_on_the_frontier(bare_lab):
    bare_lab.run(*sweeper(minimize="[entropy/error_mean]"), "entropy=none,topk")
    assert [(t.frontier, t.broken) for t in bare_lab.sweep().trials] == [
        (False, ["entropy/error_mean not measured"]),
        (True, []),
    ]


def test_raising_n_trials_continues_the_same_study(bare_lab):
    search = ["train.lr=interval(0,1)", MEMORY_AND_TIME]
    bare_lab.run(*sweeper(sampler="random", n_trials=2), *search)
    bare_lab.run(*sweeper(sampler="random", n_trials=3), *search)
    assert (len(bare_lab.starts()), len(bare_lab.study().trials)) == (3, 3)


def test_the_sweeps_record_is_versioned_and_names_its_runs(bare_lab):
    bare_lab.run(*sweeper(), "head=fused,full", "budget.host_gib=8")
    folder = bare_lab.outputs / "sweeps" / bare_lab.sweep().name
    record = json.loads((folder / "sweep.json").read_text())
    assert (record["format"], record["status"], record["space"]) == (
        1,
        "ok",
        {"head": "fused,full"},
    )
    assert record["budget"] == {"device_gib": None, "host_gib": 8, "minutes": None}
    assert len(record["trials"]) == 2
    for trial in record["trials"]:
        (name,) = trial["runs"]
        assert as_in_a_sweep(trial["overrides"]) == RunFolder(folder / name).read_spec()


def test_settings_of_different_temperatures_are_scored_at_the_same_one():
    def temperatures(*words):
        plan = make_plan(Composer.open(), SweepSettings(), ["rollout.temperature=0.5,2", *words])
        return {plan.spec(point).eval.temperature for point in plan.grid.values()}

    assert (temperatures(), temperatures("eval.temperature=0")) == ({1.0}, {0.0})
    plan = make_plan(Composer.open(), SweepSettings(), ["rollout.top_p=0.5,0.9"])
    assert {plan.spec(point).eval.top_p for point in plan.grid.values()} == {1.0}


def test_a_shared_storage_gets_no_message_that_could_quote_a_row(bare_lab):
    storage = bare_lab.path / "shared.db"
    words = ("-m", "seed=0", f"hydra.sweeper.storage={sqlite_url(storage)}")
    done = bare_lab.run(*words, **faults("exit"))
    assert "Segmentation fault, nearly" in done.out
    assert "Segmentation fault, nearly" in bare_lab.sweep().trials[0].message
    assert b"Segmentation" not in storage.read_bytes()
