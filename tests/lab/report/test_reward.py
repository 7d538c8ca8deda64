"""What a report says of memory against reward, of lossy settings, and of unequal work."""

import itertools
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.text import Text

from grpo_frontier.lab.config.composer import Composer, plain_data
from grpo_frontier.lab.report import caveats, commands, findings, sources, summary, table
from grpo_frontier.lab.report.analysis import Analysis, analyses
from grpo_frontier.lab.report.noise import Noise
from grpo_frontier.lab.report.plots import accuracy, scatter
from grpo_frontier.lab.report.plots.sheet import house_style
from grpo_frontier.lab.report.settings import sections
from grpo_frontier.lab.results.trials import judged, with_frontier
from grpo_frontier.lab.results.labels import RunLabel
from grpo_frontier.lab.results.sweep import SweepRecord, Trial
from grpo_frontier.lab.sweep.planning import make_plan
from grpo_frontier.lab.sweep.settings import SweepSettings
from grpo_frontier.records import RunResult
from grpo_frontier.spec import RunSpec
from tests.lab.harness import Lab
from tests.lab.report.studies import LORA, MEMORY, REWARD, STUDY, TIME, accuracy_study, sweep
from tests.lab.report.test_answer import OOM
from tests.lab.report.test_folders import CPU, csv_rows, no_plots, page_text, record  # noqa: F401

COSTS = {MEMORY: "minimize", TIME: "minimize"}


def setting(changes, mib, rewards=(None,), seconds=5.0, name=None, **more):
    runs = [
        {"changes": changes | {"seed": seed}, "mib": mib, "seconds": seconds, **more}
        | {"summary": {} if reward is None else {REWARD: reward}}
        for seed, reward in enumerate(rewards)
    ]
    return {"name": name, "setting": name} if name else {}, runs


def analyse(folder):
    (analysis,) = analyses(sources.read([folder]), Noise())
    return analysis


def said(analysis):
    return " ".join(summary.sentences(analysis))


def to_run(analysis, gib):
    (group,) = analysis.ranges
    return [setting.name for setting in group if setting.metrics[MEMORY] <= 1024 * gib][-1]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return accuracy_study(tmp_path_factory.mktemp("study") / "accuracy")


@pytest.mark.usefixtures("no_plots")
def test_a_study_says_what_to_run_in_each_budget_what_it_costs_and_how_sure_that_is(study):
    assert [to_run(analyse(study), gib) for gib in (1.2, 2, 3)] == ["minimal", "SGD", "AdamW"]
    done = Lab(study, scripted=False).call("report", study)
    text, rows = page_text(study), {row["name"]: row for row in csv_rows(study)}
    first_screen = text.partition("What to run")[0]
    for shown in (first_screen, done.out):
        assert "998 to 1,404 MiB" in shown
        assert "no difference found; a loss of up to 0.36 is possible" in shown
        assert "Worse than the baseline beyond the noise: #5 bf16 nearest (−0.43 ± 0.20)" in shown
        assert "The best train.lr of #5 bf16 nearest lies at the edge" in shown
    assert "#9 minimal lossy 6.51 s a step, train.lr=0.01 −0.16 ± 0.20" in first_screen
    assert [name for name, row in rows.items() if row["update"] == "exact"] == ["AdamW"]
    assert [float(row["train.lr"]) for row in rows.values()] == [s[-1] for s in STUDY.values()]
    on_page = [name for name, row in rows.items() if row["frontier"] == "true"]
    assert on_page == [trial.name for trial in SweepRecord.read(study).trials if trial.frontier]
    headings = (
        "reward/area eval/pass_at_k memory/state_bytes_per_parameter update/error update/kept"
    )
    assert f"train.lr (tuned) seeds {headings} update/cosine" in text
    assert "accura" not in text.replace("sweep accuracy", "")


@pytest.mark.parametrize("width", [accuracy.WIDE, accuracy.NARROW])
def test_the_plot_names_every_setting_and_no_name_covers_another_or_a_point(study, width):
    analysis = analyse(study)
    with house_style():
        axes = accuracy.memory_and_reward(analysis, width).figure.axes[0]
        for text in axes.texts:
            text.update_positions(axes.figure._get_renderer())
        boxes = {text.get_text(): Text.get_window_extent(text) for text in axes.texts}
    assert boxes.keys() == STUDY.keys()
    assert not any(one.overlaps(other) for one, other in itertools.combinations(boxes.values(), 2))
    points = axes.transData.transform([text.xy for text in axes.texts])
    assert not any(box.count_contains(points) for box in boxes.values())
    bold = {text.get_text() for text in axes.texts if text.get_weight() == "bold"}
    assert bold == {setting.name for setting in analysis.ranges[0]}
    bars = [abs(a[1] - b[1]) / 2 for lines in axes.collections for a, b in lines.get_segments()]
    margins = [item.gap_margin for item in analysis.measures[REWARD].estimates.values()]
    assert sorted(bars) == pytest.approx(sorted(margins)[1:])


def test_a_loss_on_every_seed_that_three_cannot_prove_is_given_with_its_size(tmp_path):
    exact = setting({}, 2900, (0.09, 0.06, 0.096))
    analysis = analyse(sweep(tmp_path, [exact, setting(LORA, 1400, (0.05, 0.05, 0.035), 8)]))
    assert (
        "Three seeds cannot tell #1 LoRA r=16 (−0.037 ± 0.055) from the baseline. "
        "No difference was found, but a loss of up to 0.092 is possible."
    ) in said(analysis)
    assert list(analysis.titles.values()) == [["leanest"], ["fastest"]]
    assert "step time 60% higher" in findings.findings(analysis)[0].evidence


@pytest.mark.parametrize(
    ("rewards", "best", "title"),
    [
        ((0.62, 0.66, 0.64), "lora.rank=0", False),
        ((0.9,), "lora.rank=16", True),
        ((0.9, 0.93, 0.88), "lora.rank=16", True),
    ],
)
def test_a_lossy_setting_displaces_an_exact_one_only_if_found_better(
    tmp_path, rewards, best, title
):
    lossy = setting(LORA, 1400, rewards)
    analysis = analyse(sweep(tmp_path, [lossy, setting({}, 2900, (0.6, 0.58, 0.62))]))
    assert (to_run(analysis, 2), to_run(analysis, 3)) == ("lora.rank=16", best)
    assert any("highest reward" in titles for titles in analysis.titles.values()) is title


@pytest.mark.parametrize(
    ("mib", "rewards", "best"),
    [(2900, (0.62, 0.64), "fused"), (2900, (0.9, 0.92), "full"), (2010, (0.62, 0.64), "full")],
)
def test_more_memory_is_not_advised_for_an_exact_settings_luck(tmp_path, mib, rewards, best):
    made = [setting({}, 2000, (0.6, 0.58)), setting({"head.name": "full"}, mib, rewards)]
    assert to_run(analyse(sweep(tmp_path, made)), 3) == f"head={best}"


def test_on_one_seed_no_lead_in_reward_is_claimed(tmp_path):
    analysis = analyse(sweep(tmp_path, [setting({}, 2900, [0.2]), setting(LORA, 1400, [0.9])]))
    assert "One seed cannot tell #1 LoRA r=16 (+0.70 ± at least 0.13) from" in said(analysis)
    assert to_run(analysis, 3) == "lora.rank=0"
    assert list(analysis.titles.values()) == [["leanest"]]


def test_the_first_of_named_settings_is_the_baseline_even_if_lossy(tmp_path):
    named = [setting(LORA, 1400, (0.5, 0.6), name="a,b"), setting({}, 2900, (0.5, 0.6), name="a")]
    text = said(analyse(sweep(tmp_path, named)))
    assert "The baseline is #0 a,b, which is lossy." in text
    assert "not measured" not in text


@pytest.mark.parametrize("status", ["crashed", "diverged", "interrupted"])
def test_a_setting_with_a_failed_seed_is_not_judged_by_its_lucky_ones(tmp_path, status):
    fields, runs = setting(LORA, 1400, (0.9, 0.9, 0.9))
    runs[-1]["end"] = {"status": status}
    analysis = analyse(sweep(tmp_path, [setting({}, 2900, (0.5, 0.6, 0.5)), (fields, runs)], COSTS))
    assert f"Not compared, as a run did not finish: #1 LoRA r=16 ({status})." in said(analysis)
    assert [setting.number for setting in analysis.named] == [0]


def test_rewards_on_other_prompts_or_scales_are_not_compared(tmp_path):
    other = setting({"task.rewards": ["number", "r1_format"]}, 2000, (1.5, 1.6))
    analysis = analyse(sweep(tmp_path, [setting({}, 2000, (0.5, 0.6)), other]))
    assert (analysis.ranges, analysis.titles, "baseline" in said(analysis)) == ([], {}, False)


@pytest.mark.parametrize(
    "typed",
    [
        "lora=r16 task.eval_size=0",
        "head=sparse head.k=64 train.lr=0 train.steps=3 seed=4",
        "preset=minimal task=synthetic",
        "optimizer=sgd model.dtype=bfloat16 task.eval_size=0",
        "entropy=topk algo.entropy_coef=0.01 task.eval_size=0",
    ],
)
def test_without_reward_the_cost_is_not_measured_and_a_command_measures_it(tmp_path, typed):
    composer = Composer.open()
    spec = composer.spec(typed.split())
    folder = record(tmp_path, summary={REWARD: 0.3} if spec.task.eval_size else {})
    folder.write_spec(spec)
    RunLabel("", typed.split()).write(folder)
    folder.conclude()
    analysis = analyse(tmp_path)
    assert "is lossy. The cost in held-out reward, against an exact run, was not" in said(analysis)
    cells = {column.title: column.cells[0][0] for column in table.columns(analysis)}
    assert cells["reward against the baseline"] == "not measured"

    exact, lossy = measuring_specs(analysis)
    assert (exact.lossy(), lossy.lossy()) == ({}, spec.lossy())
    assert all(
        s.train.lr and s.task.eval_size and s.task.name == "arithmetic" for s in (exact, lossy)
    )


def measuring_specs(analysis):
    """The settings of the one sweep that the page offers, read as the command line reads it."""
    (command,) = commands.measuring_reward(summary.unmeasured(analysis))
    composer, words = Composer.open(), shlex.split(command)[3:]
    sweeper = SweepSettings.from_dict(plain_data(composer.config(words).hydra.sweeper))
    plan = make_plan(composer, sweeper, [word for word in words if "hydra." not in word])
    return [plan.spec(point) for point in plan.grid.values()]


def test_one_command_measures_every_lossy_setting_from_its_own_rate_and_for_long_enough(tmp_path):
    brief = {"train.steps": 5, "task.eval_size": 0, "train.prompts": 4}
    lossy = [LORA | {"train.lr": 2e-4, "lora.targets": ["q_proj", "v_proj"]}]
    lossy += [{"head.name": "sparse", "head.k": k} for k in (16, 64)]
    made = [setting(brief | changes, 1000 + 100 * n) for n, changes in enumerate([*lossy, {}])]
    assert [spec.hash() for spec in measuring_specs(analyse(sweep(tmp_path, made)))] == [
        RunSpec().with_values({"train.prompts": 4, "train.save_model": False} | changes).hash()
        for changes in ({}, *lossy)
    ]


def test_the_commands_of_a_fit_keep_the_users_task_though_its_trials_ran_another(tmp_path):
    asked = ["task=digits", "task.eval_size=100", "train.steps=500", "lora=r16"]
    _, runs = setting(LORA | {"task.name": "synthetic", "train.steps": 3}, 1400)
    sweep(tmp_path, [({"overrides": asked}, runs)])
    replace(SweepRecord.read(tmp_path), sampler="fit").write(tmp_path)
    analysis = analyse(tmp_path)
    (only,) = analysis.section.settings
    assert (commands.training(only), shlex.split(commands.again(only))[2:]) == (None, asked)
    assert {(s.task.name, s.train.steps) for s in measuring_specs(analysis)} == {("digits", 500)}


def test_models_that_were_only_scored_need_no_seeds_and_get_no_advice_on_training(tmp_path):
    for name, reward in ("org/base", 0.1), ("runs/a/model", 0.8), ("runs/b/model", 0.15):
        changes = {"model.name": name, "model.dtype": "bfloat16", "eval.only": True}
        record(tmp_path, changes, steps=(), summary={REWARD: reward, "eval/reward_se": 0.05})
    analysis = analyse(tmp_path)
    assert "Better than the baseline beyond the noise: #2 a/model (+0.70 ± 0.16)." in said(analysis)
    assert "These prompts cannot tell #3 b/model (+0.05 ± 0.16)" in said(analysis)
    assert (analysis.ranges, summary.unmeasured(analysis)) == ([], [])
    assert analysis.section.workload.startswith("3 models")


def test_settings_scored_at_their_own_temperature_get_a_caveat(tmp_path):
    for scored_at, expected in (None, True), (0.0, False):
        made = [
            setting({"rollout.temperature": value, "eval.temperature": scored_at}, 2000, [0.5])
            for value in (0.5, 1.0)
        ]
        text = " ".join(caveats.of_section(analyse(sweep(tmp_path / str(expected), made))))
        assert ("Set eval.temperature" in text) is expected


def test_unequal_work_gets_an_answer_for_each_amount_and_a_time_for_each_completion(tmp_path):
    grid = [
        (4, "fused", 2000, 5),
        (48, "fused", 2100, 40),
        (4, "full", 2500, 6),
        (48, "full", 2900, 47),
    ]
    made = [
        setting({"train.prompts": prompts, "head.name": head}, mib, seconds=seconds)
        for prompts, head, mib, seconds in grid
    ]
    analysis = analyse(sweep(tmp_path, made, COSTS))
    assert [card.title for card in summary.cards(analysis)] == [
        f"Leanest, fastest, on the frontier (with train.prompts={prompts})" for prompts in (4, 48)
    ]
    assert [t.frontier for t in SweepRecord.read(tmp_path).trials] == [True, True, False, False]
    assert "A completion takes 0.104 s with #1 fused, train.prompts=48;" in said(analysis)
    verdicts = {finding.subject: finding.verdict for finding in findings.findings(analysis)}
    assert verdicts["train.prompts=48"].startswith("changes the work")
    assert list(verdicts) == [
        f"{key}={grid[-1][key == 'head']}" for key in analysis.keys_by_importance
    ]


def test_reward_alone_is_ranked_across_work_and_older_trials_are_told_apart_by_their_point():
    trials = [
        Trial(n, status="ok", point={"train.steps": 10 + n}, summary={REWARD: n, TIME: 5 - n})
        for n in range(2)
    ]
    assert [t.frontier for t in with_frontier(trials, {REWARD: "maximize"})] == [False, True]
    assert [t.frontier for t in with_frontier(trials, {TIME: "minimize"})] == [True, True]


def test_the_settings_over_a_budget_are_named_with_their_cause_by_their_folders_numbers(tmp_path):
    made = [
        setting(
            {"head.name": head, "entropy.name": entropy, "budget.host_gib": 2.5},
            2000,
            end=OOM if head == "full" else None,
        )
        for head, entropy in itertools.product(("fused", "full"), ("exact", "topk"))
    ]
    analysis = analyse(sweep(tmp_path, made))
    assert summary.sentences(analysis)[0] == (
        "#2 full, exact entropy and #3 full, topk did not fit in 2,560 MiB. "
        "Each has head=full, and no setting that fit does."
    )
    assert all(s.runs[0].path.name.startswith(f"00{s.number}-") for s in analysis.section.settings)


ERROR = "gradient/error"
SIGNS = {MEMORY: 1, TIME: 1, ERROR: 1, REWARD: -1}
SPECS = {
    (n, lossy, prompts, seed): RunSpec().with_values(
        {"probe.tokens": n + 1, "lora.rank": 16 * lossy, "train.prompts": prompts, "seed": seed}
    )
    for n, lossy, prompts, seed in itertools.product(range(3), (0, 1), (4, 48), range(2))
}
DRAWN = st.dictionaries(
    st.sampled_from(sorted({key[:3] for key in SPECS})),
    st.tuples(
        st.sampled_from([1000, 1010, 1030, 2000, 2030]),
        st.sampled_from([5, 5.3, 5.7, 9]),
        st.sampled_from([0, 1e-7, 0.3, 0.31]),
        st.lists(st.sampled_from([0, 0.45, 0.5, 0.55, 0.9]), min_size=1, max_size=2),
    ),
    min_size=2,
    max_size=6,
)


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(DRAWN, st.lists(st.sampled_from(list(SIGNS)), unique=True))
def test_no_named_setting_is_worse_in_every_metric_and_all_parts_agree(drawn, asked):
    objectives = {name: "minimize" if SIGNS[name] > 0 else "maximize" for name in asked}
    runs, trials = [], []
    for number, (key, (*costs, rewards)) in enumerate(drawn.items()):
        own = []
        for seed, reward in enumerate(rewards):
            spec, metrics = SPECS[(*key, seed)], dict(zip(SIGNS, (*costs, reward), strict=True))
            own.append(RunResult("ok", spec.to_dict(), metrics, hardware=CPU))
            runs.append(sources.Run(Path(f"{number:03d}-{seed}"), spec, own[-1], [], spec.budget))
        trials.append(judged(Trial(number), own, objectives, []))
    with pytest.MonkeyPatch.context() as patch:  # Šidák's value, as scipy's is slow for new sizes
        patch.setattr("grpo_frontier.lab.results.comparison._MOST_FOR_DUNNETT", 0)
        analysis = Analysis(sections(runs)[0], objectives, Noise())
    everyone, cards = analysis.section.settings, summary.cards(analysis)

    def rivals(one):
        return [
            s for s in everyone if s is not one and s.spec.train.prompts == one.spec.train.prompts
        ]

    def ahead(one, other, name):
        return SIGNS[name] * one.metrics[name] < SIGNS[name] * other.metrics[name]

    for card in cards:
        mine, outcome = card.setting, table.outcome(analysis, card.setting)
        for other in rivals(mine):
            gives_up_exactness = other.lossy and not mine.lossy
            assert gives_up_exactness or not all(ahead(other, mine, name) for name in SIGNS)
        assert outcome.startswith(card.title)
    for lead in analysis.leads:
        if lead.best in analysis.titles and not lead.close:
            assert all(ahead(lead.best, other, lead.measure.name) for other in rivals(lead.best))
    on_table = [s.number for s in everyone if "the frontier" in table.outcome(analysis, s)]
    assert on_table == sorted(card.setting.number for card in cards if "the frontier" in card.title)
    if objectives:
        assert on_table == [t.number for t in with_frontier(trials, objectives) if t.frontier]
    for name in (TIME, ERROR, REWARD):
        for line in scatter.frontiers(analysis, analysis.measures[MEMORY], analysis.measures[name]):
            for one in line:
                assert not any(ahead(s, one, MEMORY) and ahead(s, one, name) for s in rivals(one))
    for group in analysis.ranges:
        peaks = [setting.metrics[MEMORY] for setting in group]
        assert all(high > 1.02 * low for low, high in itertools.pairwise(peaks))
